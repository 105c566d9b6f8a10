"""kvd's handshake and frames over TCP, by hand, for clients that the library would never be."""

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


def signature(secret, purpose, hello_sent, challenge):
    key = hmac.digest(secret, b"kvd secret\0", "sha256")
    transcript = hello_sent[5:] + challenge[5:15] + challenge[16:]
    return hmac.digest(key, purpose + b"\0" + transcript, "sha256")


def open_lane():
    return struct.pack("<BII", OPEN_LANE, 0, 1 << 17)


class RawClient:
    def __init__(self, link):
        self.link = link
        self.link.settimeout(harness.TIMEOUT)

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

    def shake_hands(self, secret):
        """Returns the answer to the proof, and keeps the messages that led to it."""
        self.hello = hello()
        self.challenge = self.ask(self.hello)
        self.proof = bytes([PROOF, 1]) + signature(secret, b"kvd client proof", self.hello,
                                                   self.challenge)
        return self.ask(self.proof)
