"""One endpoint's side of the wire: the API and the fixes that each attempt is sent with."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import anyio
import httpx
from msgspec.structs import replace

from seawall_machines.config import Dialect, EndpointConfig
from seawall_machines.failures.errors import error_for

from .apis.codec import Json, encode
from .apis.conversation import ChatRequest, Reply, Untranslatable
from .apis.embeddings import NAME as EMBEDDINGS
from .apis.names import legal_name
from .apis.registry import APIS
from .chat import ChatClient
from .client import Client, Prepared
from .counter import TokenCounter
from .draft import BETAS, CHAT, RESPONSES, Draft, betas_of
from .embedder import Embedder
from .fixes.learned import MALFORMED, CallFixes, LearnedFix, LearnedFixes
from .fixes.table import FIXES
from .http.post import Send
from .profiles import profile_for


class Upstream:
    def __init__(self, config: EndpointConfig, send: Send) -> None:
        self._config, self.send = config, send
        self._own = ChatClient(config, config.dialect, send)
        self._clients = {config.dialect: self._own}
        self.url = APIS[config.dialect].url(httpx.URL(config.base_url), config.upstream_model)
        profile = profile_for(config)
        self._known = [LearnedFix(FIXES[name]) for name in profile.fixes]
        self._after_translation = [LearnedFix(FIXES[name]) for name in profile.translation_fixes]
        self._learned = LearnedFixes()
        self.streams_calls = False  # it has been seen to send a tool call as it was written

    @cached_property
    def embedder(self) -> Embedder:
        return Embedder(self._config, self.send)

    @cached_property
    def counter(self) -> TokenCounter:
        return TokenCounter(self._config, self.send)

    def prepare(
        self,
        request: ChatRequest,
        headers: Mapping[str, str],
        *,
        stream: bool,
        fixes: CallFixes | None = None,
    ) -> Prepared:
        """Raises `Untranslatable` where this endpoint cannot take the request faithfully."""
        wanted = self._known
        if self._learned.kept:
            wanted = wanted + self._learned.about(request, anyio.current_time())
        if fixes:
            wanted = [*wanted, *fixes.named.values()]
        if wanted or request.dialect != self._own.dialect:
            return self._adapted(request, headers, stream, wanted, fixes)
        return self._own.prepare(request, self._own.body(request, stream), headers, stream)

    def _adapted(
        self,
        request: ChatRequest,
        headers: Mapping[str, str],
        stream: bool,
        wanted: list[LearnedFix],
        fixes: CallFixes | None,
    ) -> Prepared:
        client, body, move = self._in_best_api(request, stream, wanted, fixes)
        if request.dialect != client.dialect:
            wanted = self._after_translation + wanted
        content = encode(body) if wanted else b""
        draft, made = _fixed(request, body, content, client.dialect, wanted)
        sent = request
        if draft and made:
            body, content, sent = draft.body, b"", _with_betas(request, draft.betas)
        prepared = client.prepare(sent, body, headers, stream, content)
        prepared.asked, prepared.fixes = request, (*move, *made)
        if draft:
            prepared.dropped, prepared.checks = tuple(draft.dropped), draft.checks
        return prepared

    def _in_best_api(
        self,
        request: ChatRequest,
        stream: bool,
        wanted: Sequence[LearnedFix],
        fixes: CallFixes | None,
    ) -> tuple[Client[Any], Json, tuple[str, ...]]:
        """The client and the body, and the name of the fix that chose them, if one did."""
        if request.dialect == EMBEDDINGS:
            return self.embedder, self.embedder.body(request, stream), ()
        own = self._config.dialect
        # Most servers of chat completions also serve Responses, and then nothing is lost.
        usual = RESPONSES if (request.dialect, own) == (RESPONSES, CHAT) else own
        chosen, cause = usual, None
        for learned in wanted:
            fix = learned.fix
            if fix.moves_to and chosen in fix.dialects and _has_any(request.body, fix.fields):
                chosen, cause = fix.moves_to, fix.name
        try:
            client = self._client(chosen)
            return client, client.body(request, stream), (cause,) if cause else ()
        except Untranslatable:
            other = own if chosen == usual else usual
            if other == chosen or (fixes and cause in fixes.named):
                raise
        client = self._client(other)  # this request has not been refused there
        return client, client.body(request, stream), ()

    def client_for(self, dialect: str) -> Client[Any]:
        return self.embedder if dialect == EMBEDDINGS else self._client(dialect)

    def _client(self, dialect: Dialect) -> ChatClient:
        if dialect not in self._clients:
            self._clients[dialect] = ChatClient(self._config, dialect, self.send)
        return self._clients[dialect]

    def learn(self, fixes: CallFixes, answered: Prepared) -> None:
        for name, learned in fixes.named.items():
            if name in answered.fixes:
                self._learned.keep(learned, anyio.current_time())


def _has_any(body: Mapping[str, object], fields: tuple[str, ...]) -> bool:
    return not fields or not body.keys().isdisjoint(fields)


def _with_betas(request: ChatRequest, betas: str) -> ChatRequest:
    if betas == betas_of(request):
        return request
    others = {name: value for name, value in request.headers.items() if name.lower() != BETAS}
    return replace(request, headers=others | {BETAS: betas} if betas else others)


def _fixed(
    request: ChatRequest, body: Json, content: bytes, dialect: Dialect, wanted: Sequence[LearnedFix]
) -> tuple[Draft | None, list[str]]:
    draft, made = None, list[str]()
    for learned in wanted:
        fix, fields = learned.fix, draft.body if draft else body
        if not (fix.edit and dialect in fix.dialects and _has_any(fields, fix.fields)):
            continue
        if fix.marks and not made and not any(mark in content for mark in fix.marks):
            continue
        draft = draft or Draft(dict(body), dialect, betas_of(request), request.is_checked is True)
        try:
            if fix.edit(draft, learned.detail):
                made.append(fix.name)
        except MALFORMED:  # the provider will say best what is wrong with it
            return None, []
    return draft, made


async def check_answer(prepared: Prepared, reply: Reply) -> None:
    """A provider's own guarantee does not cover an answer that was cut short or refused."""
    if reply.finish_reason in ("length", "content_filter"):
        return
    # The checks know the names as they were sent.
    if reply.tool_calls and prepared.asked.dialect != prepared.client.dialect:
        calls = tuple(replace(call, name=legal_name(call.name)) for call in reply.tool_calls)
        reply = replace(reply, tool_calls=calls)
    for check in prepared.checks:
        if problem := await check(reply):
            billed = {"usage": reply.usage}
            raise error_for("invalid_request", problem, status=200, retryable=True, metadata=billed)
