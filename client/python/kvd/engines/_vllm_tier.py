"""kvd as a secondary tier, behind the host pool of vLLM's OffloadingConnector."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, ClassVar, Optional

from vllm.v1.kv_offload.base import Locality, LookupResult, Medium
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from .._native import Memory
from .._pieces import Pages, Pieces
from ._background import Background
from ._cache import Cache
from ._lookups import Lookup, Lookups
from ._settings import Settings

_LENT_POLL_SECONDS = 0.05

# What a request has been told of each key. None means that the answer has not come yet.
_Answers = dict[bytes, Optional[bool]]


class KvdTier(SecondaryTierManager):
    """vLLM calls it in the scheduler's process, under one lock. Only drain_jobs() waits."""

    medium: ClassVar[Any] = Medium.STORAGE

    def __init__(self, offloading_spec: Any, parent_ctx: Any, tier_type: str,
                 backpressure_detector: Any = None, access_mode: Any = "readwrite",
                 locality: Optional[str] = None, **settings: Any) -> None:
        super().__init__(offloading_spec, parent_ctx, tier_type, backpressure_detector, access_mode)
        self.locality = locality and Locality(locality)
        self._cache = Cache(Settings.of(settings))
        self._namespace = self._name(offloading_spec.config)
        pool = Memory.of(parent_ctx.kv_view.obj)
        self._rows: Optional[Pages] = Pages([parent_ctx.kv_view.obj])
        self._cache.add_pool(pool.address, pool.size, pool)
        self._cache.connect()
        self._lookups = Lookups(self._cache.settings)
        self._loader = Background("kvd-loads")
        self._storer = Background("kvd-stores")
        self._answers: dict[str, _Answers] = {}
        self._to_ask: list[tuple[_Answers, bytes]] = []
        self._asked: list[tuple[Lookup, list[tuple[_Answers, bytes]]]] = []
        self._jobs: list[tuple[Any, "Future[Any]"]] = []
        self._lent: list[tuple[threading.Event, list[Pieces]]] = []
        self._checking_lent: Optional["Future[None]"] = None

    def _name(self, config: Any) -> str:
        parallel = config.parallel
        return self._cache.settings.namespace(
            "vllm-tier", config.model.name, dtype=config.model.dtype, row=self.block_size_bytes,
            layout=(config.kv_cache_layout, config.canonical_layout, config.replicated_layout),
            chunk=(config.cache.tokens_per_hash, config.cache.blocks_per_chunk),
            groups=[(group.tokens_per_block, group.layer_names) for group in config.groups],
            ranks=(parallel.tp_size, parallel.pp_size, parallel.pcp_size, parallel.dcp_size))

    def _keys(self, keys: Iterable[bytes]) -> list[str]:
        return [self._namespace + key.hex() for key in keys]

    def _take_answers(self) -> None:
        self._lookups.poll()
        for lookup, questions in self._asked:
            for (answers, key), found in zip(questions, lookup.found or ()):
                answers[key] = found
        self._asked = [pair for pair in self._asked if pair[0].found is None]

    def lookup(self, key: bytes, req_context: Any) -> Any:
        answers = self._answers.setdefault(req_context.req_id, {})
        if key not in answers:
            answers[key] = None
            self._to_ask.append((answers, key))
        found = answers[key]
        if found is None:
            return LookupResult.RETRY
        return LookupResult.HIT if found else LookupResult.MISS

    def on_schedule_end(self, context: Any) -> None:
        """Sends all the step's lookups as one batch."""
        if self._to_ask:
            questions, self._to_ask = self._to_ask, []
            lookup = self._lookups.ask(self._keys(key for _, key in questions))
            self._asked.append((lookup, questions))

    def on_request_finished(self, req_context: Any) -> None:
        self._answers.pop(req_context.req_id, None)

    def _blocks(self, job: Any) -> list[Pieces]:
        assert self._rows is not None
        return [self._rows[row] for row in job.chunk_ids.tolist()]

    def _store(self, job: Any) -> Any:
        began = time.monotonic()
        written = self._cache.store(self._keys(job.keys), self._blocks(job))
        now = time.monotonic()
        return JobResult(job.job_id, None not in written, transfer_time=now - began,
                         transfer_bytes=sum(size or 0 for size in written), finished_at=now)

    def _load(self, job: Any) -> Any:
        began = time.monotonic()
        found, lent = self._cache.load(self._keys(job.keys), self._blocks(job))
        now = time.monotonic()
        result = JobResult(job.job_id, all(found), transfer_time=now - began, finished_at=now,
                           successful_keys=[key for key, ok in zip(job.keys, found) if ok],
                           transfer_bytes=sum(found) * self.block_size_bytes)
        if lent:
            result.deferred_release = threading.Event()
            self._lent.append((result.deferred_release, lent))
        return result

    def _release_what_is_back(self) -> None:
        """Like _load(), it runs in the loader's thread."""
        for release, lent in self._lent:
            if self._cache.is_back(lent):
                release.set()
        self._lent = [pair for pair in self._lent if not pair[0].is_set()]

    def submit_store(self, job_metadata: Any) -> None:
        failed = JobResult(job_metadata.job_id, False)
        self._jobs.append((job_metadata, self._storer.submit(failed, self._store, job_metadata)))

    def submit_load(self, job_metadata: Any) -> None:
        if job_metadata.materialize():
            failed = JobResult(job_metadata.job_id, False)
            future = self._loader.submit(failed, self._load, job_metadata)
        else:
            # The pool has no room. vLLM asks that such a job count as done.
            future = Future()
            future.set_result(JobResult(job_metadata.job_id, True))
        self._jobs.append((job_metadata, future))

    def get_finished_jobs(self) -> list[Any]:
        """vLLM calls this before a step's first lookup."""
        self._take_answers()
        if self._lent and (not self._checking_lent or self._checking_lent.done()):
            self._checking_lent = self._loader.submit(None, self._release_what_is_back)
        results, running = [], []
        for job, future in self._jobs:
            if not future.done():
                running.append((job, future))
                continue
            results.append(result := future.result())
            if job.is_promotion and not result.success:
                # A request that still took these for hits would try to load them for ever.
                missed = set(job.keys).difference(result.successful_keys or ())
                for answers in self._answers.values():
                    answers.update(dict.fromkeys(missed.intersection(answers), False))
        self._jobs = running
        return results

    def has_pending_work(self) -> bool:
        return bool(self._jobs or self._asked)

    def drain_jobs(self) -> None:
        for _, future in self._jobs:
            future.result()
        while self._lent:
            self._loader.submit(None, self._release_what_is_back).result()
            time.sleep(_LENT_POLL_SECONDS)

    def shutdown(self) -> None:
        """vLLM unmaps the pool next, so nothing may refer to it any more."""
        self._loader.close()
        self._storer.close()
        self._lookups.close()
        self._cache.close()
        self._rows, self._lent = None, []
