"""The class that vLLM loads: once beside its scheduler, and once in each worker.

An exception that left a hook would stop vLLM, so whatever reads a request or touches a tensor is guarded, and fails
that request. The scheduler's hooks see to it that all attention layers share one table of blocks, and that none of
those is freed while its request runs.
"""

from akv.system.cluster.connector.scheduler_hooks import SchedulerHooks
from akv.system.cluster.connector.worker_hooks import WorkerHooks


class AKVConnector(SchedulerHooks, WorkerHooks):
    """vLLM wants one class for both roles, and calls only the hooks of the role that it gave."""
