"""Random configs, and the providers behind them."""

import os
from itertools import count

import anyio
from msgspec.structs import replace

import seawall
from seawall.lab import Answer, Fail, Hang, Provider, Raw, Reset
from tests.simulation.apis import (
    API_AT,
    LIMITS,
    REFUSALS,
    is_refused,
    said_in,
    some_quirks,
    turns_of,
)
from tests.simulation.history import Request, current_call

# Round times, so that things often happen in the same instant.
DELAYS = (0, 0, 0.25, 0.25, 0.5, 1, 2, 6)
SETTINGS = {
    "weight": (0.1, 5),
    "max_concurrency": (1, 2, 4),
    "requests_per_minute": (6, 12),
    "tokens_per_minute": (130, 130, 1000),
    "max_queue": (0, 1, 3),
    "attempt_timeout": (1, 2, 10),
}
POLICY = {
    "priority": (0, 50, 200),
    "timeout": (2, 10, 60),
    "max_wait": (0, 1, 20),
    "spill_after": (0, 0.5, 10),
    "hedge_after": (0.25, 0.5, 2),
    "max_consecutive_overload_retries": (0, 2),
    "fallback_on_overload_exhaustion": (False,),
}
CLASSES = ("foreground", "background", "custom")
CHUNKS = ("one ", "two ", "three")
USAGE = seawall.Usage(1, 40)
MAX_TOKENS = (40, 40, 80, 300)
CALM_DELAY = 0.25
# Prompts are free, as the hosts' usage has nothing to do with their size.
PRICES = ({"input": 0, "output": 10}, {"input": 0, "output": 10}, {"input": 0, "output": 40})
TENANTS = (None, "payer", "payer", "payer", "limited", "unlisted")
TENANT = {"weight": (0.5, 4), "max_concurrency": (1, 2, 4), "requests_per_minute": (2, 6)}
GROUP = {"max_concurrency": (2, 3), "requests_per_minute": (6, 20)}
BUDGETS = (0, 0.001, 0.002, 0.004, 0.02)


def some(rng, choices, share=0.3):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < share}


class Host(Provider):
    """A provider with spells of one fault or of many. Its errors echo the key and the call."""

    def __init__(self, name, world, quirks):
        super().__init__(default=self.step, record=False)
        self.name, self.world, self.rng = name, world, world.rng
        self.quirks = quirks  # what it always refuses
        self.keys = 0
        self.oldest_key = 0  # that it still takes
        self.change_mood()

    def new_key(self):
        self.keys += 1
        return f"sk-{self.name}-secret-{self.keys}"

    def change_mood(self):
        self.share = self.rng.choice((0, 0.2, 0.5, 0.9, 1))
        self.kinds = self.rng.sample(FAULTS, self.rng.choice((1, 2, 5, 20)))
        if self.world.is_mixed and self.rng.random() < 0.2:
            self.kinds.append(_status(400, REFUSALS["temperature"][1]))  # with or without cause

    def note(self, key):
        request = Request(self.name, current_call.get(), key, anyio.current_time())
        self.world.history.requests[self.name].append(request)
        request.call.requests.append(request)
        return request

    async def respond(self, path, query, headers, body):
        request = self.note(key_in(headers))
        request.api = API_AT[path]
        parts = super().respond(path, query, headers, body)
        try:
            async for part in parts:
                if isinstance(part, bytes):
                    yield part.replace(b"resp_sim", f"resp_{self.name}".encode())
                else:
                    request.status = part[0]
                    yield part
        finally:
            request.ended = anyio.current_time()
            await parts.aclose()

    def step(self, received):
        request = current_call.get().requests[-1]
        request.body = received.body
        step = self.refusal(request) or self.choose(request.key)
        if isinstance(step, Fail):
            named = (name for name, (_, words) in REFUSALS.items() if words in step.message)
            request.refused = next(named, None)
        is_first = received.body.get("stream") and len(request.call.requests) == 1
        if is_first and request.call.is_cut and isinstance(step, Answer) and not step.then:
            step = replace(step, text=CHUNKS[:2], then=Reset())
        if isinstance(step, Answer) and len(turns_of(received.body)) > 1:
            step = self.rest_of(step, request)
        is_answer = isinstance(step, Answer) and bool(step.chunks)
        request.is_billed = is_answer or step is BILLED_THROTTLE
        return step

    def rest_of(self, answer, request):
        """It goes on from a prefill. Asked in words, it says everything again."""
        body, chunks = request.body, answer.chunks
        is_open = request.api == "anthropic" or body.get("continue_final_message")
        if is_open and turns_of(body)[-1]["role"] == "assistant":
            chunks = list("".join(chunks)[len(said_in(body)) :].partition("t"))
        limit = min(body[name] for name in LIMITS[request.api] if name in body)
        usage = replace(USAGE, output_tokens=min(USAGE.output_tokens, limit))
        return replace(answer, text=[*filter(None, chunks)], usage=usage)

    def refusal(self, request):
        for name in self.quirks:
            if is_refused(name, request):
                status, words = REFUSALS[name]
                is_quick = (
                    self.world.is_calm or self.world.history.is_healthy or "seed" in self.quirks
                )
                delay = 0 if is_quick else self.rng.choice((0, 0, 0, *DELAYS[:7]))
                return Fail(status, f"{words} {self.tag(request.key)}", delay=delay)
        return None

    def tag(self, key):
        return f"[{self.name}] saw {key} from <{current_call.get().number}>"

    def choose(self, key):
        rng, call, said = self.rng, current_call.get(), self.tag(key)
        if call.is_poisoned and not self.world.is_calm:
            return self.world.poison(said, rng.choice(DELAYS[:6]), rng)
        if self.world.is_calm or self.world.history.is_healthy:
            return Answer(CHUNKS, delay=CALM_DELAY, usage=USAGE)
        delay = rng.choice(DELAYS)
        if int(key.rpartition("-")[2] or 0) < self.oldest_key:
            return Fail(401, said, delay=delay)
        if rng.random() >= self.share:
            return Answer(CHUNKS, delay=delay, chunk_delay=rng.choice(DELAYS[:5]), usage=USAGE)
        return rng.choice(self.kinds)(said, delay, rng)


def key_in(headers):
    return headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")


def _status(status, wording="", hints=(None,), **fields):
    return lambda said, delay, rng: Fail(
        status, f"{wording} {said}", retry_after=rng.choice(hints), delay=delay, **fields
    )


def _cut_short(then):
    return lambda said, delay, rng: Answer(
        CHUNKS[: rng.randrange(3)], delay=delay, chunk_delay=0.25, usage=USAGE, then=then
    )


_NEARLY_SPENT = {
    "x-ratelimit-limit-requests": "60",
    "x-ratelimit-remaining-requests": "0",
    "x-ratelimit-reset-requests": "20s",
}
BILLED_THROTTLE = Raw(
    200, '{"usage": {"prompt_tokens": 1, "input_tokens": 1}, "error": {"code": 429, "message": ""}}'
)
FAULTS = (
    *map(_status, (400, 401, 403, 404, 408, 413, 429, 500, 500, 503, 529)),
    _status(429, hints=(0.5, 2, 5, 120)),
    lambda *_: BILLED_THROTTLE,
    _status(429, "Too many concurrent requests.", hints=(None, 1)),
    _status(429, "Rate limit on tokens per min.", hints=(None, 1)),
    _status(429, "You have no credits."),
    _status(503, hints=(1, 10)),
    _status(529, "Overloaded.", in_body=True),
    _status(400, "Over the maximum context length."),
    _status(400, "Against our content policy."),
    *map(_cut_short, (Hang(), Reset(), "close", Fail(500))),
    lambda *_: Hang(),
    lambda *_: Hang(),
    lambda *_: Reset(),
    lambda *_: Raw(200, "<html>"),
    lambda *_: Answer(CHUNKS, usage=USAGE, headers=_NEARLY_SPENT),
)


class World:
    def __init__(self, rng, history, is_shared, is_mixed):
        """A shared world has tenants, a budget and a limit group.

        A mixed one has all three APIs on both sides, and hosts that refuse parts of requests.
        """
        self.rng, self.history, self.is_mixed = rng, history, is_mixed
        self.tenants, self._group = {}, {}
        if is_shared:
            budget = {"usd": rng.choice(BUDGETS), "per": "month"}
            self.tenants["payer"] = some(rng, TENANT, 0.2) | {"budget": budget}
            self.tenants["limited"], self._group = some(rng, TENANT, 0.7), some(rng, GROUP, 0.6)
        self.is_calm = False
        self.poison = rng.choice(FAULTS[:-1])
        self.hosts = {}
        self.reachable = {}
        self.endpoints = {}
        self._names = (f"e{number}" for number in count())
        self._models = ("m0", "m1", "m2")[: rng.randint(1, 3)]
        # The bounds on attempts stay as they are through reloads, so that the checks are exact.
        self._bounds = {"num_retries": rng.randint(0, 3), "max_fallbacks": rng.choice((0, 1, 5, 5))}
        self._policy = {"request_classes": {name: some(rng, POLICY) for name in CLASSES}}
        self._policy["request_classes"]["calm"] = self._policy["request_classes"]["plain"] = {}
        if rng.random() < 0.2:
            self._policy["context_overflow"] = {"min_max_tokens": 40}
        for _ in range(rng.randint(1, 4)):
            self.add(next(self._names))

    def add(self, name):
        """An endpoint on a host of its own, in place of any that has the name."""
        dialect = self.is_mixed and self.rng.choice(("openai", "openai", "anthropic", "responses"))
        host = Host(f"h{len(self.hosts)}", self, some_quirks(self.rng, dialect) if dialect else ())
        self.hosts[host.name] = self.reachable[host.name] = host
        self.endpoints[name] = self.settings() | {
            "base_url": f"http://{host.name}/v1",
            "model": self.rng.choice(self._models),
            "dialect": dialect or self.rng.choice(("openai", "openai", "anthropic")),
            "api_key_env": f"KEY_{host.name.upper()}",
        }
        if len(self.hosts) % 2 and self.endpoints[name]["dialect"] == "openai":
            self.endpoints[name]["prefill"] = "continue_final_message"
        if self.tenants:
            self.endpoints[name] |= some(self.rng, {"limit_group": ("org",)}, 0.6)
            self.endpoints[name]["price"] = self.rng.choice(PRICES)
        self.rekey(name)

    def settings(self):
        if self.history.is_healthy:
            return {"attempt_timeout": 15}
        # An hour's hang is dear to simulate, so few keep the default.
        return some(self.rng, {"attempt_timeout": (15,)}, 0.97) | some(self.rng, SETTINGS)

    def host_of(self, name):
        return self.hosts[self.endpoints[name]["base_url"].split("/")[2]]

    def rekey(self, name):
        os.environ[self.endpoints[name]["api_key_env"]] = self.host_of(name).new_key()

    def edit(self):
        rng = self.rng
        name = rng.choice(list(self.endpoints))
        match rng.choice(("add", "replace", "remove", "change", "change", "rekey")):
            case "add":
                self.add(next(self._names))
            case "replace":
                self.add(name)
            case "remove" if len(self.endpoints) > 1:
                del self.endpoints[name]
            case "change":
                kept = {k: v for k, v in self.endpoints[name].items() if k not in SETTINGS}
                self.endpoints[name] = kept | self.settings()
            case "rekey":
                self.rekey(name)
                self.history.rekeyed.add((anyio.current_time(), name))

    @property
    def models(self):
        return sorted({endpoint["model"] for endpoint in self.endpoints.values()})

    def some_models(self):
        return self.rng.sample(self.models, self.rng.randint(0, len(self.models)))

    def config(self):
        tables = ("fallbacks", "content_policy_fallbacks", "context_window_fallbacks")
        fallback = {
            table: {model: self.some_models() for model in self.some_models()} for table in tables
        }
        has_group = any("limit_group" in each for each in self.endpoints.values())
        return {
            "endpoints": self.endpoints,
            "tenants": self.tenants,
            "limit_groups": {"org": self._group} if has_group else {},
            "fallback": fallback | self._bounds | {"default_fallbacks": self.some_models()},
            "retry_policy": self._policy,
        }
