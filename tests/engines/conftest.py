"""These tests run in the environment that `make test-engines` installs."""

import pytest

import harness


@pytest.fixture
def cache(make_kvd):
    return make_kvd({"memory": "512M", "workers": 1, "when_full": "evict",
                     "listen": harness.free_endpoint()})
