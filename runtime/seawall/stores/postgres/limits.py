"""A fleet's shared limits."""

from ..sql.store import SqlStore


def shared_limits(store: SqlStore) -> None:
    return None
