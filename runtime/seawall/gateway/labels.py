"""The end user and the tags that a client puts on a request, for the log and the bill."""

from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import unquote

from .refusals import Refusal

USER, TAGS = "x-seawall-user", "x-seawall-tags"
MOST_TAGS = 16
LONGEST_TEXT = 256  # characters of anything that a client chose, and that is kept


def text_in(header: str) -> str:
    """Clients send UTF-8 either as it is or percent-encoded."""
    return unquote(header.encode("latin-1")).strip()


@lru_cache(256)
def tags_in(header: str) -> Mapping[str, str]:
    """From such as "project=apollo, nightly". A name alone has the value "true"."""
    pairs = [each.partition("=") for each in header.split(",") if each.strip()]
    if len(pairs) > MOST_TAGS:
        raise Refusal(400, f"`{TAGS}` may have at most {MOST_TAGS} tags")
    tags = {text_in(name): text_in(value) if sign else "true" for name, sign, value in pairs}
    if "" in tags or len(tags) < len(pairs):
        raise Refusal(400, f"each of `{TAGS}` needs a name of its own, as in project=apollo")
    if any(len(text) > LONGEST_TEXT for pair in tags.items() for text in pair):
        raise Refusal(400, f"a name or value in `{TAGS}` has over {LONGEST_TEXT} characters")
    return tags
