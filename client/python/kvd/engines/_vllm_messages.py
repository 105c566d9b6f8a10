"""What the connector's two sides tell each other. vLLM carries it between their processes."""

import dataclasses

from vllm.distributed.kv_transfer.kv_connector.v1.base import (KVConnectorHandshakeMetadata,
                                                               KVConnectorMetadata,
                                                               KVConnectorWorkerMetadata)


@dataclasses.dataclass
class Shard(KVConnectorHandshakeMetadata):
    """A worker's part of each block. Only the worker knows enough of its layout to name it."""

    namespace: str


@dataclasses.dataclass
class Transfer:
    """The scheduler keeps the blocks from being used again until every worker has released it."""

    number: int
    request_id: str
    hashes: list[bytes]
    block_ids: list[int]


@dataclasses.dataclass
class Step(KVConnectorMetadata):
    loads: list[Transfer] = dataclasses.field(default_factory=list)
    stores: list[Transfer] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Released(KVConnectorWorkerMetadata):
    numbers: list[int]  # A transfer's is here once for each worker that has released it.

    def aggregate(self, other: "Released") -> "Released":
        return Released(self.numbers + other.numbers)
