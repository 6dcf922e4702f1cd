"""What the routes have in common: a request, its refusal, and the pages of a list."""

from collections.abc import Callable
from random import Random
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct

from ..steps import Fail, Raw

T = TypeVar("T")


class BatchRequest(Struct, frozen=True):
    """A request about a batch or a file, as a simulated provider received it."""

    at: float  # on the event loop's clock
    method: str
    path: str
    query: str
    headers: dict[str, str]  # with names in lower case
    body: bytes
    scheme: str = "http"


# By method and by what follows the collection, as in "POST /{id}/cancel". Each is given the id.
Routes = dict[str, Callable[[BatchRequest, str], Raw | dict[str, Any]]]


class Refused(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        self.fail = Fail(status, message, code)


def new_id(prefix: str, random: Random) -> str:
    return f"{prefix}{random.getrandbits(96):024x}"


def read_json(request: BatchRequest, shape: type[T]) -> T:
    if not request.headers.get("content-type", "").startswith("application/json"):
        raise Refused(400, "The content type must be application/json.")
    try:
        return msgspec.json.decode(request.body, type=shape)
    except ValueError as error:
        raise Refused(400, f"Invalid body: {error}") from None


def parameters(request: BatchRequest) -> dict[str, str]:
    return dict(parse_qsl(request.query))


def page(
    ids: list[str],
    show: Callable[[str], dict[str, Any]],
    limit: str,
    most: int,
    after: str | None,
    before: str | None = None,
) -> dict[str, Any]:
    if not (limit.isdecimal() and len(limit) < 9 and 1 <= (size := int(limit)) <= most):
        raise Refused(400, f"Invalid 'limit': expected an integer from 1 to {most}.")
    if after and before:
        raise Refused(400, "Only one cursor may be given.")
    if cursor := after or before:
        if cursor not in ids:
            raise Refused(400, f"Invalid cursor: '{cursor}' is not in this list.")
        ids = ids[ids.index(cursor) + 1 :] if after else ids[: ids.index(cursor)]
    shown = ids[-size:] if before else ids[:size]
    first, last = (shown[0], shown[-1]) if shown else (None, None)
    data = [*map(show, shown)]
    return {"data": data, "first_id": first, "last_id": last, "has_more": len(ids) > size}
