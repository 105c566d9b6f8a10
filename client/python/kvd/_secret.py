"""Keeps a secret out of pickles, which end up in files, caches and queues on other hosts."""

from typing import Any, NoReturn


class Secret:
    """Only multiprocessing's own pickler takes it, as with that module's authentication key."""

    def __init__(self, value: bytes) -> None:
        # The import is slow, and most clients have no secret of this kind.
        from multiprocessing.reduction import ForkingPickler

        self.value = value
        ForkingPickler.register(Secret, lambda secret: (Secret, (secret.value,)))

    def __reduce__(self) -> NoReturn:
        raise TypeError("only multiprocessing may pickle a client that was given secret=, since "
                        "the pickle holds the secret in the clear; give secret_file= instead")

    def __deepcopy__(self, memo: Any) -> "Secret":
        return self
