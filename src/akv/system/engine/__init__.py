"""The embedded engine: continuous batching over the cache, on one machine."""

from akv.system.cache import Miss, Operation, Usage
from akv.system.engine.engine import Engine
from akv.system.engine.load import load_engine
from akv.system.engine.worker import Worker
from akv.system.request import ModelError, Request, Sampling, Stats, TooLongError, Update

__all__ = [
    "Engine",
    "Miss",
    "ModelError",
    "Operation",
    "Request",
    "Sampling",
    "Stats",
    "TooLongError",
    "Update",
    "Usage",
    "Worker",
    "load_engine",
]
