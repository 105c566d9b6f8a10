#!/usr/bin/env python3
"""Caches attention state under prefix hashes, for an LLM server that kvd.engines does not cover.

    llm_prefix_cache.py [ADDRESS]

It serves three prompts that start alike. A toy model stands in for the real one: like attention
state, what it computes for a token depends on every token before it.
"""

import hashlib
import sys
from collections.abc import Sequence
from typing import Optional

import numpy as np
from numpy.typing import NDArray

import kvd

# Whatever changes the bytes of the state belongs in the keys.
MODEL = b"toy-1/float16/rank-0"
LAYERS, WIDTH = 8, 256
CHUNK_TOKENS = 64
PAGES = 32
TTL_SECONDS = 3600
LEASE_SECONDS = 5

State = NDArray[np.float16]


def chunk_keys(tokens: Sequence[int]) -> list[bytes]:
    """A key for each whole chunk. Each hash covers the one before, and so the whole prefix."""
    keys = []
    digest = hashlib.sha256(MODEL).digest()
    for end in range(CHUNK_TOKENS, len(tokens) + 1, CHUNK_TOKENS):
        chunk = np.asarray(tokens[end - CHUNK_TOKENS:end], "<u4")
        digest = hashlib.sha256(digest + chunk.tobytes()).digest()
        keys.append(b"llm/" + digest.hex().encode())
    return keys


class PrefixCache:
    """Moves chunks between kvd and a paged pool, in which each layer has its own pages."""

    def __init__(self, client: kvd.Client) -> None:
        self.client = client
        shape = (LAYERS, PAGES, CHUNK_TOKENS, WIDTH)
        # On a GPU: allocate the pool with torch, then client.register(pool).
        memory = client.allocate(2 * int(np.prod(shape)))
        self.pool: State = np.frombuffer(memory, np.float16).reshape(shape)  # type: ignore
        self.pages = kvd.Pages([self.pool], axis=1)

    def load(self, keys: Sequence[bytes], pages: Sequence[int]) -> int:
        """Fills the first pages from the cache, and returns how many."""
        try:
            present = self.client.lookup_prefix(keys, lease=LEASE_SECONDS)
            sizes = self.client.get_many_into(zip(keys[:present], (self.pages[n] for n in pages)))
        except kvd.BufferLent:
            raise  # These pages are not ours again until client.wait_for() says so.
        except (ConnectionError, TimeoutError):
            return 0  # Without the cache the server is slower, and still right.
        # A lease is no promise, so a chunk may have gone since it was counted.
        return sizes.index(None) if None in sizes else present

    def save(self, keys: Sequence[bytes], pages: Sequence[int]) -> None:
        try:
            self.client.put_many(zip(keys, (self.pages[n] for n in pages)), ttl=TTL_SECONDS)
        except kvd.BufferLent:
            raise
        except (ConnectionError, TimeoutError, kvd.Full):
            pass


def compute(tokens: Sequence[int], before: Optional[State]) -> State:
    """The toy model: the state of one chunk, from its tokens and the previous chunk's state."""
    past = b"" if before is None else before.tobytes()
    seed = hashlib.sha256(past + repr(list(tokens)).encode()).digest()
    return np.random.default_rng(list(seed)).random((LAYERS, CHUNK_TOKENS, WIDTH)).astype("f2")


def prefill(cache: PrefixCache, tokens: Sequence[int], pages: Sequence[int]) -> int:
    """Puts the state of a prompt's whole chunks into the pages. Returns the chunks reused."""
    keys = chunk_keys(tokens)
    reused = cache.load(keys, pages)
    for i in range(reused, len(keys)):
        before = cache.pool[:, pages[i - 1]] if i else None
        cache.pool[:, pages[i]] = compute(tokens[i * CHUNK_TOKENS:(i + 1) * CHUNK_TOKENS], before)
    cache.save(keys[reused:], pages[reused:])
    return reused


def main() -> None:
    random = np.random.default_rng(1)
    system, question, other, answer = (random.integers(50000, size=count).tolist()
                                       for count in (400, 150, 200, 300))
    prompts = {"first question": system + question,
               "another user": system + other,
               "first user again": system + question + answer}
    try:
        client = kvd.Client(sys.argv[1] if len(sys.argv) > 1 else None)
    except kvd.Error as error:
        sys.exit(str(error))
    with client:
        cache = PrefixCache(client)
        for name, tokens in prompts.items():
            chunks = len(tokens) // CHUNK_TOKENS
            pages = random.permutation(PAGES)[:chunks].tolist()
            reused = prefill(cache, tokens, pages)
            state = hashlib.sha256(cache.pool[:, pages].tobytes()).hexdigest()[:12]
            print(f"{name}: reused {reused} of {chunks} chunks, state {state}")


if __name__ == "__main__":
    main()
