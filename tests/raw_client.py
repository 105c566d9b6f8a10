"""kvd's handshake and frames over TCP, by hand, for clients that the library would never be."""

import collections
import hmac
import os
import socket
import struct

import harness

HEADER = struct.Struct("<IIIHBBQ")  # checksum, seq, ack, size, kind, worker, session
WHOLE, CONTROL = 1, 5
HELLO, CHALLENGE, PROOF, WELCOME, REFUSAL, OPEN_LANE, LANE = range(1, 8)
DENIED, LIMIT, PROTOCOL = 13, 14, 17
FEATURE_MANAGED = 1
MAGIC = b"kvd\0"


def frame(payload, kind=CONTROL, seq=0, ack=0, session=0):
    return HEADER.pack(0, seq, ack, HEADER.size + len(payload), kind, 0, session) + payload


def hello(least=1, most=1, features=0):
    return bytes([HELLO]) + MAGIC + struct.pack("<HHQ", least, most, features) + os.urandom(32)


def text(data):
    return struct.pack("<H", len(data)) + data


def signature(secret, purpose, hello_sent, challenge, user=b""):
    key = hmac.digest(secret, b"kvd secret\0", "sha256")
    transcript = hello_sent[5:] + challenge[5:15] + challenge[16:] + (user and text(user))
    return hmac.digest(key, purpose + b"\0" + transcript, "sha256")


def open_lane():
    return struct.pack("<BII", OPEN_LANE, 0, 1 << 17)


# An operation's fields in their order, which is that of their bits among its options.
FIELDS = {"if_version": "Q", "ttl": "Q", "expires_at": "Q", "flags": "IB", "number": "Q",
          "range": "II", "hold": "B"}
DETAILS, LAST, CARRY = 1 << 11, 1 << 12, 1 << 13
Reply = collections.namedtuple("Reply", "status fields details payload")


def op(code, key=b"", value=None, options=0, **fields):
    body = b"" if value is None else struct.pack("<H", len(value))
    for bit, (name, form) in enumerate(FIELDS.items(), 1):
        if name in fields:
            options |= 1 << bit
            body += struct.pack("<" + form, *(fields[name] if form[1:] else [fields[name]]))
    head = code | len(key) << 6 | (options | (value is not None)) << 16
    return struct.pack("<I", head) + body + key + (value or b"")


def split_replies(data):
    while data:
        status, fields, size = struct.unpack_from("<BBH", data)
        end = 4 + sum(length for bit, length in enumerate((8, 4, 13, 8)) if fields >> bit & 1)
        yield Reply(status, fields, data[4:end], data[end:end + size])
        data = data[end + size:]


class RawClient:
    def __init__(self, link):
        self.link = link
        self.link.settimeout(harness.TIMEOUT)
        self.sent = self.received = 0

    @classmethod
    def to(cls, kvd):
        host, port = kvd.settings["listen"].split(":")
        return cls(socket.create_connection((host, int(port)), harness.TIMEOUT))

    def _read(self, size):
        data = b""
        try:
            while len(data) < size and (more := self.link.recv(size - len(data))):
                data += more
        except ConnectionResetError:
            pass
        return data

    def receive(self):
        """The next frame's payload, or None once the peer has hung up."""
        header = self._read(HEADER.size)
        return self._read(HEADER.unpack(header)[3] - HEADER.size) if header else None

    def ask(self, message):
        self.link.sendall(frame(message))
        return self.receive()

    def rest(self):
        """Every payload until the peer hangs up."""
        return list(iter(self.receive, None))

    def shake_hands(self, secret, user=b"", features=0):
        """Returns the answer to the proof, and keeps the messages that led to it."""
        self.hello = hello(features=features)
        self.challenge = self.ask(self.hello)
        self.proof = bytes([PROOF, 1]) + signature(secret, b"kvd client proof", self.hello,
                                                   self.challenge, user)
        return self.ask(self.proof + (user and text(user) + bytes(33)))

    def log_in(self, secret, user=b"", features=0):
        """Shakes hands, and opens the lane to the first worker."""
        welcome = self.shake_hands(secret, user, features)
        assert welcome[0] == WELCOME, welcome
        self.session = int.from_bytes(welcome[34:42], "little")
        assert self.ask(open_lane())[0] == LANE
        return self

    def run(self, *ops):
        """Sends operations in one frame, and returns the replies that they get."""
        self.sent += 1
        self.link.sendall(frame(b"".join(ops), WHOLE, self.sent, self.received, self.session))
        replies, executed = b"", 0
        while executed < self.sent:
            _, self.received, executed, size, *_ = HEADER.unpack(self._read(HEADER.size))
            replies += self._read(size - HEADER.size)
        return list(split_replies(replies))
