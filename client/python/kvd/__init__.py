"""The client of kvd, a key-value store over RDMA, shared memory and TCP.

    with kvd.Client() as client:
        client.put("greeting", b"hello")
        client.get("greeting")
"""

from . import _native
from ._async import AsyncClient
from ._batch import Batch
from ._calls import Info
from ._client import Client
from ._connection import Buffer
from ._errors import (BufferLent, BufferTooSmall, Denied, Error, Exists, Full, InvalidArgument,
                      NotANumber, NotFound, OutcomeUnknown, Timeout, TooLarge, Unavailable,
                      Unsupported, VersionMismatch)
from ._jobs import Job
from ._nodes import Cluster, Counter, Member, Node, Session
from ._pieces import Pages, Pieces

__version__ = _native.VERSION

__all__ = [
    "AsyncClient", "Batch", "Buffer", "BufferLent", "BufferTooSmall", "Client", "Cluster",
    "Counter", "Denied", "Error", "Exists", "Full", "Info", "InvalidArgument", "Job", "Member",
    "Node", "NotANumber", "NotFound", "OutcomeUnknown", "Pages", "Pieces", "Session", "Timeout",
    "TooLarge", "Unavailable", "Unsupported", "VersionMismatch",
]

# So that tracebacks and help() show the names that users type.
for _name in __all__:
    globals()[_name].__module__ = __name__
