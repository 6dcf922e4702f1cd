"""What the gateway does with each request, whichever server carried it."""

import logging
import os
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from hashlib import sha256

import anyio
from msgspec import Struct

from seawall_machines.failures.errors import AgentError, ClosedError, ValidationError

from ..core.calls.origin import Origin, current_origin as current_revocation, new_request_id
from ..core.calls.runtime import Runtime, accounts_of, after_reload, check_runtime
from ..core.config.loading import ConfigSource, load_config
from ..core.telemetry.propagation import join_trace, leave_trace
from ..loop import running_loop
from ..providers.apis.api import Api
from ..providers.apis.codec import Json
from ..providers.apis.registry import APIS
from . import codex, pages
from .access import Access, Admission, Caller
from .body_checks import SMALL, check_content_type, checked_body, texts_in
from .calls import EMBEDDINGS, Response, paths, respond
from .exchange import BODY_SECONDS, Exchange
from .reference_checks import check_references
from .refusals import Refusal, reworded, reworded_for_codex
from .tenant_scope import TenantScope
from .tenant_shares import Share, Turns
from .tenant_tags import Tags
from .tenant_use import Tally
from .token_counting import Counting

logger = logging.getLogger("seawall.serve")

_VECTOR_BYTES = 2**15  # about what one embedding comes to in an answer
_PATROL = 0.05  # seconds; a call that ends sooner is not worth a task to watch it
_MESSAGES, _RESPONSES = "anthropic", "responses"


class _Route(Struct, frozen=True):
    name: str  # a dialect, or `EMBEDDINGS`
    api: Api | None
    only_counts: bool = False


def _routes() -> dict[str, _Route]:
    """By path, less any "/v1"."""
    routes = {path: _Route(name, APIS.get(name)) for name, path in paths().items()}
    routes |= {api.count_path: _Route(name, api, True) for name, api in APIS.items()}
    return {path.removeprefix("/v1"): route for path, route in routes.items() if path}


class Handler:
    """Answers requests from a runtime, on its event loop. With no `secrets`, it makes one up."""

    def __init__(self, runtime: Runtime, secrets: Sequence[str]) -> None:
        check_runtime(runtime)
        if not runtime.config.endpoints:
            raise ValidationError("a gateway needs a runtime with a config")
        self._runtime = runtime
        self._access = Access(runtime.config)
        self.use_secrets(secrets or [os.urandom(32).hex()])
        self._turns: defaultdict[str | None, Turns] = defaultdict(Turns)
        self._new_scope = running_loop().new_scope
        self._routes = _routes()
        self._open: set[Exchange] = set()
        self._unwatched: set[Exchange] = set()
        self._is_patrolling = self._is_leaving = self._is_draining = False
        self._tally, self._counting = Tally(), Counting(runtime)
        runtime.subscribe(self._tally.hear)
        after_reload(runtime, self._revoke)

    def use_secrets(self, secrets: Sequence[str]) -> None:
        """Make tags with the first of these, and accept those that any of them made."""
        self._secrets = [sha256(each.encode()).digest() for each in secrets]

    def _current_access(self) -> Access:
        """It follows the runtime's config. While that has a bad key, nobody is let in."""
        if self._access.config is not self._runtime.config:
            try:
                self._access = Access(self._runtime.config, self._access)
            except ValidationError as error:
                logger.error("the gateway refuses every request: %s", error)
                raise Refusal(503, "the gateway's keys are not set up") from None
            if self._access.needs_key and not self._access.tenants:
                logger.warning("no tenant has a key now, so the gateway refuses every call")
        return self._access

    def _revoke(self) -> None:
        """End what the new config would not have let in, unless it has been sent."""
        access: Access | Refusal
        try:
            access = self._current_access()
        except Refusal as refusal:
            access = refusal
        for exchange in self._open:
            if not (admitted := exchange.admission):
                continue
            if error := access if isinstance(access, Refusal) else access.objection(admitted):
                admitted.revocation.error = error
                if exchange.is_reading:
                    exchange.stop(error)

    async def reload(self, config: ConfigSource) -> None:
        loaded = load_config(config)
        Access(loaded)  # a bad key must change nothing
        await self._runtime.reload(loaded)

    def leave(self) -> None:
        """Fail the probe of readiness, and go on serving, so that a balancer has time to notice."""
        self._is_leaving = True

    async def drain(self, grace: float) -> None:
        self._is_leaving = self._is_draining = True
        with anyio.move_on_after(grace):
            while self._open:
                await anyio.sleep(_PATROL)
        while self._open:
            for exchange in list(self._open):
                if not (grace and exchange.is_being_read):
                    exchange.stop(ClosedError("the gateway stopped before the call ended"))
            await anyio.sleep(_PATROL)

    async def serve(
        self, exchange: Exchange, following: Callable[[], Awaitable[Exchange | None]] | None = None
    ) -> None:
        """Answer a request, and then each that `following` gives, until one fails or is stopped.

        They share one cancel scope, which costs as much as parsing a request.
        """
        try:
            with self._new_scope() as scope:
                while True:
                    exchange.scope = scope
                    self._open.add(exchange)
                    await self._answer(exchange)
                    self._close(exchange)
                    if scope.cancel_called or not (another := following and await following()):
                        return
                    exchange = another
            raise exchange.stopped_by or Refusal(408, f"the body took over {BODY_SECONDS:g} s")
        except AgentError as error:
            if isinstance(error, Refusal) and not exchange.is_abandoned:
                self._tally.refused[error.status] += 1
            await exchange.fail(error)
        except Exception as error:  # its message is left out, as that may quote a prompt
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("a request failed with %s\n%s", type(error).__name__, frames)
            await exchange.fail(Refusal(500, "the gateway failed; its log has the details"))
        finally:
            if exchange in self._open:
                self._close(exchange)

    def _close(self, exchange: Exchange) -> None:
        self._open.remove(exchange)
        self._unwatched.discard(exchange)
        exchange.close()

    async def _answer(self, exchange: Exchange) -> None:
        headers, path = exchange.headers, exchange.path.removeprefix("/v1")
        if route := self._routes.get(path):
            exchange.api = route.api
        elif "anthropic-version" in headers:
            exchange.api = APIS[_MESSAGES]
        access = self._current_access()
        access.check_origin(headers)
        if not route or exchange.method != "POST":
            return await exchange.reply(self._page(exchange, path, access))

        caller = access.caller(headers, exchange.peer)
        options, revocation = caller.options(headers), Origin(request_id=new_request_id())
        admitted = Admission(caller, headers, exchange.peer, options["request_class"], revocation)
        exchange.admission = admitted
        if self._is_draining:
            raise Refusal(503, "the gateway is stopping")
        check_content_type(headers)

        settings, has_rivals = access.settings, access.has_rivals
        share = exchange.share = Share(self._tally.of(options["tenant"]), settings, has_rivals)
        content = await exchange.read(settings.max_body_bytes, share.hold)
        turns = self._turns[caller.tenant] if has_rivals and len(content) > SMALL else None
        if turns:
            await turns.take(len(content))
        if revocation.error:
            raise revocation.error
        if self._access is not access:  # a reload came while the body did
            caller = self._current_access().caller(headers, exchange.peer)
        body, values = checked_body(content, route.name, settings)
        if turns:
            turns.settle(len(content), values)
        del content

        caller.check_model(body.get("model"))
        admitted.model, admitted.body = body["model"], body
        tenant_scope = self._hold_to_its_rights(body, caller, route)
        if route.name == EMBEDDINGS:
            share.hold(texts_in(body) * _VECTOR_BYTES)
        token, trace = current_revocation.set(revocation), join_trace(headers)
        try:
            if route.only_counts:
                response = await self._counting.answer(body, route.name, headers, options)
            else:
                response = await self._call(exchange, route.name, body, options, tenant_scope)
            await exchange.reply(response)
        finally:
            current_revocation.reset(token)
            if trace:
                leave_trace(trace)

    def _hold_to_its_rights(self, body: Json, caller: Caller, route: _Route) -> TenantScope | None:
        if not caller.tenant:
            return None
        tags = Tags(self._secrets, caller.tenant, accounts_of(self._runtime))
        affinity = route.api.affinity if route.api else None
        tenant_scope = TenantScope(tags, affinity, caller.is_scoped)
        check_references(body, caller, tenant_scope)
        return tenant_scope

    async def _call(
        self,
        exchange: Exchange,
        route: str,
        body: Json,
        options: Json,
        tenant_scope: TenantScope | None,
    ) -> Response:
        headers, is_streamed = exchange.headers, body.get("stream")
        if is_streamed or exchange.needs_watching:
            self._watch_soon(exchange)
        if is_codex := is_streamed and route == _RESPONSES and codex.is_sender(headers):
            body = codex.resumable(body, self._runtime.config)
        interval = self._access.settings.ping_interval
        try:
            response = await respond(self._runtime, route, body, headers, options, interval, True)
        except AgentError as error:
            if is_codex and error.subtype in codex.HEEDED_AS_EVENTS:
                return codex.as_event(error)
            raise
        if isinstance(answer := response.body, bytes):
            response.body = tenant_scope.tag_json(answer) if tenant_scope else answer
            return response
        answer.reword = reworded_for_codex if is_codex else reworded
        answer.rewrite = tenant_scope.tag_events if tenant_scope else None
        if is_codex:  # it counts only real events, which the SDKs refuse this early
            answer.first_ping = APIS[route].ping
        return response

    def _watch_soon(self, exchange: Exchange) -> None:
        self._unwatched.add(exchange)
        if not self._is_patrolling:
            self._runtime.spawn(self._patrol)
            self._is_patrolling = True

    async def _patrol(self) -> None:
        try:
            while earlier := set(self._unwatched):
                await anyio.sleep(_PATROL)
                for exchange in earlier & self._unwatched:
                    self._runtime.spawn(
                        partial(exchange.watch, self._access.settings.ping_interval)
                    )
                self._unwatched -= earlier
        finally:
            self._is_patrolling = False

    def _page(self, exchange: Exchange, path: str, access: Access) -> Response:
        """The answer to what is no call, or else its refusal."""
        headers, is_read = exchange.headers, exchange.method in ("GET", "HEAD")
        if is_read and path in ("/healthz", "/readyz"):
            is_well = path == "/healthz" or not self._is_leaving
            status = {"status": "ok" if is_well else "draining"}
            return pages.json_page(status, 200 if is_well else 503)
        if is_read and path in ("/metrics", "/statistics"):
            access.check_operator(headers, exchange.peer)
            if path == "/metrics":
                return pages.metrics(self._runtime, self._tally)
            report = pages.statistics(self._runtime, self._tally)
            return pages.json_page(report | {"is_draining": self._is_leaving})
        caller = access.caller(headers, exchange.peer)
        if headers.get("upgrade", "").lower() == "websocket":
            raise Refusal(426, "the gateway has no WebSockets; use HTTP")  # Codex then does
        if is_read and path == "/models":
            return pages.model_list(caller.models)
        if is_read and path.startswith("/models/"):
            caller.check_model(name := path.removeprefix("/models/"))
            return pages.json_page(pages.model(name))
        if path in self._routes:
            raise Refusal(405, "this path takes only POST")
        served = ", ".join(f"/v1{each}" for each in (*self._routes, "/models"))
        raise Refusal(404, f"there is no such path; the gateway serves {served}")
