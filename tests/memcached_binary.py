"""A bare client of memcached's binary protocol."""

import struct
from typing import NamedTuple

import memcached_client

(GET, SET, ADD, REPLACE, DELETE, INCR, DECR, QUIT, FLUSH, GETQ, NOOP, VERSION, GETK, GETKQ, APPEND,
 PREPEND, STAT, SETQ, ADDQ, REPLACEQ, DELETEQ, INCRQ, DECRQ, QUITQ, FLUSHQ, APPENDQ, PREPENDQ,
 VERBOSITY, TOUCH, GAT, GATQ) = range(0x1f)
SASL_LIST, SASL_AUTH, SASL_STEP, GATK, GATKQ = range(0x20, 0x25)
OK, NOT_FOUND, EXISTS, TOO_LARGE, INVALID, NOT_STORED, NOT_A_NUMBER = range(7)
UNKNOWN_COMMAND, NO_MEMORY = 0x81, 0x82

HEADER = struct.Struct(">BBHBBHIIQ")
CLOSED = b"<closed>"


class Answer(NamedTuple):
    opcode: int
    result: int
    opaque: int
    cas: int
    extras: bytes
    key: bytes
    value: bytes


def packet(opcode, key=b"", extras=b"", value=b"", cas=0, opaque=0, magic=0x80):
    body = extras + key + value
    return HEADER.pack(magic, opcode, len(key), len(extras), 0, 0, len(body), opaque, cas) + body


def store(key, value, opcode=SET, flags=0, exptime=0, **options):
    return packet(opcode, key, struct.pack(">II", flags, exptime), value, **options)


def count(key, opcode=INCR, delta=1, initial=0, exptime=0, **options):
    return packet(opcode, key, struct.pack(">QQI", delta, initial, exptime), **options)


def timed(opcode, key, exptime, **options):
    return packet(opcode, key, struct.pack(">I", exptime), **options)


def answers(data):
    """Splits what a server has sent. If it then hung up, the last item is CLOSED."""
    found, at = [], 0
    while data[at:at + 1] == b"\x81":
        _, opcode, key, extras, _, result, size, opaque, cas = HEADER.unpack_from(data, at)
        body = data[at + HEADER.size:at + HEADER.size + size]
        assert len(body) == size
        found.append(Answer(opcode, result, opaque, cas, body[:extras], body[extras:extras + key],
                            body[extras + key:]))
        at += HEADER.size + size
    assert data[at:] in (b"", CLOSED)
    return found + [CLOSED] * (at < len(data))


class Client(memcached_client.Client):
    END = packet(NOOP, opaque=0xfffffffe)
    END_REPLY = packet(NOOP, opaque=0xfffffffe, magic=0x81)

    def exchange(self, *pieces):
        return answers(super().exchange(*pieces))

    def stats(self, report=b""):
        *figures, end = self.exchange(packet(STAT, report))
        assert end == Answer(STAT, OK, 0, 0, b"", b"", b"")
        return {each.key.decode(): each.value.decode() for each in figures}


def exchange(server, *pieces):
    with Client(server.port) as client:
        return client.exchange(*pieces)
