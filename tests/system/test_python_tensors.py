"""torch tensors, and GPU arrays on the stand-in driver."""

import ctypes
import multiprocessing
import os

import pytest

from behaviour_suite import STAND_IN, stand_in
from python_package import pykvd

pytestmark = pytest.mark.unsanitized


def test_torch_tensors_of_any_type(kvd):
    torch = pytest.importorskip("torch", reason="torch is not installed (Debian: python3-torch)")
    with pykvd.Client(kvd.socket) as client:
        for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.complex64):
            tensor = (torch.rand(3, 200, 100) * 2).floor().to(dtype)
            back = torch.zeros_like(tensor)
            client.register(back)
            client.put("key", [tensor[2], tensor[0, 0, 1], tensor[:0]])
            client.get_into("key", [back[1], back[2, 0, 0]])
            assert back[1].equal(tensor[2]) and back[2, 0, 0] == tensor[0, 0, 1]
            assert back[0].equal(torch.zeros_like(back[0]))
            client.unregister(back)

        weights = torch.rand(100_000, dtype=torch.bfloat16, requires_grad=True)
        shared = torch.frombuffer(client.allocate(200_000), dtype=torch.bfloat16)
        client.put("key", weights)
        client.get_into("key", shared)
        assert shared.equal(weights) and client.client_stats()["bytes_direct"] == 200_000

        for wrong, text in [(torch.ones(2, 2).T, "contiguous"),
                            (torch.ones(2).to_sparse(), "contiguous"),
                            (torch.ones(2, dtype=torch.cfloat).conj(), "lazy"),
                            (torch.ones(2, device="meta"), "meta")]:
            with pytest.raises(ValueError, match=text):
                client.put("key", wrong)


class Driver:
    """As much of a GPU array library as the test needs."""

    def __init__(self):
        self.library = ctypes.CDLL(str(STAND_IN / "libcuda.so.1"))
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)

    def call(self, symbol, *arguments):
        arguments = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
        assert getattr(self.library, symbol)(*arguments) == 0

    def make(self, symbol, argument):
        made = ctypes.c_uint64()
        self.call(symbol, ctypes.byref(made), argument)
        return made.value

    def read(self, address, size):
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpy", data, address, size)
        return data.raw


class GpuArray:
    def __init__(self, address, size, **fields):
        self.__cuda_array_interface__ = {"version": 3, "typestr": "<f2", "shape": (2, size // 4),
                                         "data": (address, False), **fields}


def use_gpu_arrays(socket):
    driver = Driver()
    own_stream = driver.make("cuStreamCreate", 1)
    client = pykvd.Client(socket)
    for size, registered in [(64, False), (400_000, False), (64, True), (400_000, True)]:
        address = driver.make("cuMemAlloc_v2", size)
        if registered:
            client.register(GpuArray(address, size))
        # The stand-in makes this copy only once something waits for its stream.
        for stream in (own_stream, 1, 2):
            data = os.urandom(size)
            os.environ["FAKE_CUDA_APPLICATION"] = "1"
            driver.call("cuMemcpyAsync", address, data, size, stream)
            del os.environ["FAKE_CUDA_APPLICATION"]
            client.put("key", GpuArray(address, size, stream=stream))
            assert client.get("key") == data
        client.put("key", data[::-1])
        assert client.get_into("key", GpuArray(address, size, strides=(size // 2, 2))) == size
        assert driver.read(address, size) == data[::-1]
    assert client.client_stats()["bytes_direct"] == 4 * size

    pages = pykvd.Pages([GpuArray(address, size)])
    client.put("page", pages[0])
    assert pages[1].on_device and client.get_into("page", pages[1]) == size // 2
    assert driver.read(address, size) == data[::-1][:size // 2] * 2

    buffer = client.allocate(size, device=0)
    client.get_into("key", buffer)
    assert driver.read(buffer.__cuda_array_interface__["data"][0], size) == data[::-1]
    with pytest.raises(BufferError, match="GPU"):
        memoryview(buffer)
    for fields in ({"strides": (2, 4)}, {"stream": 0}, {"mask": buffer}, {"typestr": "|O8"}):
        with pytest.raises(ValueError):
            client.put("key", GpuArray(address, size, **fields))
    with pytest.raises(BufferError):
        client.get_into("key", GpuArray(address, size, data=(address, True)))
    unregistered = GpuArray(driver.make("cuMemAlloc_v2", size), size)
    for os.environ["FAKE_CUDA_FAIL"] in ("cuMemcpyAsync", "cuStreamSynchronize"):
        for call in (client.put, client.get_into):
            with pytest.raises(pykvd.Error, match="CUDA error 999"):
                call("key", unregistered)
        assert client.get("key") == data[::-1]
    del os.environ["FAKE_CUDA_FAIL"]
    client.put("key", GpuArray(0, 0, stream=1))
    assert client.get("key") == b""


def test_gpu_arrays_and_their_streams(make_kvd):
    daemon = make_kvd({"gpu.memory": "8M"}, env=stand_in())
    # A driver stays loaded for good, so keep it out of this process.
    child = multiprocessing.get_context("fork").Process(target=use_gpu_arrays, args=[daemon.socket])
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
