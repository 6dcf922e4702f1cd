from tests.durability.tiers.support import virtual_time
from tests.durability.workers.support import store

__all__ = ["store", "virtual_time"]
