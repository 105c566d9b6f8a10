"""The tests of one file share a pair of guests, and each has programs of its own in them."""

import contextlib

import pytest

pytest.register_assert_rewrite("rdma_rig")

import rdma_rig  # noqa: E402


@pytest.fixture(scope="module")
def guest_pair():
    with rdma_rig.booted(hosts=2) as guests:
        yield guests


@pytest.fixture
def rig(guest_pair):
    with contextlib.ExitStack() as stack:
        yield rdma_rig.Rig(*guest_pair, stack)
