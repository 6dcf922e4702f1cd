"""Statements as Postgres itself takes them."""

import re
from functools import lru_cache


@lru_cache(maxsize=1024)
def numbered(statement: str) -> tuple[str, tuple[str, ...]]:
    """The statement with `$1` for its first `:name` and so on, and the names."""
    names: dict[str, str] = {}

    def number(match: re.Match[str]) -> str:
        return names.setdefault(match[1], f"${len(names) + 1}") if match[1] else match[0]

    return re.sub(r"'[^']*'|(?<![:\w]):(\w+)", number, statement), tuple(names)
