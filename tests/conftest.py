"""Fixtures that end what they start. A daemon that does not stop cleanly fails its test."""

import contextlib
import functools

import pytest

pytest.register_assert_rewrite("harness", "managed")

import etcd_server  # noqa: E402
import harness  # noqa: E402


@contextlib.contextmanager
def _factory(kind):
    with contextlib.ExitStack() as stack:
        def make(*args, start=True, **options):
            server = kind(*args, **options)
            stack.callback(server.close)
            return server.start() if start else server

        yield make


@pytest.fixture
def make_kvd():
    """make_kvd(settings, start=True, ...) gives a harness.Kvd."""
    with _factory(harness.Kvd) as make:
        yield make


@pytest.fixture
def kvd(make_kvd):
    """A running daemon, at .socket and at .tcp."""
    return make_kvd({"listen": harness.free_endpoint()})


@pytest.fixture
def make_memcached():
    """make_memcached(*arguments, start=True) gives a harness.Memcached."""
    with _factory(harness.Memcached) as make:
        yield make


@pytest.fixture
def memcached(make_memcached):
    return make_memcached()


@pytest.fixture
def make_etcd():
    """make_etcd(*arguments, start=True, ...) gives an etcd_server.Etcd."""
    with _factory(etcd_server.Etcd) as make:
        yield make


@pytest.fixture
def etcd(make_etcd):
    return make_etcd()


@pytest.fixture
def make_managed(etcd, make_kvd, tmp_path):
    """make_managed(sync=..., settings=...) gives a managed.Managed, with no nodes yet."""
    # It needs the Python package, which not every test's build has.
    from managed import Managed

    return functools.partial(Managed, make_kvd, etcd, tmp_path)
