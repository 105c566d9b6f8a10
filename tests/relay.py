"""A relay on loopback between a client and a node, which may meddle with what passes."""

import contextlib
import socket
import threading

import harness


def pump(source, sink, change=lambda data: data):
    """Passes bytes on until either end hangs up, and then hangs up on both."""
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(change(data))
    for end in (source, sink):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


class Relay:
    """Runs serve(client, server) on a thread for each connection. Use it in a `with`."""

    MOST_CONNECTIONS = 200

    def __init__(self, endpoint, serve):
        host, port = endpoint.split(":")
        self.target, self.serve = (host, int(port)), serve
        self.listener = socket.create_server(("127.0.0.1", harness.free_port()))
        self.endpoint = "127.0.0.1:%d" % self.listener.getsockname()[1]
        self.sockets = [self.listener]
        self.threads = [threading.Thread(target=self._accept)]

    def _accept(self):
        with contextlib.suppress(OSError):
            for _ in range(self.MOST_CONNECTIONS):
                client = self.listener.accept()[0]
                self.sockets.append(client)
                try:
                    self.sockets.append(socket.create_connection(self.target))
                except ConnectionRefusedError:
                    client.close()
                    continue
                for end in self.sockets[-2:]:
                    end.settimeout(harness.TIMEOUT)
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.threads.append(threading.Thread(target=self.serve, args=self.sockets[-2:]))
                self.threads[-1].start()

    def __enter__(self):
        self.threads[0].start()
        return self

    def __exit__(self, *_):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.threads[0].join()
        for end in self.sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for thread in self.threads:
            thread.join()
        for end in self.sockets:
            end.close()


def both_ways(upward=lambda data: data, downward=lambda data: data):
    """A `serve` that passes each piece through one of these functions."""
    def serve(client, server):
        down = threading.Thread(target=pump, args=(server, client, downward))
        down.start()
        pump(client, server, upward)
        down.join()

    return serve


class Capture(Relay):
    """Keeps all that passes, in .seen."""

    def __init__(self, endpoint):
        self.seen = bytearray()
        super().__init__(endpoint, both_ways(self._keep, self._keep))

    def _keep(self, data):
        self.seen += data
        return data
