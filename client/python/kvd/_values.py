"""Finds the bytes of a caller's value, without copying them."""

import math
import re
import sys
from typing import Any, Union

from . import _cuda
from ._native import Memory
from ._pieces import Pieces

_PLAIN = frozenset((bytes, bytearray, memoryview))
_NOT_CONTIGUOUS = "the array is not contiguous; pass a contiguous copy, or a list of its pieces"

# The GPU streams whose work must end before kvd touches a value: each with an address on its GPU.
Streams = dict[tuple[object, int], int]


def _tensor_memory(torch: Any, tensor: Any, streams: Streams) -> Memory:
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        raise ValueError(_NOT_CONTIGUOUS)
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy view; call resolve_conj() and resolve_neg() first")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"kvd cannot reach a tensor on {tensor.device}; move it to cpu or cuda")
    memory = Memory(tensor.data_ptr(), tensor.numel() * tensor.element_size(), tensor,
                    tensor.is_cuda)
    if memory.on_device and memory.size:
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
        streams[tensor.device, stream] = memory.address
    return memory


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...], item_size: int) -> bool:
    for extent, stride in reversed(list(zip(shape, strides))):
        if extent > 1 and stride != item_size:
            return False
        item_size *= extent
    return True


def _cuda_array_memory(array: object, interface: dict[str, Any], streams: Streams) -> Memory:
    item = re.fullmatch(r"[<>|=]?([biufcmMSUV])(\d+)(\[\w+\])?", interface["typestr"])
    if not item or interface.get("mask") is not None:
        raise ValueError("kvd cannot store a GPU array that has a mask or an unknown type")
    item_size = int(item[2]) * (4 if item[1] == "U" else 1)
    address, readonly = interface["data"]
    memory = Memory(address or 0, math.prod(interface["shape"]) * item_size, array, True, readonly)
    strides, stream = interface.get("strides"), interface.get("stream")
    if memory.size and strides and not _is_contiguous(interface["shape"], strides, item_size):
        raise ValueError(_NOT_CONTIGUOUS)
    if stream == 0:
        raise ValueError("__cuda_array_interface__ does not allow stream 0; use None, 1 or 2")
    if memory.size and stream is not None:
        # The default streams are one for each device, and the interface does not name the device.
        streams[address if stream <= 2 else None, stream] = address
    return memory


def _piece(value: Any, streams: Streams) -> Any:
    if type(value) in _PLAIN or isinstance(value, Memory):
        return value
    if isinstance(value, str):
        raise TypeError("a value is bytes, not str; call encode() on it")
    # We never import torch. If the value is a tensor, the caller already has.
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _tensor_memory(torch, value, streams)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is not None:
        return _cuda_array_memory(value, interface, streams)
    if getattr(getattr(value, "dtype", None), "hasobject", False):
        raise TypeError("an array of Python objects has no bytes to store")
    return value


def parts_of(value: Any) -> list[Any]:
    """The single arrays that a value consists of."""
    if isinstance(value, Pieces):
        return value._memories()
    if not isinstance(value, (list, tuple)):
        return [value]
    return [memory for part in value
            for memory in (part._memories() if isinstance(part, Pieces) else (part,))]


def pieces_of(value: Any) -> Union[tuple[Any, ...], Pieces]:
    """The value as buffers and Memory objects, once the GPU's earlier work on them is done."""
    # The usual values skip the search for streams, which costs as much as a round trip.
    kind = type(value)
    if kind in _PLAIN or (kind is getattr(sys.modules.get("numpy"), "ndarray", None)
                          and not value.dtype.hasobject):
        return (value,)
    if isinstance(value, Pieces):
        return value
    streams: Streams = {}
    pieces = tuple([_piece(part, streams) for part in parts_of(value)])
    for (_, stream), address in streams.items():
        _cuda.synchronize(address, stream)
    return pieces


def memory_of(value: Any) -> Memory:
    if isinstance(value, Pieces):
        memories = value._memories()
        if len(memories) != 1:
            raise ValueError(f"expected one piece of memory, not {len(memories)}")
        return memories[0]
    piece = _piece(value, {})
    return piece if isinstance(piece, Memory) else Memory.of(piece)
