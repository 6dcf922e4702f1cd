"""Plays a behaviour: decides each request's fate, and how long its answer takes."""

from bisect import bisect_right
from random import Random
from typing import Any

import anyio
from msgspec.structs import replace

from seawall_machines.records import Usage

from .behaviour import Behaviour
from .continuing import Start, start_of, words
from .meters import Account, Charge
from .prompts import MOST_MARKS, Prefix, PrefixCache, Prompt
from .slots import Slots
from .steps import Answer, Fail, Hang, Raw, Received, Reset
from .vendors import BURST, Reading, Tokens, Vendor, vendor_of

TOKENS_PER_CHUNK = 16
_TOO_MANY_MARKS = Fail(400, f"At most {MOST_MARKS} blocks may have cache_control.")


class Work:
    """An accepted request. It counts as running until it is closed."""

    def __init__(
        self,
        model: "Model",
        answer: Answer,
        tokens: Tokens,
        charges: list[Charge],
        ready: list[float],
        reading: float,
        arrival: int | None,
        to_cache: list[Prefix],
    ) -> None:
        self._to_cache = to_cache
        self.answer = answer
        self._arrival = arrival
        self._tokens = tokens
        self._charges = charges
        self._ready = ready  # the seconds of work after which each chunk is ready
        self._reading = reading  # and after which the writing begins
        self._model = model
        self._began = anyio.current_time()
        self._done = False
        prefill = model.at(self._began).prefill(tokens.prompt - tokens.cached)
        self._job = model.slots and model.slots.submit(ready[-1], prefill)
        model.running += 1
        start = self._began - model.origin
        for charge in charges:
            if charge.produced:
                meter = model.account[charge.unit]
                meter.spread(charge.produced, start + reading, start + ready[-1])

    async def reach(self, chunk: int) -> None:
        if self._to_cache:  # An entry can be read once its answer begins.
            if self._job and self._job.prefill:  # Its first token comes as its prompt is read.
                await self._until(0)
                await anyio.sleep_until(self._job.read_at)
            else:
                await self._until(self._reading)
            now, model = anyio.current_time(), self._model
            model.cache.write(self._to_cache, now, model.at(now).cache_tokens)
            self._to_cache = []
        await self._until(self._ready[chunk])
        self._done = chunk == len(self._ready) - 1

    async def _until(self, work: float) -> None:
        if self._model.slots and self._job:
            await self._model.slots.reach(self._job, work)
        else:
            await anyio.sleep_until(self._began + work)

    def close(self) -> int:
        """End it, and give the output tokens that are billed."""
        model, now, tokens = self._model, anyio.current_time(), self._tokens
        behaviour, whole = model.at(self._began), self._ready[-1]
        model.running -= 1
        worked = now - self._began
        if model.slots and self._job and not behaviour.finishes_abandoned:
            worked = model.slots.abandon(self._job)
        unwritten = 0.0  # the share of the answer that its client did not wait for
        if not (self._done or behaviour.finishes_abandoned) and worked < whole:
            unwritten = 1 if worked <= self._reading else (whole - worked) / (whole - self._reading)
        usage = self.answer.usage or Usage()
        written = round(tokens.output * (1 - unwritten))
        model.bills.append((self._arrival, replace(usage, output_tokens=written)))
        start = self._began - model.origin
        for charge in self._charges:
            meter = model.account[charge.unit]
            if charge.settlement:
                spared = unwritten * tokens.output * behaviour.output_multiplier
                meter.spread(charge.settlement - spared, now - model.origin, now - model.origin)
            if charge.produced and unwritten:
                left = start + max(worked, self._reading)
                meter.spread(-unwritten * charge.produced, left, start + whole)
        return written


class Model:
    def __init__(self, behaviour: Behaviour, seed: int | str, account: Account | None) -> None:
        self._edges, behaviours = zip(*behaviour.timeline(), strict=True)
        self._vendors = [vendor_of(each) for each in behaviours]
        self._random = Random(seed)
        self.cache = PrefixCache()
        self.account = Account() if account is None else account
        queues = any(b.slots or b.batch_slowdown for b in behaviours)
        self.slots = Slots(self.at) if queues else None
        self.running = 0
        # What was read and written in each call that has ended, and for which of a load's arrivals.
        self.bills: list[tuple[int | None, Usage]] = []
        self.origin = 0.0  # the loop's time from which phases and windows count

    def at(self, time: float) -> Behaviour:
        return self._vendor_at(time).behaviour

    def _vendor_at(self, time: float) -> Vendor:
        return self._vendors[max(bisect_right(self._edges, time - self.origin) - 1, 0)]

    def changes(self, start: float, end: float) -> list[float]:
        """The times between those two at which the behaviour changes."""
        return [at for edge in self._edges if start < (at := self.origin + edge) < end]

    def answer(self, request: Received) -> Answer | Fail:
        """A batch's row. It meets no limit, fault or cache, and takes no time."""
        vendor, prompt = self._vendor_at(request.at), Prompt(request.body)
        if isinstance(start := start_of(request.body, vendor.behaviour), Fail):
            return start
        if vendor.caching == "when asked" and len(prompt.marks) > MOST_MARKS:
            return _TOO_MANY_MARKS
        thinking, length, _, finish = self._lengths(request, prompt, start, vendor.behaviour)
        shown = length - thinking
        text = "sea " * shown
        if start != Start() and shown:
            text = start.lead + words(start.token, start.token + shown)
        return Answer(text, usage=Usage(prompt.tokens, length, 0, thinking), finish_reason=finish)

    def _lengths(
        self, request: Received, prompt: Prompt, start: Start, behaviour: Behaviour
    ) -> tuple[int, int, int | None, str]:
        """An answer's reasoning, its whole length, the most that it may be, and why it ends."""
        body = request.body
        quantile = self._random.random() if prompt.quantile is None else prompt.quantile
        thinking = 0 if prompt.exactly else behaviour.thinking(quantile, _effort(body))
        wanted = prompt.exactly or thinking + behaviour.length(quantile)
        wanted = max(wanted - start.token, thinking)
        most = body.get("max_completion_tokens") or body.get("max_tokens")
        most = most or body.get("max_output_tokens")
        length = 0 if request.path.endswith("/embeddings") else min(wanted, most or wanted)
        return min(thinking, length), length, most, "length" if length < wanted else "stop"

    async def admit(self, request: Received, slowness: float = 1) -> Work | Fail | Hang | Raw:
        # One wait stands for both legs: no client can tell where in the loop the delay lies.
        await anyio.sleep(self.at(request.at).round_trip)
        now = anyio.current_time()
        vendor = self._vendor_at(now)
        behaviour = vendor.behaviour
        luck = self._random.random()
        if luck < behaviour.fail_share:
            failure = vendor.failure(behaviour.fail_status)
            if (wait := behaviour.fail_retry_after) is None:
                return failure
            return replace(failure, headers={**failure.headers, "retry-after": f"{wait:g}"})
        if luck < behaviour.fail_share + behaviour.hang_share:
            return Hang()
        if behaviour.max_concurrency and self.running >= behaviour.max_concurrency:
            message = f"Too many concurrent requests: Limit {behaviour.max_concurrency}."
            return Fail(429, message, retry_after=1 if behaviour.retry_after else None)

        body = request.body
        if isinstance(start := start_of(body, behaviour), Fail):
            return start
        prompt = Prompt(body)
        thinking, length, most, finish = self._lengths(request, prompt, start, behaviour)
        sought = kept = prompt.pieces() if vendor.caching == "always" else []
        if vendor.caching == "when asked":
            if len(prompt.marks) > MOST_MARKS:
                return _TOO_MANY_MARKS
            sought, kept = prompt.marked()
        kept = [each for each in kept if vendor.cache_read(each[1])]
        cached = vendor.cache_read(self.cache.longest(sought, now))
        tokens = Tokens(prompt.tokens, cached, length, most)
        charges = vendor.charges(tokens)
        headers = self._charge(vendor, charges, now - self.origin)
        if not isinstance(headers, dict):
            return headers

        # Reasoning is not shown, so a stream is silent until it is over.
        firsts = range(thinking + 1, length, TOKENS_PER_CHUNK) if body.get("stream") else ()
        ends = [*firsts, length]
        chunks = ["sea " * (b - a) for a, b in zip([thinking, *ends], ends, strict=False)]
        if start != Start() or behaviour.cut_share or behaviour.stall_share:
            places = [start.token + end - thinking for end in (thinking, *ends)]
            chunks = [*map(words, places, places[1:])]
            chunks[0] = chunks[0] and start.lead + chunks[0]
        if behaviour.hidden_tokens and len(ends) > 1 and (body.get("tools") or _effort(body)):
            chunks[0] = words(0, 1) if start == Start() else chunks[0]
            ends[1:] = (end + behaviour.hidden_tokens * (start == Start()) for end in ends[1:])
        noise = slowness * self._random.lognormvariate(-(behaviour.noise**2) / 2, behaviour.noise)
        reading, *ready = (noise * behaviour.work(prompt.tokens - cached, n) for n in (0, *ends))
        self.cache.touch(sought, now)
        written = kept[-1][1] - cached if kept and vendor.caching == "when asked" else 0
        usage = Usage(prompt.tokens, length, cached, thinking, written)
        answer = Answer(chunks, usage=usage, finish_reason=finish, headers=headers)
        if len(chunks) > 1:
            answer = self._troubled(answer, ready, behaviour)
        return Work(self, answer, tokens, charges, ready, reading, prompt.arrival, kept)

    def _troubled(self, answer: Answer, ready: list[float], behaviour: Behaviour) -> Answer:
        """Pause a stream between two of its chunks, or break it there."""
        random, cut = self._random, behaviour.cut_share
        if behaviour.pause_share and random.random() < behaviour.pause_share:
            at, pause = random.randrange(1, len(ready)), behaviour.pause * random.expovariate(1)
            ready[at:] = (each + pause for each in ready[at:])
        if (share := cut + behaviour.stall_share) and (luck := random.random()) < share:
            chunks = answer.chunks[: random.randrange(1, len(ready))]
            return replace(answer, text=chunks, then=Reset() if luck < cut else Hang())
        return answer

    def _charge(
        self, vendor: Vendor, charges: list[Charge], now: float
    ) -> Fail | Raw | dict[str, str]:
        """Take a call from every limit and give the headers, or refuse it."""
        meters = [(charge, self.account[charge.unit]) for charge in charges]
        waits = {
            charge.unit: meter.wait(charge.limit, charge.need)
            for charge, meter in meters
            if meter.remaining(charge.limit, now) < charge.need - 1e-9
        }
        readings = {}
        for charge, meter in meters:
            if charge.unit not in waits:
                meter.take(vendor.for_refusal(charge) if waits else charge.cost)
            if vendor.advertises and charge.unit != BURST:
                limit = charge.limit
                remaining = max(int(meter.remaining(limit, now) + 1e-9), 0)
                readings[charge.unit] = Reading(
                    limit.size, remaining, meter.wait(limit, limit.size)
                )
        headers = vendor.headers(readings)
        if not waits:
            return headers
        charge, meter = max(meters, key=lambda pair: waits.get(pair[0].unit, -1))
        remaining = max(int(meter.remaining(charge.limit, now)), 0)
        return vendor.refusal(charge, remaining, waits[charge.unit], headers)


def _effort(body: dict[str, Any]) -> str | None:
    effort: str | None = body.get("reasoning_effort")
    return effort or (body.get("output_config") or body.get("reasoning") or {}).get("effort")
