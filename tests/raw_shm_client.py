"""A client of the shared-memory link, by hand, that writes whatever it is told to."""

import fcntl
import mmap
import os
import socket
import struct

import harness
import raw_client

RINGS, WAKE, SHARE_HOST = 32, 33, 34
GET, PUT, RESERVE, MOVE, RELEASE = 1, 2, 11, 12, 13
VALUE, NUMBER, RANGE, HOLD, MAY_WAIT = 1, 32, 64, 128, 4096
OK, FULL, INVALID, LIMIT, TRANSFER_FAILED = 0, 5, 9, 14, 20
HELD = 16
SIGNALS_SIZE = FRAME_SIZE = 4096


def op(code, key=b"", options=0, fields=b"", value=b""):
    return struct.pack("<I", code | len(key) << 6 | options << 16) + fields + key + value


def put(key, value):
    return op(PUT, key, VALUE, struct.pack("<H", len(value)), value)


def reserve(size, may_wait=False):
    return op(RESERVE, b"", NUMBER | HOLD | may_wait * MAY_WAIT, struct.pack("<QB", size, 0))


def release():
    return op(RELEASE, b"", HOLD, b"\0")


def move(offset, length, address, size, key):
    piece = struct.pack("<QII", address, size, key)
    fields = struct.pack("<HQIIB", len(piece), 1, offset, length, 0)
    return op(MOVE, b"", VALUE | NUMBER | RANGE | HOLD, fields, piece)


class RawShmClient:
    """Has a lane at worker 0."""

    def __init__(self, kvd, features=0):
        self.link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.link.settimeout(harness.TIMEOUT)
        self.link.connect(kvd.socket)
        self.ask(raw_client.hello(features=features))
        welcome = self.ask(bytes([raw_client.PROOF, 0]) + bytes(32))
        (self.session,) = struct.unpack_from("<Q", welcome, 34)
        self.link.send(bytes([RINGS]))
        (self.fd,) = socket.recv_fds(self.link, 1, 1)[1]
        self.memory = mmap.mmap(self.fd, 0)
        grant = self.ask(raw_client.open_lane())
        self.slots, self.reply_slots = struct.unpack_from("<II", grant, 5)
        self.sent = self.received = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.link.close()
        self.memory.close()
        os.close(self.fd)

    def ask(self, message):
        self.link.send(message)
        return self.link.recv(8192)

    def share(self, key, size, claimed=None, sealed=True):
        """Returns the status of the answer."""
        fd = os.memfd_create("buffer", os.MFD_ALLOW_SEALING)
        os.ftruncate(fd, size)
        if sealed:
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        socket.send_fds(self.link, [struct.pack("<BIQ", SHARE_HOST, key, claimed or size)], [fd])
        os.close(fd)
        return self.link.recv(8)[5]

    def send(self, payload, **wrong):
        """Returns where the frame lies. `wrong` replaces fields of its header."""
        self.sent += 1
        fields = {"ack": self.received, "size": raw_client.HEADER.size + len(payload),
                  "kind": raw_client.WHOLE, "worker": 0, "session": self.session, **wrong}
        frame = raw_client.HEADER.pack(0, self.sent, *fields.values()) + payload
        at = SIGNALS_SIZE + self.sent % self.slots * FRAME_SIZE
        self.memory[at + 8:at + len(frame)] = frame[8:]
        self.memory[at:at + 8] = frame[:8]
        self.link.send(bytes([WAKE, 0]))
        return at

    def receive(self):
        """The next reply frame's payload."""
        while True:
            self.received += 1
            at = SIGNALS_SIZE + (self.slots + self.received % self.reply_slots) * FRAME_SIZE

            def size():
                (seq,) = struct.unpack_from("<I", self.memory, at + 4)
                return seq == self.received and struct.unpack_from("<H", self.memory, at + 12)[0]

            if payload := self.memory[at + raw_client.HEADER.size:at + harness.wait_until(size)]:
                return payload

    def status_of(self, payload):
        self.send(payload)
        return self.receive()[0]

    def is_hung_up_on(self):
        try:
            while self.link.recv(8192):
                pass
        except ConnectionResetError:
            pass
        return True
