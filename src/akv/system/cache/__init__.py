"""The cache's books: which entry is in which slot, who needs it, and what must be computed. Integers only."""

from akv.system.cache.cache import Cache
from akv.system.cache.history import History, Operation
from akv.system.cache.lease import Lease, Rows
from akv.system.cache.plan import Usage

__all__ = ["Cache", "History", "Lease", "Operation", "Rows", "Usage"]
