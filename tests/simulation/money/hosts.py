"""Providers that keep the true bill, and state it in odd places or not at all."""

import json
import re
from dataclasses import dataclass
from math import inf
from random import Random

import anyio
import httpx

from tests.stores.spending.support import Events

SEARCH_FEE = 0.01
WAYS = ("usual", "usual", "usual", "elsewhere", "as a cost", "not at all")


@dataclass
class Work:
    """One request, as its provider saw it."""

    host: str
    tenant: str
    at: float
    body: dict
    price: dict
    prompt: int = 0
    unlisted: int = 0  # input of a pass that the usual counts leave out
    searches: int = 0
    output: int = 0
    speed: float = 1.0
    goes_on: bool = False  # once its client has hung up
    cut_at: float = inf
    id: str = ""

    @property
    def seconds(self):
        return self.output / self.speed

    @property
    def bill(self):
        output = min(self.output, inf if self.goes_on else (self.cut_at - self.at) * self.speed)
        tokens = (self.prompt + self.unlisted) * self.price["input"] + output * self.price["output"]
        return tokens / 1e6 + self.searches * SEARCH_FEE * bool(tokens)

    @property
    def has_limit(self):
        return any("tokens" in name for name in self.body)


class Hosts(httpx.AsyncBaseTransport):
    def __init__(self, rng, prices):
        self.rng, self.prices = rng, prices
        self.ways = {host: rng.sample(WAYS, 2) for host in prices}
        self.length = rng.choice((50, 500, 3000))  # the usual answer's
        self.finishes = {host: rng.random() < 0.4 for host in prices}
        self.failing = rng.choice((0, 0, 0.2))  # the share of the paying tenants' requests
        self.works = []
        self.breaks = Random(hash(rng.getstate()[1]))
        self.breaking = self.breaks.choice((0, 0.1, 0.4))  # the share of streams

    async def handle_async_request(self, request):
        rng, host, text = self.rng, request.url.host, request.content.decode()
        tenant, body = re.search(r"from (\w+)", text)[1], json.loads(text)
        work = Work(host, tenant, anyio.current_time(), body, self.prices[host])
        self.works.append(work)
        if tenant == "poisoner" or (tenant != "bystander" and rng.random() < self.failing):
            status, words = rng.choice(((500, "Oops"), (401, "Missing scopes: x"), (503, "Busy")))
            return httpx.Response(status, json={"error": {"message": words}})
        self.size(work, text)
        way = rng.choice(self.ways[host])
        api = request.url.path.rpartition("/")[2]
        work.id = f"{'msg' if api == 'messages' else 'resp'}_{len(self.works):08}"
        whole, events = {"completions": _chat, "messages": _message, "responses": _response}[api](
            work, way
        )
        if body.get("stream"):
            if tenant != "bystander" and self.breaks.random() < self.breaking:
                said = next(at for at, each in enumerate(events) if "Hello" in str(each))
                events = [*events[: said + 1], self.breaks.choice((0.01, 1.0, 3600.0))]
            return httpx.Response(200, stream=_Stream(events, work))
        try:
            await anyio.sleep(work.seconds)
        finally:
            work.cut_at = anyio.current_time()
        return httpx.Response(200, json=whole)

    def size(self, work, text):
        rng, body = self.rng, work.body
        limit = next((value for name, value in body.items() if "tokens" in name), inf)
        work.prompt = len(text) // 4 + ("application/pdf" in text) * rng.randint(1000, 150_000)
        work.searches = ("web_search" in text) * rng.randint(1, 3)
        work.unlisted = ("compact_" in text) * rng.randint(1000, 99_000)
        work.speed = rng.uniform(30, 150)
        work.goes_on = self.finishes[work.host] and not body.get("stream")
        # Where the provider goes on, no client can know more than that answers are alike.
        is_long = rng.random() < 0.1 and not self.finishes[work.host]
        work.output = min(limit, int(self.length * rng.uniform(0.6, 1) * (8 if is_long else 1)))
        if work.tenant == "bystander":
            work.output = 10


class _Stream(Events):
    def __init__(self, events, work):
        super().__init__(events)
        self.work = work

    async def aclose(self):
        self.work.cut_at = min(self.work.cut_at, anyio.current_time())


def _usage(work, way, usual):
    if way == "as a cost":
        return {"input_tokens": 1, "output_tokens": 1, "cost_in_usd_ticks": work.bill * 1e10}
    return None if way == "not at all" else usual


def _chat(work, way):
    counts = {"prompt_tokens": work.prompt, "completion_tokens": work.output}
    if way == "elsewhere":  # and with its reasoning in the total alone
        total = work.prompt + work.output
        stated = {"x_groq": {"usage": counts | {"completion_tokens": 1, "total_tokens": total}}}
    else:
        stated = {"usage": _usage(work, way, counts)}
    said, end = {"role": "assistant", "content": "Hello"}, {"finish_reason": "stop"}
    events = [work.seconds / 2, {"choices": [{"delta": said}]}, work.seconds / 2]
    events += [{"choices": [{"delta": {}, **end}]}, 0.02, {"choices": [], **stated}]
    return {"choices": [{"message": said, **end}], **stated}, events


def _message(work, way):
    counts = {"input_tokens": work.prompt, "output_tokens": work.output}
    counts |= {"server_tool_use": {"web_search_requests": work.searches}}
    if work.unlisted:
        passes = [{"type": "compaction", "input_tokens": work.unlisted}]
        counts |= {"iterations": [*passes, {"type": "message", **counts}]}
    usage, block = _usage(work, way, counts), {"type": "text", "text": "Hello"}
    first = {"input_tokens": work.prompt, "output_tokens": 1} if usage is counts else None
    events = [{"type": "message_start", "message": {"id": work.id, "usage": first}}]
    events += [work.seconds / 2, {"type": "content_block_start", "content_block": block}]
    events += [work.seconds / 2]
    events += [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}]
    whole = {"id": work.id, "content": [block], "stop_reason": "end_turn", "usage": usage}
    return whole, [*events, {"type": "message_stop"}]


def _response(work, way):
    usage = _usage(work, way, {"input_tokens": work.prompt, "output_tokens": work.output})
    said = {"type": "message", "content": [{"type": "output_text", "text": "Hello"}]}
    output = [*[{"type": "web_search_call"}] * work.searches, said]
    whole = {"id": work.id, "status": "completed", "output": output, "usage": usage}
    delta = {"type": "response.output_text.delta", "delta": "Hello", "output_index": 0}
    events = [{"type": "response.created", "response": {"id": work.id}}, work.seconds / 2, delta]
    return whole, [*events, work.seconds / 2, {"type": "response.completed", "response": whole}]
