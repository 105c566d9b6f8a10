"""Clients that record what each operation returned, and when. Use RecordedLoad in a `with`."""

import collections
import itertools
import math
import random
import socket
import threading
import time

import harness
from linearizability import GET, PUT, Operation, first_violation
from python_package import pykvd

PREFIX = b"app:"
SIZES = (20, 20, 200, 4096, 4097, 70_000)
BUSY_KEYS = 24
BULKY_KEYS, BULKY_SIZE = 500, 200_000  # several times a node's memory
TIMEOUT = 2
TTL, EXPIRY_SLACK = 0.2, 0.05


class Unknown(Exception):
    """A write may have taken effect."""


class Refused(Exception):
    """Nothing has changed."""


class Native:
    takes_ttl = True

    def __init__(self, address, login):
        self.address, self.login, self.client = address, login, None

    def run(self, kind, key, value, ttl):
        try:
            self.client = self.client or pykvd.Client(self.address, timeout=TIMEOUT, **self.login)
        except (pykvd.Unavailable, pykvd.Timeout) as error:
            raise Refused from error
        try:
            if kind == GET:
                return self.client.get(key)
            return self.client.put(key, value, ttl=ttl) if value else self.client.delete(key)
        except (pykvd.OutcomeUnknown, pykvd.Timeout) as error:
            raise Unknown from error
        except (pykvd.Unavailable, pykvd.Full) as error:
            raise Refused from error

    def close(self):
        if self.client:
            self.client.close()


class Memcached:
    """Moves to the next front after any failure, whose outcome that protocol does not tell."""

    takes_ttl = False

    def __init__(self, endpoints):
        self.endpoints, self.file = itertools.cycle(endpoints), None

    def _exchange(self, kind, key, value):
        self.file.write(b"mg %s v\r\n" % key if kind == GET else b"md %s\r\n" % key if not value
                        else b"ms %s %d\r\n%s\r\n" % (key, len(value), value))
        self.file.flush()
        word, *rest = self.file.readline().split() or [b""]
        if word in (b"EN", b"HD", b"NF"):
            return None
        assert word in (b"VA", b"SERVER_ERROR", b""), (word, rest)
        if word != b"VA" or len(data := self.file.read(int(rest[0]) + 2)) < int(rest[0]) + 2:
            raise ConnectionError
        return data[:-2]

    def run(self, kind, key, value, ttl):
        try:
            if not self.file:
                with socket.create_connection(next(self.endpoints), TIMEOUT) as link:
                    self.file = link.makefile("rwb")
        except OSError as error:
            raise Refused from error
        try:
            return self._exchange(kind, key, value)
        except OSError as error:
            self.close()
            raise Unknown from error

    def close(self):
        file, self.file = self.file, None
        try:
            if file:
                file.close()
        except OSError:
            pass


def value_of(key, number, size):
    stamp = b"%d %d %s;" % (number, size, key)
    return (stamp * (size // len(stamp) + 1))[:max(size, len(stamp))]


def number_in(key, value):
    number, size = map(int, value.split(b" ", 2)[:2])
    assert value == value_of(key, number, size), f"{key} has a damaged value: {value[:80]}"
    return number


class RecordedLoad:
    """A thread for each client. Where the store evicts, the first also keeps it full."""

    def __init__(self, clients, seed, *, evicts, expires):
        self.evicts, self.expires = evicts, expires
        self.histories = collections.defaultdict(list)
        self.outcomes = collections.Counter()
        self.successes = [0] * len(clients)
        self.numbers = itertools.count()
        self.failures = []
        self.stopping = threading.Event()
        self.threads = [threading.Thread(target=self._run, args=(index, client, f"{seed} {index}"))
                        for index, client in enumerate(clients)]

    def record(self, client, kind, key, size=None, ttl=None):
        """Returns whether the operation succeeded. A put of no size is a delete."""
        number = next(self.numbers) if size else None
        value = size and value_of(key, number, size)
        start, outcome = time.monotonic(), "done"
        try:
            result = client.run(kind, key, value, ttl)
            end = time.monotonic()
        except (Unknown, Refused) as error:
            end, outcome = math.inf, type(error).__name__.lower()
        self.outcomes[outcome] += 1
        if kind == GET and outcome == "done":
            found = result and number_in(key, result)
            self.histories[key].append(Operation(GET, found, start, end))
        elif kind == PUT and outcome != "refused":
            self.histories[key].append(Operation(PUT, number, start, end, ttl or math.inf))
        return outcome == "done"

    def _run(self, index, client, seed):
        chance = random.Random(seed)
        try:
            while not self.stopping.wait(0.002):
                is_bulky = self.evicts and index == 0
                key = PREFIX + (b"bulky%d" % chance.randrange(BULKY_KEYS) if is_bulky else
                                b"%d" % chance.randrange(BUSY_KEYS))
                size = BULKY_SIZE if is_bulky else chance.choice((None, *SIZES))
                expires = self.expires and client.takes_ttl and size and chance.random() < 0.2
                if chance.random() < 0.5:
                    done = self.record(client, GET, key)
                else:
                    done = self.record(client, PUT, key, size, TTL if expires else None)
                self.successes[index] += done
        except BaseException as failure:
            self.failures.append(failure)
        finally:
            client.close()

    def advance(self, count=20):
        """Returns once each client has had this many more successes."""
        def done():
            if self.failures:
                raise self.failures[0]
            return all(now >= then + count for now, then in zip(self.successes, before))

        before = list(self.successes)
        harness.wait_until(done, "every client to go on")

    def check(self, client):
        """After the load: reads every key once more, and judges each key's history."""
        for key, history in list(self.histories.items()):
            harness.wait_until(lambda: self.record(client, GET, key), f"a read of {key}")
            wrong = first_violation(history, evicts=self.evicts, slack=EXPIRY_SLACK)
            before = wrong and sorted((each for each in history if each.start <= wrong.end),
                                      key=lambda each: each.start)[-12:]
            assert not wrong, "\n".join(map(str, [f"no order of {key} has {wrong} after", *before]))

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        for thread in self.threads:
            thread.join()
        if self.failures:
            raise self.failures[0]
