"""A bare client of memcached's text protocol, and a kvd that speaks it."""

import socket
import threading

import harness


def serve(make_kvd, settings=None):
    """Starts a kvd whose .port serves the protocol."""
    port = harness.free_port()
    kvd = make_kvd({"memcached.listen": f"127.0.0.1:{port}", **(settings or {})})
    kvd.port = port
    return kvd


def store(key, value, command=b"set", exptime=0):
    return b"%s %s 0 %d %d\r\n%s\r\n" % (command, key, exptime, len(value), value)


def found(key, value):
    return b"VALUE %s 0 %d\r\n%s\r\n" % (key, len(value), value)


class Client:
    END = b"mg end-of-exchange k\r\n"
    END_REPLY = b"EN kend-of-exchange\r\n"

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), harness.TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, *pieces):
        """Sends each piece by itself. A server that hangs up shows in what is read."""
        try:
            for piece in pieces:
                self.socket.sendall(piece)
        except ConnectionError:
            pass

    def read(self, end=None):
        """Reads up to `end`. If the server hangs up first, the result ends with <closed>."""
        reply = bytearray()
        while end is None or not reply.endswith(end):
            try:
                more = self.socket.recv(1 << 20)
            except ConnectionError:
                more = b""
            if not more:
                return bytes(reply) + b"<closed>"
            reply += more
        return bytes(reply[:-len(end)])

    def exchange(self, *pieces):
        """Sends commands, and returns all that they were answered with."""
        if sum(map(len, pieces)) < 4096:
            self.send(*pieces, self.END)
            return self.read(self.END_REPLY)
        # A server stops reading from a client that leaves its answers unread.
        sender = threading.Thread(target=self.send, args=(*pieces, self.END))
        sender.start()
        try:
            return self.read(self.END_REPLY)
        finally:
            sender.join()

    def stats(self, report=b""):
        lines = self.exchange(b"stats %s\r\n" % report).decode().splitlines()
        assert lines.pop() == "END"
        return dict(line.removeprefix("STAT ").split(" ") for line in lines)


def exchange(server, *pieces):
    with Client(server.port) as client:
        return client.exchange(*pieces)
