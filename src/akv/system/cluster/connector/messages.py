# mypy: disable-error-code="import-not-found, misc"
"""What vLLM carries between the two sides of the connector, and what both read from its settings."""

from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.kv_cache_interface import MambaSpec

from akv.system.cache.runs import Ints
from akv.system.cluster.connector.courier import Order


@dataclass
class Findings(base.KVConnectorHandshakeMetadata):
    """From each worker to the scheduler, at start."""

    refusal: str | None = None
    capacity_tokens: int = 0
    token_bytes: int = 0
    checkpoint_tokens: int = 0
    sliding_windows: tuple[int, ...] = ()
    weights: str = ""
    has_sinks: bool = False


@dataclass
class Orders(base.KVConnectorMetadata):
    """From the scheduler to each worker, with each step."""

    saves: list[Order] = field(default_factory=list)  # of finished requests
    loads: list[Order] = field(default_factory=list)  # of requests that wait for them, while the others run
    tails: list[Order] = field(default_factory=list)  # small loads of requests that run in this step
    failures: set[str] = field(default_factory=set)


@dataclass
class Losses(base.KVConnectorWorkerMetadata):
    """From each worker to the scheduler: the slots of saves that failed."""

    slots: list[Ints]

    def aggregate(self, other: "Losses") -> "Losses":
        return Losses(self.slots + other.slots)


def attention_groups(kv_cache_config: Any) -> list[int]:
    """The numbers of the groups of layers that are not recurrent."""
    groups = enumerate(kv_cache_config.kv_cache_groups)
    return [number for number, group in groups if not isinstance(group.kv_cache_spec, MambaSpec)]
