"""One run: callers and mishaps in a storm, and then a calm."""

import asyncio
from contextlib import ExitStack, suppress
from functools import partial
from math import inf
from random import Random
from unittest.mock import patch

import anyio
import httpx
import msgspec
import sniffio

import seawall
from seawall.core.telemetry.events import CallEnded
from seawall.gateway.calls import Request, answer
from seawall.lab import Answer, Fail, Hang, SimulatedTransport
from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.config import policies
from seawall_machines.failures.errors import Attempt
from tests.simulation import apis
from tests.simulation.history import Call, History, Planted, current_call
from tests.simulation.world import CHUNKS, CLASSES, DELAYS, MAX_TOKENS, TENANTS, World, key_in

KINDS = ("plain", "plain", "plain", "operation", "read", "slow", "left", "forgotten", "closed")
TURNS = ("admit", "enqueue", "withdraw", "content", "settle", "claim", "begin")
TIMEOUTS = (0.5, 1, 3, 8, 30)
ON_BREAK = (None, "continue", "restart", None, "continue", "raise")
BURST = 3
_FOREVER = 200_000  # many attempts in turn, each of which hangs for an hour
_LONGEST_BLOCK = 601  # a spent quota
_LONGEST_MEMORY = 301  # of rejections

now = anyio.current_time


class Story:
    def __init__(self, seed):
        self.seed = seed
        self.rng = Random(seed)
        self.history = History(is_healthy=self.rng.random() < 0.2)
        is_shared = seed % 4 == 1 and not self.history.is_healthy
        self.world = World(self.rng, self.history, is_shared, is_mixed=seed % 5 > 1)
        self.transport = SimulatedTransport(self.world.reachable)
        self.forgotten = []
        self.stored = []  # (the call, the id that it was given) of responses that a host keeps
        self.patches = ExitStack()

    async def run(self):
        rng, history = self.rng, self.history
        closes_early = rng.random() < 0.1 and not history.is_healthy
        opening = seawall.open_runtime(
            self.world.config(),
            hooks=self.hooks(),
            transport=self.transport,
            seed=self.seed,
            store=":memory:" if self.world.tenants else None,
        )
        with self.patches, anyio.move_on_after(_FOREVER):
            async with anyio.create_task_group() as outside, opening as self.runtime:
                self.runtime.subscribe(self.listen)
                history.configs.append((now(), self.runtime.config))
                if closes_early:
                    await self.storm(outside)
                else:
                    async with anyio.create_task_group() as callers:
                        await self.storm(callers)
                    await self.calm()
                    history.spending = await self.runtime.spending()
        for name, each in self.runtime.statistics().items():
            history.left_open[f"leases of {name}"] = each.in_flight
            history.left_open[f"calls queued at {name}"] = each.queued
            history.failures[name] = each.failures + each.rate_limited
        for name, each in self.runtime.tenant_statistics().items():
            history.left_open[f"calls of {name}"] = each.in_flight + each.queued
        history.left_open["responses"] = self.transport.open_responses

    async def storm(self, callers):
        rng = self.rng
        gaps = rng.choice(((0, 0, 0, 0.25), (0, 0.25, 0.5), (0, 0.25, 1, 4)))
        mishaps = rng.sample((self.reload, self.crash, self.expire_key, self.shift), 2)
        for _ in range(rng.randint(3, 20)):
            callers.start_soon(self.caller, rng.choice(KINDS))
            if gap := rng.choice(gaps):
                await anyio.sleep(gap)
            if rng.random() < 0.2 and not self.history.is_healthy:
                await rng.choice(mishaps)()
        await anyio.sleep(rng.choice((0.25, 2, 20)))
        self.world.is_calm = True
        self.world.reachable.update(self.world.hosts)
        self.patches.close()

    async def calm(self):
        """First a call for each model once no block can be left, then a burst at full speed."""
        if any(not call.endings for call in self.history.calls):
            await anyio.sleep(3601)  # by when a forgotten stream has lost its lease
        for rest, calls in ((_LONGEST_BLOCK, 1), (_LONGEST_MEMORY, BURST)):
            await anyio.sleep(rest)
            for model in self.world.models:
                await self.calm_calls(model, calls)

    async def calm_calls(self, model, count):
        options = {"model": model, "fallbacks": [], "request_class": "calm", "timeout": 5}
        endpoints = self.runtime.config.endpoints.values()
        room = min(each.max_queue + 1 for each in endpoints if each.model == model)
        if any(each.requests_per_minute == 6 for each in self.runtime.config.limit_groups.values()):
            room = 1  # three models share those, and each call may first be refused
        async with anyio.create_task_group() as callers:
            for _ in range(min(count, room)):
                callers.start_soon(self.make, self.begin("plain", options))

    # Mishaps.

    async def reload(self):
        self.world.edit()
        await self.runtime.reload(self.world.config())
        self.history.configs.append((now(), self.runtime.config))
        self.history.trace.append((now(), f"reload {self.world.endpoints}"))

    async def crash(self):
        """The next few turns of one kind raise, before or after doing their work."""
        name, is_late = self.rng.choice(TURNS), self.rng.random() < 0.5
        turn, left = getattr(EndpointState, name), self.rng.choice((1, 1, 2, 8))

        def crashing(state, *arguments):
            nonlocal left
            result = turn(state, *arguments) if is_late or not left else None
            if left:
                left -= 1
                self.history.crashes.add((now(), state.name))
                self.history.trace.append((now(), f"{state.name} crashes in {name} {is_late=}"))
                raise Planted
            return result

        self.patches.enter_context(patch.object(EndpointState, name, crashing))

    async def expire_key(self):
        host = self.rng.choice(list(self.world.hosts.values()))
        host.oldest_key = host.keys + 1

    async def shift(self):
        host = self.rng.choice(list(self.world.hosts.values()))
        host.change_mood()
        self.world.reachable[host.name] = host
        if self.rng.random() < 0.3:
            del self.world.reachable[host.name]

    # Callers.

    def begin(self, kind, options):
        policy = policies(self.runtime.config.retry_policy)[options["request_class"]]
        deadline = now() + (options["timeout"] or policy.timeout)
        calls = self.history.calls
        calls.append(Call(len(calls), kind, options, now(), deadline, policy.name == "calm"))
        return calls[-1]

    async def caller(self, kind):
        rng = self.rng
        is_poisoned = kind != "operation" and rng.random() < (
            0.6 if self.history.is_healthy else 0.1
        )
        if self.history.is_healthy and not is_poisoned:
            kind = "read" if self.world.is_mixed and kind != "plain" else "plain"
            await self.make(self.begin(kind, {"request_class": "plain", "timeout": 15}))
            return
        is_brief = kind == "forgotten" and rng.random() < 0.98  # as a long one is dear
        call = self.begin(
            kind,
            {
                "request_class": rng.choice(CLASSES),
                "timeout": rng.choice(TIMEOUTS if is_brief else (None, None, *TIMEOUTS)),
                "session": rng.choice((None, None, "a", "b")),
            },
        )
        call.is_poisoned = is_poisoned
        call.is_cut = not is_poisoned and (self.seed + call.number) % 5 == 0
        call.options["on_break"] = ON_BREAK[(self.seed // 7 + call.number) % len(ON_BREAK)]
        if self.world.tenants:
            call.options["tenant"] = rng.choice(TENANTS)
        if rng.random() < 0.8:
            await self.make(call)
            return
        cancel_at = call.cancelled = now() + rng.choice(DELAYS)
        if sniffio.current_async_library() == "trio" or rng.random() < 0.2:
            with anyio.CancelScope(deadline=cancel_at):
                await self.make(call)
            return
        task = asyncio.create_task(self.make(call))
        await asyncio.sleep(0)
        await asyncio.wait([task], timeout=cancel_at - now())
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)

    async def make(self, call):
        rng, runtime = self.rng, self.runtime
        options = {"tags": {"call": call.number}} | call.options
        if not call.is_calm:  # chosen now, as a reload may have come first
            models = sorted({each.model for each in runtime.config.endpoints.values()})
            options["model"] = call.options["model"] = rng.choice(models)
            options["fallbacks"] = rng.choice((None, None, None, [rng.choice(models)]))
        current_call.set(call)
        is_small = call.is_calm or call.is_poisoned
        limit = call.limit = MAX_TOKENS[0] if is_small else rng.choice(MAX_TOKENS)
        prompt, size = call.prompt, {"max_tokens": limit}
        if self.world.is_mixed and not is_small and call.kind != "operation":
            self.vary(call)
            prompt, size = seawall.ChatRequest(apis.body_of(call, limit), call.api), {}
        way = f"{call.kind} by HTTP" if call.is_http else call.kind
        self.history.trace.append((now(), f"call {call.number}: {prompt} {way} {options} {size}"))
        try:
            if call.is_http:
                call.result = await self.post(call, prompt.body, options)
            elif call.kind == "plain":
                reply = await runtime.generate(prompt, **options, **size)
                call.result, call.usage = reply.text, reply.usage
                if reply.dialect == call.api:
                    self.store(call, reply.raw)
            elif call.kind == "operation":
                call.result = await runtime.call(partial(self.operation, call), **options)
            else:
                call.result = await self.read(call.kind, runtime.stream(prompt, **options, **size))
        except Exception as error:
            call.result = error
        finally:
            call.returned = now()

    def vary(self, call):
        rng = self.rng
        call.api = rng.choice(list(apis.PATHS))
        call.is_http = call.kind in ("plain", "read", "slow", "left") and rng.random() < 0.6
        call.extras = {name: value for name, value in apis.SAMPLING.items() if rng.random() < 0.5}
        if self.history.is_healthy:
            return  # the rest may fail with no fault
        if self.stored and rng.random() < 0.4:
            call.api = "responses"
            self.follow_on(call)
        elif (
            any("seed" in host.quirks for host in self.world.hosts.values()) and rng.random() < 0.3
        ):
            call.api, call.extras = "openai", apis.PARAMETERS
        elif rng.random() < 0.35:
            call.extras |= apis.HOSTED_TOOLS.get(call.api, {})
        if call.api == "responses" and not call.holder and rng.random() < 0.3:
            self.follow_on(call)

    def follow_on(self, call):
        """Continue an earlier answer, or else a response that was made without Seawall."""
        model, reloaded_at = call.options["model"], self.history.configs[-1][0]
        first = None  # it stays the owner of what has no mark, for as long as it is listed
        for config in (*(config for _, config in self.history.configs), self.runtime.config):
            own = (each for each in config.endpoints.values() if each.model == model)
            hosts = [each.base_url.split("/")[2] for each in own]
            first = first if first in hosts else next(iter(hosts), None)
        # An id with no mark is good only for the model and the config that it came from.
        ids = [
            id
            for earlier, id in self.stored
            if "_sw" in id or (earlier.options["model"] == model and earlier.began > reloaded_at)
        ]
        id = call.extras["previous_response_id"] = self.rng.choice(ids or [f"resp_{first}"])
        call.holder = id.split("_")[1]

    def store(self, call, whole):
        if call.api == "responses" and whole["id"].startswith("resp_h"):
            self.stored.append((call, whole["id"]))

    async def post(self, call, body, options):
        """As `read`, from the bytes that an SDK would get."""
        body = body | {"model": options["model"], "stream": call.kind != "plain"}
        request = Request("POST", apis.PATHS[call.api], {}, msgspec.json.encode(body))
        response = await answer(self.runtime, request, options)
        if isinstance(response.body, bytes):
            whole = msgspec.json.decode(response.body)
            text = apis.text_of_whole(call.api, response.status, whole)
            self.store(call, whole)
            return text
        events = b""
        try:
            async for piece in response.body:
                events += piece
                if call.kind == "left":
                    return None
                if call.kind == "slow":
                    await anyio.sleep(self.rng.choice(DELAYS))
        finally:
            await response.body.aclose()
        text = apis.text_of_stream(call.api, events)
        if call.api == "responses":
            self.store(call, msgspec.json.decode(events.rpartition(b"data: ")[2])["response"])
        return text

    async def read(self, kind, stream):
        """The whole text, or None where the reader leaves early."""
        if kind == "forgotten":
            await stream.open()
            if self.rng.random() < 0.7:  # the rest are dropped
                self.forgotten.append(stream)
            return None
        text = ""
        async with stream:
            if kind == "closed":
                async with anyio.create_task_group() as closer:
                    closer.start_soon(self.close_later, stream)
                    with suppress(seawall.AgentError):
                        async for _ in stream:
                            pass
                return None
            async for delta in stream:
                text = delta.text if delta.is_restart else text + delta.text
                if kind == "left":
                    return None
                if kind == "slow":
                    await anyio.sleep(self.rng.choice(DELAYS))
        assert text == stream.reply.text == stream.reply.message["content"]
        return text

    async def close_later(self, stream):
        await anyio.sleep(self.rng.choice(DELAYS[:5]))
        await stream.aclose()

    async def operation(self, call, endpoint):
        host = self.world.reachable.get(endpoint.base_url.split("/")[2])
        if host is None:
            raise httpx.ConnectError("refused")
        request = host.note(key_in(endpoint.headers))
        try:
            step = host.choose(request.key)
            await anyio.sleep(inf if isinstance(step, Hang) else getattr(step, "delay", 0))
        finally:
            request.ended = now()
        if isinstance(step, Fail):
            hint = {"retry-after": str(step.retry_after)} if step.retry_after else {}
            raise seawall.error_from_response(step.status, step.message, hint)
        if isinstance(step, Answer):
            return "".join(CHUNKS)
        raise ConnectionResetError(f"reset, with {request.key}")

    # What the host sees.

    def listen(self, event):
        self.history.trace.append((now(), event))
        if isinstance(event, Attempt):
            self.call_of(event).attempts.append((now(), event))
        elif isinstance(event, CallEnded):
            self.call_of(event).endings.append((now(), event))
        else:
            self.history.changes[event.endpoint].append((now(), event))

    def call_of(self, event):
        return self.history.calls[event.tags["call"]]

    def hooks(self):
        rng = self.rng
        unruly = rng.choice((0, 0, 0.3))

        async def observe(event):
            call = self.call_of(event)
            if not call.is_calm and rng.random() < unruly:
                seconds = rng.choice(DELAYS)
                call.in_hooks += seconds
                await anyio.sleep(seconds)
                if rng.random() < 0.5:
                    raise Planted

        async def bill(attempt):
            self.call_of(attempt).billed.append(attempt)
            await observe(attempt)

        async def refresh(event):
            host = self.world.hosts[event.error.message.partition("[")[2].partition("]")[0]]
            await anyio.sleep(rng.choice(DELAYS))
            if rng.random() < unruly:
                raise Planted
            if rng.random() >= 0.9:
                return None
            self.history.refreshed.add((now(), event.endpoint))
            return seawall.Recovery(api_key=host.new_key())

        async def reconnect(event):
            await observe(event)
            return rng.choice((None, seawall.Recovery(), seawall.Recovery(retry=False)))

        optional = {
            "post_generate_failure": observe,
            "generation_retry_decision": observe,
            "on_authentication_failure": refresh,
            "on_transport_failure": reconnect,
        }
        chosen = {name: hook for name, hook in optional.items() if rng.random() < 0.5}
        self.history.hooks = set(chosen)
        return seawall.Hooks(post_attempt=bill, **chosen)
