"""The labels that divide spending. Clients choose users and tags, so both are bounded."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

MOST_SHARES = 10_000  # rows with a user or tags, for one tenant in one day
OTHERS = "(others)"  # the user, or the tags, of what is past a limit
NO_TAGS = "{}"
OTHER_TAGS = f'{{"{OTHERS}":"{OTHERS}"}}'

_LONGEST_LABEL, _MOST_TAGS, _LONGEST_TAGS = 256, 32, 2048
_LONGEST_NAME = 1000  # bytes; Postgres cannot index a row of more than 2,700
SETTINGS = "settings"  # the tag of a bulk run's rows
# Seawall's own marks. The first two are new with each job, and the others tell a payer nothing.
_OWN_TAGS = frozenset(("job", "scheduled_for", SETTINGS, "canary"))
_encode = msgspec.json.Encoder(order="sorted").encode


class Labels(NamedTuple):
    """Whom a share of a day's spending was for. A blank is the lack of that label."""

    day: str
    tenant: str
    model: str
    endpoint: str = ""
    key: str = ""
    user: str = ""
    tags: str = NO_TAGS  # as JSON, in order

    def pooled(self) -> "Labels":
        """Where it goes once its tenant has no room. One that needs no room stays as it is."""
        tags = NO_TAGS if self.tags == NO_TAGS else OTHER_TAGS
        return Labels(*self[:5], self.user and OTHERS, tags)


def storable(name: str) -> str:
    """No store may refuse a name, as a report is sent again until it is taken."""
    encoded = name.replace("\0", "\\x00").encode(errors="backslashreplace")
    if len(encoded) > _LONGEST_NAME:
        digest = blake2b(encoded, digest_size=8).hexdigest()
        return f"{encoded[: _LONGEST_NAME // 2].decode(errors='ignore')}...{digest}"
    return encoded.decode()


def label_of(text: str) -> str:
    if len(text) > _LONGEST_LABEL:
        return OTHERS
    return text if text.isascii() and "\0" not in text else storable(text)


def tags_of(tags: Mapping[str, Any], are_clients: bool) -> str:
    """Those whose values are text, numbers or UUIDs. Seawall adds none to a gateway's client's."""
    if len(tags) > _MOST_TAGS + len(_OWN_TAGS):
        return OTHER_TAGS
    try:
        kept = {
            label_of(name): label_of(str(value))
            for name, value in tags.items()
            if isinstance(value, str | int | float | UUID)
            and isinstance(name, str)
            and (are_clients or name not in _OWN_TAGS)
            and value != ""
        }
    except ValueError:  # an integer that is too long to write
        return OTHER_TAGS
    text = _encode(kept).decode()
    return text if len(kept) <= _MOST_TAGS and len(text) <= _LONGEST_TAGS else OTHER_TAGS
