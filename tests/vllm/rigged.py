"""The connector as vLLM loads it for one test server, with two things that a CPU would not otherwise show.

The scheduler runs a step ahead of the worker, as it does on a GPU. And a copy fails when a file named for it exists,
and a load waits while one named `gate` does.
"""

import os
import time
from pathlib import Path

from vllm.config import VllmConfig

from akv.system.cluster.connector.copier import Copier
from akv.system.cluster.connector.hooks import AKVConnector

__all__ = ["AKVConnector"]


def failing(copy):
    def attempt(*arguments):
        fault = Path(os.environ["FAULTS"], copy.__name__)
        if fault.exists():
            fault.unlink()
            raise MemoryError("as the test asked")
        if copy.__name__ == "load" and (gate := fault.with_name("gate")).exists():
            gate.write_text("reached")
            while gate.exists():
                time.sleep(0.01)
        copy(*arguments)

    return attempt


Copier.load, Copier.save = failing(Copier.load), failing(Copier.save)
VllmConfig.max_concurrent_batches = 2
