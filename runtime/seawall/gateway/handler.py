"""What the gateway does with each request, whichever server carried it."""

import logging
import os
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256

import anyio
from msgspec import Struct

from seawall_machines.failures.errors import AgentError, ClosedError, StoreError, ValidationError

from ..core.calls.origin import current_origin, end_user, new_request_id
from ..core.calls.runtime import Runtime, accounts_of, check_runtime
from ..core.config.loading import ConfigSource, load_config
from ..core.telemetry.propagation import join_trace, leave_trace
from ..loop import running_loop
from ..providers.apis.api import Api
from ..providers.apis.codec import Json
from ..providers.apis.registry import APIS
from . import codex, pages
from .access import Access, Admission, Caller
from .body_checks import SMALL, check_content_type, checked_body, texts_in
from .calls import EMBEDDINGS, Response, paths, respond, stamp
from .current_access import CurrentAccess
from .exchange import BODY_SECONDS, Exchange
from .metrics import metrics_page
from .reference_checks import check_references
from .refusals import Refusal, reworded, reworded_for_codex
from .request_log import Lines, RequestLog, RequestRecord
from .tenant_scope import TenantScope
from .tenant_shares import Share, Turns
from .tenant_tags import Tags
from .tenant_use import Tally
from .token_counting import Counting

logger = logging.getLogger("seawall.serve")

_VECTOR_BYTES = 2**15  # about what one embedding comes to in an answer
_PATROL = 0.05  # seconds; a call that ends sooner is not worth a task to watch it
_PROBES = ("/healthz", "/readyz")
_MESSAGES, _RESPONSES = "anthropic", "responses"
_ROUTINE = (*_PROBES, "/metrics", "/statistics")  # logged only when they are refused
_PAGES = (*_ROUTINE, "/models", "/balance")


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

    def __init__(self, runtime: Runtime, secrets: Sequence[str], log: Lines | None = None) -> None:
        check_runtime(runtime)
        if not runtime.config.endpoints:
            raise ValidationError("a gateway needs a runtime with a config")
        self._runtime = runtime
        self._tally, self._counting = Tally(), Counting(runtime)
        self._log = RequestLog(log, self._tally.count)
        self._access = CurrentAccess(runtime, self._log, self._revoke)
        runtime.spawn(self._log.run)
        self.use_secrets(secrets or [os.urandom(32).hex()])
        self._turns: defaultdict[str | None, Turns] = defaultdict(Turns)
        self._new_scope = running_loop().new_scope
        self._routes = _routes()
        self._open: set[Exchange] = set()
        self._unwatched: set[Exchange] = set()
        self._is_patrolling = self._is_leaving = self._is_draining = False

    def use_secrets(self, secrets: Sequence[str]) -> None:
        """Make tags with the first of these, and accept those that any of them made."""
        self._secrets = [sha256(each.encode()).digest() for each in secrets]

    async def needs_key(self) -> bool:
        """Whether it does, once the store has been asked. Raises if that has not answered."""
        await self._access.follower.first_look()
        if self._access.keys is None:
            raise self._access.follower.failure or StoreError("the store of keys does not answer")
        return self._access.get().needs_key

    def _revoke(self, access: Access | Refusal) -> None:
        """End what would not now be let in, unless it has been sent."""
        for exchange in self._open:
            if not (admitted := exchange.admission):
                continue
            if error := access if isinstance(access, Refusal) else access.objection(admitted):
                exchange.origin.revoke(error)
                if exchange.is_reading:
                    exchange.stop(error)

    async def reload(self, config: ConfigSource) -> None:
        try:
            Access(loaded := load_config(config))  # a bad key must change nothing
            await self._runtime.reload(loaded)
        except AgentError:
            self._tally.failed_reloads += 1
            self._tally.stale_config = self._runtime.config
            self._log.event("reload_failed")
            raise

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
        self._log.flush()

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
                    exchange.begin()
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
        if exchange.record.path not in _ROUTINE or exchange.error:
            calls = exchange.origin.calls if exchange.is_call else None
            self._log.request(exchange.concluded(), calls or (), exchange.began)
        exchange.close()

    def refuse(self, refusal: Refusal, peer: str | None, exchange: Exchange | None) -> Response:
        """The answer to what its server could not read, which may be the body of an exchange."""
        if exchange and exchange in self._open:  # it is recorded as it closes
            record, exchange.error = exchange.record, refusal
            record.status = refusal.status
        else:
            record = RequestRecord(datetime.now(UTC), new_request_id(), peer, status=refusal.status)
            record.note(refusal)
            self._log.request(record)
        self._tally.refused[refusal.status] += 1
        error = {"type": "error", "error": {"type": "api_error", "message": refusal.message}}
        response = pages.json_page(error, refusal.status or 400)
        stamp(response.headers, record.request_id)
        return response

    async def _answer(self, exchange: Exchange) -> None:
        headers, path = exchange.headers, exchange.path.removeprefix("/v1")
        record, origin = exchange.record, exchange.origin
        if route := self._routes.get(path):
            exchange.api = route.api
        elif "anthropic-version" in headers:
            exchange.api = APIS[_MESSAGES]
        if route or path in _PAGES:  # any other is a stranger's text
            record.path = exchange.path
        if self._access.keys is None and path != "/healthz":
            await self._access.follower.first_look()
        access = self._access.get()
        if path not in _PROBES:  # a balancer's check may send any `Host`, or none
            access.check_origin(headers)
        if not route or exchange.method != "POST":
            return await exchange.reply(await self._page(exchange, path, access))

        caller = exchange.identify(access)
        options = caller.options(headers)
        admitted = Admission(caller, headers, exchange.peer, options["request_class"])
        exchange.admission = admitted
        record.tenant, record.request_class = options["tenant"], options["request_class"]
        if "tags" in options:
            record.tags = options["tags"] = {
                access.label(name, headers): access.label(value, headers)
                for name, value in options["tags"].items()
            }
        if self._is_draining:
            raise Refusal(503, "the gateway is stopping")
        check_content_type(headers)

        settings, has_rivals = access.settings, access.has_rivals
        share = exchange.share = Share(self._tally.of(options["tenant"]), settings, has_rivals)
        content = await exchange.read(settings.max_body_bytes, share.hold)
        turns = self._turns[caller.tenant] if has_rivals and len(content) > SMALL else None
        if turns:
            await turns.take(len(content))
        if origin.error:
            raise origin.error
        if self._access.latest is not access:  # it changed while the body came
            caller = self._access.get().caller(headers, exchange.peer)
        body, values = checked_body(content, route.name, settings)
        if turns:
            turns.settle(len(content), values)
        del content

        if type(model := body.get("model")) is str:
            record.model = model if model in caller.models else access.label(model, headers)
        if not origin.user and (user := end_user(body)):
            record.user = origin.user = access.label(user, headers)
        record.stream = bool(body.get("stream"))
        body["model"] = caller.check_model(model)  # so that no reload can repoint it past the check
        admitted.model, admitted.body = body["model"], body
        tenant_scope = self._hold_to_its_rights(body, caller, route)
        if route.name == EMBEDDINGS:
            share.hold(texts_in(body) * _VECTOR_BYTES)
        token, trace = current_origin.set(origin), join_trace(headers)
        try:
            if route.only_counts:
                response = await self._counting.answer(body, route.name, headers, options)
            else:
                response = await self._call(exchange, route.name, body, options, tenant_scope)
            await exchange.reply(response)
        finally:
            current_origin.reset(token)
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
        headers, is_streamed, exchange.is_call = exchange.headers, body.get("stream"), True
        if is_streamed or exchange.needs_watching:
            self._watch_soon(exchange)
        if is_codex := is_streamed and route == _RESPONSES and codex.is_sender(headers):
            body = codex.resumable(body, self._runtime.config)
        interval = self._access.latest.settings.ping_interval
        try:
            response = await respond(self._runtime, route, body, headers, options, interval, True)
        except AgentError as error:
            if is_codex and error.subtype in codex.HEEDED_AS_EVENTS:
                exchange.error = error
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
                        partial(exchange.watch, self._access.latest.settings.ping_interval)
                    )
                self._unwatched -= earlier
        finally:
            self._is_patrolling = False

    async def _page(self, exchange: Exchange, path: str, access: Access) -> Response:
        """The answer to what is no call, or else its refusal."""
        headers, is_read = exchange.headers, exchange.method in ("GET", "HEAD")
        if is_read and path in _PROBES:
            trouble = "draining" if self._is_leaving else "no store" if access.keys is None else ""
            status = trouble if trouble and path == "/readyz" else "ok"
            return pages.json_page({"status": status}, 200 if status == "ok" else 503)
        if is_read and path in ("/metrics", "/statistics"):
            access.check_operator(headers, exchange.peer)
            self._log.flush()
            if path == "/metrics":
                has_keys = self._access.follower.failure is None
                return metrics_page(self._runtime, self._tally, has_keys, self._log.dropped)
            report = pages.statistics(self._runtime, self._tally)
            return pages.json_page(report | {"is_draining": self._is_leaving})
        caller = exchange.identify(access)
        exchange.record.path = access.label(exchange.path, headers)
        if headers.get("upgrade", "").lower() == "websocket":
            raise Refusal(426, "the gateway has no WebSockets; use HTTP")  # Codex then does
        if is_read and path == "/models":
            return pages.model_list(caller.models)
        if is_read and path.startswith("/models/"):
            caller.check_model(name := path.removeprefix("/models/"))
            return pages.json_page(pages.model(name))
        if is_read and path == "/balance":
            tenant = caller.options(headers)["tenant"]
            balance = await self._runtime.balance(tenant) if tenant else None
            return pages.balance_page(tenant, balance)
        if path in self._routes:
            raise Refusal(405, "this path takes only POST")
        served = ", ".join(f"/v1{each}" for each in (*self._routes, "/models", "/balance"))
        raise Refusal(404, f"there is no such path; the gateway serves {served}")
