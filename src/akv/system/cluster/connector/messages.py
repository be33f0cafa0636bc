# mypy: disable-error-code="import-not-found, misc"
"""What vLLM carries between the two sides of the connector."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from akv.system.cache.runs import Ints
from akv.system.cluster.connector.ledger import Copy


@dataclass
class Findings(base.KVConnectorHandshakeMetadata):
    """From each worker to the scheduler, at start."""

    refusal: str | None = None
    capacity_tokens: int = 0
    token_bytes: int = 0
    sliding_windows: tuple[int, ...] = ()
    weights: str = ""


@dataclass
class Orders(base.KVConnectorMetadata):
    """From the scheduler to each worker, with each step."""

    saves: list[tuple[str, list[int], Copy]] = field(default_factory=list)  # of finished requests, with their blocks
    loads: list[tuple[str, list[int], Copy]] = field(default_factory=list)
    failures: set[str] = field(default_factory=set)


@dataclass
class Losses(base.KVConnectorWorkerMetadata):
    """From each worker to the scheduler: the slots of saves that failed."""

    slots: list[Ints]

    def aggregate(self, other: "Losses") -> "Losses":
        return Losses(self.slots + other.slots)
