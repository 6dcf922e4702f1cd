"""OpenAI's files, as far as batches need them."""

import re
import time
from collections.abc import Iterator
from math import inf
from random import Random
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ..steps import Raw
from .batch import DAY
from .wire import BatchRequest, Refused, Routes, new_id, page, parameters

_PURPOSES = ("assistants", "batch", "fine-tune", "vision", "user_data", "evals")
_BOUNDARY = re.compile(r'multipart/form-data;.*\bboundary="?([^";]+)', re.IGNORECASE)
_DISPOSITION = re.compile(r"^content-disposition: *form-data(;.*)", re.IGNORECASE | re.MULTILINE)
_PARAMETER = re.compile(r'; *(\w+)="([^"]*)"')


class Expiry(Struct, frozen=True, forbid_unknown_fields=True):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=3600, le=30 * DAY)]


class File(Struct, frozen=True):
    content: bytes
    shown: dict[str, Any]
    expiry: float  # on the event loop's clock


class Files:
    def __init__(self, random: Random) -> None:
        self._random = random
        self.held: dict[str, File] = {}  # the oldest first
        self.routes: Routes = {
            "POST ": self._upload,
            "GET ": self._list,
            "GET /{id}": lambda _, id: self.find(id).shown,
            "GET /{id}/content": self._content,
            "DELETE /{id}": self._delete,
        }

    def add(self, name: str, purpose: str, content: bytes, now: float, life: int | None) -> str:
        id, created = new_id("file-", self._random), int(time.time())
        life = life or (30 * DAY if purpose.startswith("batch") else None)
        shown = {
            "object": "file",
            "id": id,
            "purpose": purpose,
            "filename": name,
            "bytes": len(content),
            "created_at": created,
            "expires_at": life and created + life,
            "status": "processed",
            "status_details": None,
        }
        self.held[id] = File(content, shown, now + (life or inf))
        return id

    def find(self, id: str) -> File:
        if id not in self.held:
            raise Refused(404, f"No such File object: {id}")
        return self.held[id]

    def expire(self, now: float) -> None:
        self.held = {id: file for id, file in self.held.items() if file.expiry > now}

    def _upload(self, request: BatchRequest, _: str) -> dict[str, Any]:
        form = {names.get("name"): (names, value) for names, value in _form(request)}
        names, content = form.pop("file", ({}, b""))
        fields = {name: value.decode(errors="replace") for name, (_, value) in form.items()}
        purpose = fields.pop("purpose", None)
        expiry = {key: fields.pop(f"expires_after[{key}]", None) for key in ("anchor", "seconds")}
        if "filename" not in names:
            raise Refused(400, "'file' is a required property")
        if purpose not in _PURPOSES:
            raise Refused(400, f"{purpose!r} is not one of {list(_PURPOSES)} - 'purpose'")
        if fields:
            raise Refused(400, f"Unknown parameter: '{next(iter(fields))}'.", "unknown_parameter")
        if not content:
            raise Refused(400, "File is empty.")
        if purpose == "batch" and not names["filename"].endswith(".jsonl"):
            raise Refused(400, "Invalid file format for Batch API. Must be .jsonl")
        life = None
        if any(expiry.values()):
            try:
                life = msgspec.convert(expiry, Expiry, strict=False).seconds
            except ValueError as error:
                raise Refused(400, f"Invalid 'expires_after': {error}") from None
        return self.held[self.add(names["filename"], purpose, content, request.at, life)].shown

    def _list(self, request: BatchRequest, _: str) -> dict[str, Any]:
        given = parameters(request)
        purpose, order = given.get("purpose"), given.get("order", "desc")
        if order not in ("asc", "desc"):
            raise Refused(400, "Invalid 'order': expected 'asc' or 'desc'.")
        ids = [id for id, file in self.held.items() if purpose in (None, file.shown["purpose"])]
        if order == "desc":
            ids.reverse()
        limit, after = given.get("limit", "10000"), given.get("after")
        return {"object": "list"} | page(ids, lambda id: self.held[id].shown, limit, 10_000, after)

    def _content(self, _: BatchRequest, id: str) -> Raw:
        return Raw(200, self.find(id).content, {"content-type": "application/octet-stream"})

    def _delete(self, _: BatchRequest, id: str) -> dict[str, Any]:
        self.find(id)
        del self.held[id]
        return {"object": "file", "deleted": True, "id": id}


def _form(request: BatchRequest) -> Iterator[tuple[dict[str, str], bytes]]:
    """Each part of a multipart body: the names in its disposition, and its content."""
    if not (boundary := _BOUNDARY.match(request.headers.get("content-type", ""))):
        raise Refused(415, "The content type must be multipart/form-data, with a boundary.")
    malformed = Refused(400, "The multipart body is malformed.")
    pieces = (b"\r\n" + request.body).split(b"\r\n--" + boundary[1].encode())
    if len(pieces) < 2 or not pieces[-1].startswith(b"--"):
        raise malformed
    for piece in pieces[1:-1]:
        head, blank, content = piece.partition(b"\r\n\r\n")
        disposition = _DISPOSITION.search(head.decode(errors="replace"))
        if not (blank and disposition and head.startswith(b"\r\n")):
            raise malformed
        yield dict(_PARAMETER.findall(disposition[1])), content
