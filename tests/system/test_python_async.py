"""The Python package's asyncio client."""

import asyncio
import contextlib
import os
import signal
import weakref

import numpy as np
import pytest

import behaviour_suite
import harness
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

LARGE = 3_000_000


def run(address, test, **options):
    async def main():
        async with pykvd.AsyncClient(address, **{"timeout": 60, **options}) as client:
            await asyncio.wait_for(test(client), 30)

    asyncio.run(main())


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_every_call(kvd, link):
    async def test(client):
        value, buffer = os.urandom(LARGE), client.allocate(LARGE)
        version = await client.put("key", value, if_absent=True)
        assert await client.get("key") == value
        assert await client.get_into("key", buffer) == LARGE and bytes(buffer) == value
        assert await client.wait_for(buffer, 0)
        assert await client.touch("key", 60) and (await client.stat("key")).version == version
        assert await client.exists("key") and await client.delete("key")
        assert await client.incr("n", 2) == 2
        await client.put_many({"a": b"1", "b": b"22"})
        assert await client.get_many(["a", "c"]) == [b"1", None]
        assert await client.get_many_into({"b": buffer}) == [2]
        assert await client.count_prefix(["a", "b", "c", "n"]) == 2
        assert await client.delete_many(["a", "c"]) == [True, False]
        assert await client.exists_many(["a", "b"]) == [False, True]
        assert await client.get_many([]) == []
        with pytest.raises(pykvd.TooLarge, match="512"):
            await client.get("k" * 513)

    run(kvd.socket if link == "shm" else kvd.tcp, test)


def test_tasks_share_frames_and_keep_their_order(kvd):
    async def test(client):
        sums = await asyncio.gather(*(client.incr("n") for _ in range(2000)))
        assert sums == list(range(1, 2001))
        assert client.client_stats()["frames_sent"] < 200

    run(kvd.socket, test)


def test_first_calls_share_one_attempt_to_connect_and_keep_their_order(kvd, monkeypatch):
    def handle(*arguments):
        attempts.append(arguments)
        return pykvd._native.Handle(*arguments)

    async def count():
        return await asyncio.gather(*(client.incr("n") for _ in range(200)), return_exceptions=True)

    attempts = []
    monkeypatch.setattr(pykvd._connection, "Handle", handle)
    client = pykvd.AsyncClient(kvd.socket, timeout=60)
    kvd.stop()
    assert {type(error) for error in asyncio.run(count())} == {pykvd.Unavailable}
    assert len(attempts) == 1
    kvd.start()
    assert asyncio.run(count()) == list(range(1, 201))


def test_a_cancelled_call_stays_until_its_buffer_is_free(kvd):
    async def test(client):
        buffer = bytearray(LARGE)
        await client.put("key", b"x" * LARGE)
        behaviour_suite.pause(kvd)
        into = asyncio.create_task(client.get_into("key", buffer))
        plain = asyncio.create_task(client.get("key"))
        for _ in range(2):
            await asyncio.sleep(0.02)
            into.cancel()
            plain.cancel()
        await asyncio.sleep(0.02)
        states = plain.cancelled(), into.done()
        kvd.signal(signal.SIGCONT)
        assert states == (True, False)
        with pytest.raises(asyncio.CancelledError):
            await into
        buffer[:] = bytes(LARGE)
        assert await client.get("key") == b"x" * LARGE
        assert buffer == bytes(LARGE)

    run(kvd.socket, test)


@pytest.mark.parametrize("cancelled", [False, True])
def test_no_other_outcome_hides_a_lent_buffer(kvd, cancelled):
    async def stall_a_batch():
        """Returns whether the daemon stopped in the middle of a copy."""
        async with pykvd.AsyncClient(kvd.socket, timeout=0.3) as client:
            buffer = client.allocate(LARGE)
            pieces = [memoryview(buffer)[:LARGE // 2], memoryview(buffer)[LARGE // 2:]]
            await client.get_into("key", pieces)
            call = asyncio.create_task(
                client.get_many_into([("key", bytearray(1))] + [("key", pieces)] * 2000))
            while client.client_stats()["bytes_direct"] < 10 * LARGE and not call.done():
                await asyncio.sleep(0.001)
            behaviour_suite.pause(kvd)
            if cancelled:
                call.cancel()
            outcome, = await asyncio.gather(call, return_exceptions=True)
            if await client.wait_for(buffer, 0):
                return False
            assert isinstance(outcome, pykvd.BufferLent)
            assert not await client.wait_for(pieces, 0)
            kvd.signal(signal.SIGCONT)
            assert await client.wait_for(pieces, harness.TIMEOUT)
            return True

    def attempt():
        kvd.signal(signal.SIGCONT)
        # With so short a timeout, a busy machine can fail any one attempt.
        with contextlib.suppress(pykvd.Timeout, pykvd.Unavailable):
            return asyncio.run(stall_a_batch())

    kvd.ctl("put", "key", input=bytes(LARGE))
    harness.wait_until(attempt, "a stop in the middle of a copy")


def test_buffers_may_come_and_go_while_calls_wait(kvd):
    async def test(client):
        for i in range(50):
            call = asyncio.create_task(client.incr("n"))
            for _ in range(i % 5):
                await asyncio.sleep(0)
            client.allocate(4096)
            assert await call == i + 1

    run(kvd.socket, test)


def test_a_stalled_daemon_times_out(kvd):
    async def test(client):
        behaviour_suite.pause(kvd)
        with pytest.raises(pykvd.Timeout):
            await client.get("key")

    run(kvd.socket, test, timeout=1)


def test_closing_waits_for_calls_and_ends_the_session(kvd):
    async def test(client):
        call = asyncio.create_task(client.put("key", bytes(LARGE)))
        await asyncio.sleep(0)
        await client.close()
        assert await call
        with pytest.raises(pykvd.InvalidArgument, match="closed"):
            await client.get("key")
        harness.wait_until(lambda: kvd.stats()["sessions"] == 1, "the session to end")

    run(kvd.socket, test)


def test_closing_lets_go_of_registered_memory_though_a_late_call_is_refused(kvd):
    async def test(client):
        pool = np.ones(LARGE, np.uint8)
        alive = weakref.ref(pool)
        client.register(pool)
        del pool
        outcomes = await asyncio.gather(client.incr("n"), client.close(), client.incr("n"),
                                        return_exceptions=True)
        assert outcomes[0] == 1 and isinstance(outcomes[2], pykvd.InvalidArgument)
        assert alive() is None

    run(kvd.socket, test)


def test_a_client_serves_one_loop_after_another_and_a_forked_child(kvd):
    client = pykvd.AsyncClient(kvd.socket)
    assert asyncio.run(client.incr("n")) == 1
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(60)
            os._exit(asyncio.run(client.incr("n")))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert asyncio.run(client.incr("n")) == 3
