"""Values that are scattered over memory, described by numbers instead of by objects."""

import operator
import sys
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Optional

from ._native import Memory, Rows

_ROW = 3  # address, size and stride


def _table(*columns: Sequence[int]) -> bytes:
    """The columns side by side. Those that are left out are zero."""
    rows = array("Q", bytes(8 * _ROW * len(columns[0])))
    for number, column in enumerate(columns):
        if len(column) != len(columns[0]):
            raise ValueError(f"there are {len(columns[0])} addresses, but {len(column)} sizes")
        rows[number::_ROW] = array("Q", column)
    return rows.tobytes()


class Pieces(Rows):
    """A value or a buffer that lies at these addresses, with a size in bytes for each.

    kvd cannot check them. The memory must stay mapped while a call uses it, and `owner` is kept
    alive for that long. On a GPU, the caller waits for its own work on the memory first.
    """

    __slots__ = ()

    def __init__(self, addresses: Sequence[int], sizes: Sequence[int], *, owner: object = None,
                 on_device: bool = False) -> None:
        super().__init__(_table(addresses, sizes), 0, owner, on_device)

    @property
    def size(self) -> int:
        """The number of bytes in all the pieces."""
        return sum(memoryview(self._table).cast("Q")[1::_ROW])

    def _memories(self) -> list[Memory]:
        numbers = iter(memoryview(self._table).cast("Q"))
        return [Memory(address + self._index * stride, size, self, self.on_device)
                for address, size, stride in zip(numbers, numbers, numbers)]


class _Shape(NamedTuple):
    address: int
    extents: Sequence[int]
    strides: Sequence[int]  # in bytes
    item_size: int
    on_device: bool


def _dense_strides(extents: Sequence[int], item_size: int) -> list[int]:
    strides = []
    for extent in reversed(extents):
        strides.append(item_size)
        item_size *= extent
    return strides[::-1]


def _shape_of(value: Any) -> _Shape:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.device.type not in ("cpu", "cuda"):
            raise ValueError(f"kvd cannot reach a tensor on {value.device}; move it to cpu or cuda")
        item_size = value.element_size()
        return _Shape(value.data_ptr(), value.shape, [step * item_size for step in value.stride()],
                      item_size, value.is_cuda)
    on_device = hasattr(value, "__cuda_array_interface__")
    interface = getattr(value, "__cuda_array_interface__" if on_device else "__array_interface__",
                        None)
    if interface is None:
        view = memoryview(value)
        interface = {"data": (Memory.of(view).address, view.readonly), "shape": view.shape,
                     "typestr": f"|V{view.itemsize}"}
    address, readonly = interface["data"]
    if readonly or interface["typestr"][1] not in "biufcV":
        raise ValueError("pages must be writable, and hold numbers or bytes")
    item_size = int(interface["typestr"][2:])
    strides = interface.get("strides") or _dense_strides(interface["shape"], item_size)
    return _Shape(address, interface["shape"], strides, item_size, on_device)


def _runs(shape: _Shape, axis: int) -> tuple[list[int], int]:
    """The addresses of page 0's contiguous runs, in the order of memory, and the size of each."""
    addresses, size = [shape.address], shape.item_size
    others = [pair for at, pair in enumerate(zip(shape.strides, shape.extents)) if at != axis]
    for stride, extent in sorted(others):
        if stride == size and len(addresses) == 1:
            size *= extent
        else:
            addresses = [start + step * stride for step in range(extent) for start in addresses]
    return addresses, size


class Pages:
    """A pool of numbered pages, each with a part in every one of these arrays.

    pages[n] is the Pieces of index n along `axis`, in one array after the other. The arrays need
    not be contiguous. Within an array the bytes are in the order of memory.
    """

    def __init__(self, arrays: Iterable[Any], *, axis: int = 0) -> None:
        if hasattr(arrays, "shape"):
            raise TypeError("expected a list of arrays, not one array")
        # A view keeps a bytearray from being resized.
        self._owner = [memoryview(one) if isinstance(one, bytearray) else one for one in arrays]
        shapes = [_shape_of(one) for one in self._owner]
        if not all(0 <= axis < len(shape.extents) and min(shape.strides) >= 0 for shape in shapes):
            raise ValueError(f"each array needs an axis {axis}, and no negative stride")
        if len({shape.extents[axis] for shape in shapes}) != 1:
            raise ValueError("give one or more arrays, with the same number of pages in each")
        self._count = shapes[0].extents[axis]
        self._on_device = any(shape.on_device for shape in shapes)

        rows: list[list[int]] = []
        last_kind: Optional[tuple[int, bool, int]] = None
        for shape in shapes:
            addresses, size = _runs(shape, axis)
            stride = shape.strides[axis]
            for address in addresses:
                if last_kind == (address, shape.on_device, stride):
                    rows[-1][1] += size
                else:
                    rows.append([address, size, stride])
                last_kind = (address + size, shape.on_device, stride)
        self._table = array("Q", [number for row in rows for number in row]).tobytes()
        self.page_size = sum(size for _, size, _ in rows)
        self.pieces_per_page = len(rows)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, page: int) -> Pieces:
        if not 0 <= operator.index(page) < self._count:
            raise IndexError(f"there is no page {page} among {self._count}")
        pieces = Pieces.__new__(Pieces)
        Rows.__init__(pieces, self._table, page, self._owner, self._on_device)
        return pieces
