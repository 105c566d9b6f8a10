"""The settings that all back ends take, and the names that they give their keys."""

import dataclasses
import hashlib
import json
import logging
import re
from collections.abc import Mapping
from typing import Any, Optional

from .._calls import milliseconds

log = logging.getLogger("kvd.engines")

_MAX_PREFIX_BYTES = 200  # leaves room in a key for all that follows it
_MODEL_LETTERS = 32
_DIGEST_LETTERS = 24
# An engine that is offline names a model by its path in Hugging Face's cache, which varies by host.
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]+)/?")


def model_name(given: str) -> str:
    cached = _IN_HUB_CACHE.fullmatch(given)
    return f"{cached[1].replace('--', '/')}@{cached[2]}" if cached else given


@dataclasses.dataclass(frozen=True)
class Settings:
    address: Optional[str] = None
    prefix: str = ""
    timeout: float = 3
    lease: Optional[float] = 5
    ttl: Optional[float] = None
    secret_file: Optional[str] = None
    rdma_device: Optional[str] = None
    user: Optional[str] = None

    def __post_init__(self) -> None:
        for name in ("timeout", "lease", "ttl"):
            try:
                milliseconds(self.timeout or 0 if name == "timeout" else getattr(self, name))
            except (TypeError, ValueError):
                raise ValueError(f"kvd's {name} is a number of seconds above 0, not "
                                 f"{getattr(self, name)!r}") from None
        for name in ("address", "secret_file", "rdma_device", "user"):
            if not isinstance(getattr(self, name), (str, type(None))):
                raise ValueError(f"kvd's {name} is text, not {getattr(self, name)!r}")
        if not isinstance(self.prefix, str) or len(self.prefix.encode()) > _MAX_PREFIX_BYTES:
            raise ValueError(f"kvd's prefix is text of up to {_MAX_PREFIX_BYTES} bytes")

    @classmethod
    def of(cls, given: Mapping[str, Any], *, among_others: bool = False) -> "Settings":
        """among_others says that the engine keeps settings of its own in the same mapping."""
        known = [field.name for field in dataclasses.fields(cls)]
        if not among_others and (unknown := sorted(set(given) - set(known))):
            log.warning("kvd ignores %s; its settings are %s", ", ".join(unknown), ", ".join(known))
        return cls(**{name: given[name] for name in known if name in given})

    def namespace(self, engine: str, model: str, **facts: object) -> str:
        """The start of a key. The facts are all else that decides a value's bytes.

        The model's short name is there for people who list the keys.
        """
        model = model_name(model)
        described = json.dumps([model, facts], sort_keys=True, default=str)
        digest = hashlib.sha256(described.encode()).hexdigest()[:_DIGEST_LETTERS]
        short = model.rstrip("/").rpartition("/")[2].partition("@")[0][:_MODEL_LETTERS]
        return f"{self.prefix}{engine}:{short}:{digest}:"
