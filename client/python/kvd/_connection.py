"""What the two clients share: a handle for each process, and its buffers."""

import contextlib
import os
import threading
import weakref
from typing import Any, Callable, NamedTuple, Optional, TypeVar, Union

from . import _calls, _nodes
from ._calls import Key, Seconds, Value
from ._errors import BufferLent, Error, InvalidArgument
from ._native import Handle, Memory
from ._secret import Secret
from ._values import memory_of, parts_of

Path = Union[str, "os.PathLike[str]"]

C = TypeVar("C", bound="Connection")

CLOSED = "the client is closed"
_MAX_WAIT_MS = 2**31 - 1

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()

# Registered memory that a stalled daemon still had when its client closed. It is never freed.
_still_lent: list[Memory] = []


class Buffer(Memory):
    """Memory from allocate(). It lasts while anything refers to it, also after close()."""

    def __init__(self, address: int, size: int, on_device: bool, handle: Handle,
                 released: Callable[[], None]) -> None:
        super().__init__(address, size, handle, on_device)
        self._handle = handle
        self._released = released

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"<kvd.Buffer of {self.size} bytes on the {'GPU' if self.on_device else 'host'}>"

    def __reduce__(self) -> Any:
        raise TypeError("a kvd.Buffer cannot be pickled or copied; use bytes(buffer)")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self.on_device:
            raise AttributeError("this buffer is in host memory")
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "strides": None,
                "data": (self.address, False), "stream": None}

    def __del__(self) -> None:
        try:
            self._handle.release(self)
        except Error:
            pass  # The daemon may still use it. Closing the handle frees it.
        self._released()


class Settings(NamedTuple):
    address: Optional[str]
    timeout_ms: int
    secret_file: Optional[str]
    secret: Optional[Secret]
    rdma_device: Optional[str]
    user: Optional[str] = None

    def connect(self) -> Handle:
        return Handle(self.address, self.timeout_ms, self.secret_file,
                      None if self.secret is None else self.secret.value, self.rdma_device,
                      self.user)


class Connection:
    # A pickle leaves out these attributes, and _forget_parent() makes them anew.
    _PER_PROCESS: tuple[str, ...] = ("_connecting", "_handle", "_registered")

    def __init__(self, address: Optional[Path] = None, *, timeout: Optional[Seconds] = None,
                 secret: Optional[bytes] = None, secret_file: Optional[Path] = None,
                 rdma_device: Optional[str] = None, user: Optional[str] = None) -> None:
        """address is a socket's path, [rdma://|tcp://|tls://]HOST or registry://HOST/CLUSTER.

        None means $KVD_SERVER, else the kvd on this host. timeout is the time without progress
        after which a call fails, by default 10 seconds. user says whose the secret is.
        """
        self._registered: dict[int, Memory] = {}
        self._handle: Optional[Handle] = None
        self._closed = False
        self._connecting = threading.Lock()
        self._settings = Settings(None if address is None else os.fspath(address),
                                  _calls.milliseconds(timeout),
                                  None if secret_file is None else os.fspath(secret_file),
                                  None if secret is None else Secret(secret), rdma_device, user)
        _connections.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._PER_PROCESS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The copy connects at its first call. An error here would hang a multiprocessing.Pool."""
        vars(self).update(state)
        self._forget_parent()
        _connections.add(self)

    @classmethod
    def _unconnected(cls: type[C], settings: Settings) -> C:
        client = cls.__new__(cls)
        client.__setstate__({"_settings": settings, "_closed": False})
        return client

    def _connect(self) -> Handle:
        with self._connecting:
            handle = self._handle
            if not handle and not self._closed:
                handle = self._handle = self._settings.connect()
                if self._closed:  # Another thread closed the client meanwhile.
                    self._handle = None
            if not handle or self._closed:
                raise InvalidArgument(CLOSED)
            return handle

    def _forget_parent(self) -> None:
        self._connecting = threading.Lock()
        self._handle = None
        self._registered = {}

    def _close(self) -> None:
        self._closed = True
        handle, self._handle = self._handle, None
        while handle and self._registered:
            memory = self._registered.popitem()[1]
            try:
                handle.release(memory)
            except Error:
                _still_lent.append(memory)

    def __del__(self) -> None:
        # The constructor may have refused its arguments.
        with contextlib.suppress(AttributeError):
            self._close()

    def _waker(self) -> Callable[[], None]:
        """Returns a function that makes the event loop poll again, if there is one.

        A blocking call of the library may consume the event that the loop is waiting for.
        """
        return lambda: None

    @property
    def transport(self) -> str:
        """The link to the node that answered first: "shm", "rdma", "tcp" or "tls"."""
        return self._connect().transport()

    def client_stats(self) -> dict[str, int]:
        """This client's own counters, such as bytes_direct and bytes_staged."""
        return {name: value for name, _, value in self._connect().client_stats()}

    def node_of(self, key: Key) -> str:
        """The name of the node that owns a key."""
        handle = self._connect()
        return _nodes.node_at(handle, handle.node_of(key)).name

    def allocate(self, size: int, *, device: Optional[int] = None) -> Buffer:
        """Memory that kvd reaches directly on every link, on the host or on a GPU."""
        handle = self._connect()
        address = handle.allocate(size) if device is None else handle.allocate(size, device)
        self._waker()()
        return Buffer(address, size, device is not None, handle, self._waker())

    def register(self, array: Value) -> None:
        """Lets kvd reach an array, or any part of it, directly. Keeps it until unregister().

        What another client of this process has allocated or registered is shared with that one.
        """
        memory = memory_of(array)
        if memory.readonly:
            raise InvalidArgument("read-only memory cannot be registered; put it as it is")
        self._connect().register(memory)
        self._registered[memory.address] = memory
        self._waker()()

    def unregister(self, array: Value) -> None:
        address = memory_of(array).address
        if address not in self._registered:
            raise InvalidArgument("this array is not registered")
        try:
            self._connect().release(self._registered[address])
        finally:
            self._waker()()
        del self._registered[address]

    def _buffer_is_back(self, buffer: Value, wait: float) -> bool:
        try:
            # The daemon lets go of all buffers at once, so the waits do not add up.
            for memory in map(memory_of, parts_of(buffer)):
                if memory.size:
                    self._connect().wait_for(memory, int(min(wait * 1000, _MAX_WAIT_MS)))
        except BufferLent:
            return False
        finally:
            self._waker()()
        return True


def _after_fork() -> None:
    for connection in list(_connections):
        connection._forget_parent()


os.register_at_fork(after_in_child=_after_fork)
