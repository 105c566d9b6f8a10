"""The asyncio client."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Callable, Literal, Optional, TypeVar, Union, overload

from . import _calls, _nodes
from ._async_scan import AsyncScan
from ._batch import Batch
from ._calls import Info, Items, Key, Moment, Seconds, Unset, Value, Versions
from ._client import Client
from ._connection import CLOSED, Connection
from ._errors import Error, InvalidArgument
from ._native import Handle, Operation
from ._nodes import Cluster, Counter, Node, Session
from ._pump import Pump

_LENT_POLL_SECONDS = 0.01

T = TypeVar("T")


class AsyncClient(Connection):
    """Client's calls as coroutines, for one event loop at a time. Calls made together share frames.

    It connects at `async with`, at connect() or at its first call. A call that is cancelled may
    still take effect. If it was given buffers, it stays until kvd has finished with them.
    """

    _pump: Optional[Pump] = None
    _dialing: "Optional[asyncio.Future[Handle]]" = None
    _blocking: Optional[Client] = None
    _PER_PROCESS = (*Connection._PER_PROCESS, "_pump", "_dialing", "_blocking")

    async def connect(self) -> "AsyncClient":
        await self._start()
        return self

    async def __aenter__(self) -> "AsyncClient":
        return await self.connect()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Waits for the calls on keys that are under way."""
        self._closed = True
        if self._pump and not self._pump.loop.is_closed():
            await self._pump.drain()
        self._pump = self._dialing = self._blocking = None
        self._close()

    def _forget_parent(self) -> None:
        self._pump = self._dialing = self._blocking = None
        super()._forget_parent()

    def _waker(self) -> Callable[[], None]:
        reference = weakref.ref(self)

        def wake() -> None:
            client = reference()
            if client and client._pump:
                client._pump.wake()

        return wake

    async def _dial(self, loop: asyncio.AbstractEventLoop) -> None:
        """Calls share one attempt, so that they keep their order and wait for one timeout."""
        dialing = self._dialing
        if not dialing or dialing.get_loop() is not loop:
            dialing = self._dialing = loop.run_in_executor(None, self._connect)
            dialing.add_done_callback(self._end_dial)
        await asyncio.shield(dialing)

    def _end_dial(self, dialing: "asyncio.Future[Handle]") -> None:
        self._dialing = None
        if not dialing.cancelled():
            # Reading the exception keeps asyncio from logging it when every caller was cancelled.
            dialing.exception()

    async def _start(self) -> Pump:
        loop = asyncio.get_running_loop()
        if not self._handle or self._dialing:
            await self._dial(loop)
        handle = self._connect()
        if self._pump and self._pump.loop is not loop:
            if self._pump.busy and not self._pump.loop.is_closed():
                raise RuntimeError("this client is in use by another event loop; make one for each")
            self._pump = None
        self._pump = self._pump or Pump(handle, loop)
        return self._pump

    async def _run_all(self, operations: list[Operation]) -> list[Operation]:
        pump = await self._start()
        if not operations:
            return operations
        done = pump.submit(operations)
        try:
            await asyncio.shield(done)
        except asyncio.CancelledError:
            # The caller may reuse its buffers as soon as we return. The timeout bounds this wait.
            while not done.done() and any(operation.capacity for operation in operations):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.shield(done)
            _calls.check_none_lent(operations)
            raise
        return operations

    async def _run(self, operation: Operation) -> Operation:
        await self._run_all([operation])
        return operation

    async def _in_thread(self, call: Callable[[Client], T]) -> T:
        """Makes a call that the library offers only in a blocking form.

        It gets a second connection, since it would keep the loop from using the first.
        """
        if self._closed:
            raise InvalidArgument(CLOSED)
        self._blocking = self._blocking or Client._unconnected(self._settings)
        return await asyncio.to_thread(call, self._blocking)

    async def get(self, key: Key) -> Optional[bytes]:
        return _calls.value(await self._run(_calls.get(key)))

    async def get_with_info(self, key: Key) -> Optional[tuple[bytes, Info]]:
        return _calls.value_and_info(await self._run(_calls.get_with_info(key)))

    async def get_into(self, key: Key, buffer: Value, *,
                       offset: Optional[int] = None) -> Optional[int]:
        return _calls.size_read(await self._run(_calls.get_into(key, buffer, offset)), offset)

    async def get_into_with_info(self, key: Key, buffer: Value, *,
                                 offset: Optional[int] = None) -> Optional[tuple[int, Info]]:
        operation = _calls.get_into_with_info(key, buffer, offset)
        return _calls.size_and_info(await self._run(operation), offset)

    async def put(self, key: Key, value: Value, *, ttl: Optional[Seconds] = None,
                  expires_at: Optional[Moment] = None, keep_ttl: bool = False, flags: int = 0,
                  if_absent: bool = False, if_present: bool = False,
                  if_version: Optional[int] = None) -> int:
        operation = _calls.put(key, value, ttl, expires_at, keep_ttl, flags, if_absent, if_present,
                               if_version)
        return _calls.version(await self._run(operation))

    async def delete(self, key: Key, *, if_version: Optional[int] = None) -> bool:
        return _calls.found(await self._run(_calls.delete(key, if_version)))

    async def exists(self, key: Key) -> bool:
        return _calls.found(await self._run(_calls.exists(key)))

    async def stat(self, key: Key) -> Optional[Info]:
        return _calls.info(await self._run(_calls.stat(key)))

    async def lookup(self, key: Key, *, lease: Optional[Seconds] = None) -> bool:
        return _calls.found(await self._run(_calls.lookup(key, _calls.milliseconds(lease))))

    async def touch(self, key: Key, ttl: Union[Seconds, None, Unset] = Unset.UNSET, *,
                    expires_at: Optional[Moment] = None, if_version: Optional[int] = None) -> bool:
        return _calls.found(await self._run(_calls.touch(key, ttl, expires_at, if_version)))

    async def incr(self, key: Key, by: int = 1, *, ttl: Optional[Seconds] = None,
                   expires_at: Optional[Moment] = None) -> int:
        return _calls.number(await self._run(_calls.incr(key, by, ttl, expires_at)))

    async def incr_with_version(self, key: Key, by: int = 1, *, ttl: Optional[Seconds] = None,
                                expires_at: Optional[Moment] = None) -> tuple[int, int]:
        return _calls.number_and_version(await self._run(_calls.incr(key, by, ttl, expires_at)))

    @overload
    async def get_many(self, keys: Iterable[Key], *,
                       return_exceptions: Literal[False] = False) -> list[Optional[bytes]]: ...

    @overload
    async def get_many(self, keys: Iterable[Key], *,
                       return_exceptions: bool) -> Sequence[Union[bytes, None, Error]]: ...

    async def get_many(self, keys: Iterable[Key], *, return_exceptions: bool = False) -> list[Any]:
        operations = [_calls.get(key) for key in _calls.each(keys)]
        return _calls.results(await self._run_all(operations), _calls.value, return_exceptions)

    @overload
    async def get_many_with_info(
            self, keys: Iterable[Key], *,
            return_exceptions: Literal[False] = False) -> list[Optional[tuple[bytes, Info]]]: ...

    @overload
    async def get_many_with_info(
            self, keys: Iterable[Key], *,
            return_exceptions: bool) -> Sequence[Union[tuple[bytes, Info], None, Error]]: ...

    async def get_many_with_info(self, keys: Iterable[Key], *,
                                 return_exceptions: bool = False) -> list[Any]:
        operations = [_calls.get_with_info(key) for key in _calls.each(keys)]
        return _calls.results(await self._run_all(operations), _calls.value_and_info,
                              return_exceptions)

    @overload
    async def get_many_into(self, items: Items, *,
                            return_exceptions: Literal[False] = False) -> list[Optional[int]]: ...

    @overload
    async def get_many_into(self, items: Items, *,
                            return_exceptions: bool) -> Sequence[Union[int, None, Error]]: ...

    async def get_many_into(self, items: Items, *, return_exceptions: bool = False) -> list[Any]:
        operations = [_calls.get_into(*item) for item in _calls.pairs(items)]
        return _calls.results(await self._run_all(operations), _calls.size_read, return_exceptions)

    @overload
    async def put_many(self, items: Items, *, ttl: Optional[Seconds] = None,
                       expires_at: Optional[Moment] = None, keep_ttl: bool = False, flags: int = 0,
                       if_absent: bool = False, if_present: bool = False,
                       if_version: Optional[Versions] = None,
                       return_exceptions: Literal[False] = False) -> list[int]: ...

    @overload
    async def put_many(self, items: Items, *, ttl: Optional[Seconds] = None,
                       expires_at: Optional[Moment] = None, keep_ttl: bool = False, flags: int = 0,
                       if_absent: bool = False, if_present: bool = False,
                       if_version: Optional[Versions] = None,
                       return_exceptions: bool) -> Sequence[Union[int, Error]]: ...

    async def put_many(self, items: Items, *, ttl: Optional[Seconds] = None,
                       expires_at: Optional[Moment] = None, keep_ttl: bool = False, flags: int = 0,
                       if_absent: bool = False, if_present: bool = False,
                       if_version: Optional[Versions] = None,
                       return_exceptions: bool = False) -> list[Any]:
        operations = _calls.puts(items, ttl, expires_at, keep_ttl, flags, if_absent, if_present,
                                 if_version)
        return _calls.results(await self._run_all(operations), _calls.version, return_exceptions)

    @overload
    async def delete_many(self, keys: Iterable[Key], *, if_version: Optional[Versions] = None,
                          return_exceptions: Literal[False] = False) -> list[bool]: ...

    @overload
    async def delete_many(self, keys: Iterable[Key], *, if_version: Optional[Versions] = None,
                          return_exceptions: bool) -> Sequence[Union[bool, Error]]: ...

    async def delete_many(self, keys: Iterable[Key], *, if_version: Optional[Versions] = None,
                          return_exceptions: bool = False) -> list[Any]:
        operations = _calls.deletes(keys, if_version)
        return _calls.results(await self._run_all(operations), _calls.found, return_exceptions)

    @overload
    async def exists_many(self, keys: Iterable[Key], *,
                          return_exceptions: Literal[False] = False) -> list[bool]: ...

    @overload
    async def exists_many(self, keys: Iterable[Key], *,
                          return_exceptions: bool) -> Sequence[Union[bool, Error]]: ...

    async def exists_many(self, keys: Iterable[Key], *,
                          return_exceptions: bool = False) -> list[Any]:
        operations = [_calls.exists(key) for key in _calls.each(keys)]
        return _calls.results(await self._run_all(operations), _calls.found, return_exceptions)

    @overload
    async def lookup_many(self, keys: Iterable[Key], *, lease: Optional[Seconds] = None,
                          return_exceptions: Literal[False] = False) -> list[bool]: ...

    @overload
    async def lookup_many(self, keys: Iterable[Key], *, lease: Optional[Seconds] = None,
                          return_exceptions: bool) -> Sequence[Union[bool, Error]]: ...

    async def lookup_many(self, keys: Iterable[Key], *, lease: Optional[Seconds] = None,
                          return_exceptions: bool = False) -> list[Any]:
        operations = _calls.lookups(keys, lease)
        return _calls.results(await self._run_all(operations), _calls.found, return_exceptions)

    async def lookup_prefix(self, keys: Iterable[Key], *, lease: Optional[Seconds] = None) -> int:
        keys, lease_ms = list(_calls.each(keys)), _calls.milliseconds(lease)
        if lease_ms:
            # As in kvd_lookup_prefix(), a lease behind a gap would only use up the node's share.
            del keys[await self.count_prefix(keys, stop_at_unavailable=True):]
        return _calls.leading(await self._run_all(_calls.lookups(keys, lease)), True)

    async def run(self, batch: Batch, *, return_exceptions: bool = False) -> list[Any]:
        operations, read = batch._prepare()
        return _calls.results(await self._run_all(operations), read, return_exceptions)

    async def count_prefix(self, keys: Iterable[Key], *, stop_at_unavailable: bool = False) -> int:
        operations = await self._run_all([_calls.exists(key) for key in _calls.each(keys)])
        return _calls.leading(operations, stop_at_unavailable)

    def keys(self, prefix: Key = b"", *, node: Optional[str] = None) -> AsyncIterator[bytes]:
        return AsyncScan(lambda: self._in_thread(lambda client: client.keys(prefix, node=node)))

    async def clear(self, prefix: Key) -> int:
        return await self._in_thread(lambda client: client.clear(prefix))

    async def nodes(self, *, ping: bool = True) -> list[Node]:
        if ping:
            return await self._in_thread(Client.nodes)
        await self._start()
        return _nodes.describe(self._connect(), False)

    async def cluster(self) -> Cluster:
        return await self._in_thread(Client.cluster)

    async def cluster_remove(self, name: str) -> None:
        await self._in_thread(lambda client: client.cluster_remove(name))

    async def cluster_remove_dead(self, name: str, *, most_lost: int = 0) -> None:
        await self._in_thread(lambda client: client.cluster_remove_dead(name, most_lost=most_lost))

    async def cluster_set_replicas(self, replicas: int) -> None:
        await self._in_thread(lambda client: client.cluster_set_replicas(replicas))

    async def cluster_set_lease(self, lease: Seconds) -> None:
        await self._in_thread(lambda client: client.cluster_set_lease(lease))

    async def ping(self, *, node: Optional[str] = None) -> None:
        await self._in_thread(lambda client: client.ping(node=node))

    async def counters(self, *, node: Optional[str] = None) -> dict[str, Counter]:
        return await self._in_thread(lambda client: client.counters(node=node))

    async def stats(self, *, node: Optional[str] = None) -> dict[str, int]:
        return await self._in_thread(lambda client: client.stats(node=node))

    async def sessions(self, *, node: Optional[str] = None) -> list[Session]:
        return await self._in_thread(lambda client: client.sessions(node=node))

    async def sample(self, prefix: Key = b"", *, node: Optional[str] = None) -> dict[bytes, float]:
        return await self._in_thread(lambda client: client.sample(prefix, node=node))

    async def wait_for(self, buffer: Value, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self._buffer_is_back(buffer, 0):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(_LENT_POLL_SECONDS)
        return True
