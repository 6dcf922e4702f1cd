"""Days of overload, outages and limits."""

from contextlib import asynccontextmanager
from functools import cache
from math import inf

import anyio

from benchmarks.days.figures import (
    BATCH,
    CHAT,
    PATIENCE,
    Figure,
    answered,
    attained,
    calls,
    day,
    latency,
    part,
    play,
    scenario,
    speed,
)
from benchmarks.troubles import poisoning
from seawall import lab
from seawall.lab.harness.trace import read_trace


@day(variations=[{"rate": 0.3}, {"rate": 6, "share": 0.5}, {"share": 0.7, "like": "openai"}])
def overloaded(rate=2, share=0.6, like="anthropic"):
    """Most calls get a 529 for five minutes, and there is no fallback."""
    fault = {"start": 30, "end": 330, "set": {"fail_share": share, "fail_status": 529}}
    primary = CHAT | {"like": like, "phases": [fault]}
    loads = {"rate": rate, "end": 30}, {"name": "fault", "rate": rate, "start": 30, "end": 330}
    given = scenario(330 + PATIENCE, {"primary": primary}, *loads)
    return given, [answered("fault", least=0.99), latency("p50", "fault", most=6), calls()]


@day(variations=[{"share": 0.15}, {"share": 0.5, "size": 500}, {"rpm": 60, "size": 300}])
def overloaded_batch(size=1000, share=0.3, rpm=600):
    """A batch during which some calls get a 529."""
    primary = CHAT | {"like": "anthropic", "rpm": rpm, "enforced_over": 2}
    primary |= {"fail_share": share, "fail_status": 529}
    given = scenario(7200, {"primary": primary}, BATCH | {"burst": size})
    return given, [answered(least=1), speed(), calls()]


@day(variations=[{"rate": 2}, {"share": 0.8}])
def retry_storm(rate=10, share=0.9):
    """Nearly every call gets a 529, so retries could multiply the load."""
    primary = CHAT | {"like": "anthropic", "fail_share": share, "fail_status": 529}
    given = scenario(1200 / rate, {"primary": primary}, {"rate": rate, "deadline": 30})

    def sent(run):
        return run.result.endpoints["primary"].calls / run.result.offered

    return given, [answered(), Figure("times the load", sent, "{:.1f}")]


@day(
    {"fault": 503},
    {"fault": "hang"},
    variations=[{"rate": 1, "length": 437}, {"rate": 5, "length": 130}, {"deadline": 10}],
)
def outage(rate=2, length=600, deadline=30, fault=503):
    """A long outage ends, and there is no fallback."""
    end = 30 + length
    down = {"hang_share": 1} if fault == "hang" else {"fail_share": 1, "fail_status": fault}
    primary = CHAT | {"phases": [{"start": 30, "end": end, "set": down}]}

    def back_after(run):
        return run.result.first_answer_after_fault or inf

    return scenario(end + 120, {"primary": primary}, {"rate": rate, "deadline": deadline}), [
        Figure("answers again after", back_after, "{:.1f} s", most=6),
        Figure("of the load sent", lambda run: run.result.calls_in_fault / rate / length, most=0.1),
    ]


@day(variations=[{"every": 120}, {"every": 5}, {"stream": True}, {"slowness": 3}])
def quiet_hang(every=30, stream=False, slowness=1, calls=20, hedge_after=None):
    """A quiet app sets no timeout, and its primary hangs."""
    start, healthy = 40 * every, CHAT | {"slowness": slowness}
    fault = {"start": start, "end": start + calls * every}
    primary = healthy | {"phases": [fault | {"set": {"hang_share": 1}}]}
    load = {"rate": 1 / every, "stream": stream}
    given = scenario(
        start + calls * every + 10 * PATIENCE,  # ten retries of 600 s fit
        {"primary": primary, "fallback": healthy},
        load | {"end": start},
        load | fault | {"name": "fault"},
        fallback={"fallbacks": {"primary": ["fallback"]}},
        retry_policy={"request_classes": {"foreground": {"hedge_after": hedge_after}}},
    )
    waits = latency("p50", "fault"), latency("p99", "fault", most=30)
    return given, [answered("fault", least=1), *waits]


@day(variations=[{"rate": 0.1}, {"deadline": 60}])
def cold_hang(rate=1, deadline=None):
    """The primary hangs from the start, so there is no answer to compare a silence with."""
    load = {"rate": rate, "deadline": deadline}
    given = scenario(
        900 + PATIENCE,
        {"primary": CHAT | {"hang_share": 1}, "fallback": CHAT},
        load | {"name": "early", "end": 300},
        load | {"name": "later", "start": 360, "end": 900},
        fallback={"fallbacks": {"primary": ["fallback"]}},
    )
    return given, [latency("mean", "early"), latency("p99", "later")]


@day(variations=[{"rate": 0.2}, {"rate": 20}, {"share": 0.03, "stream": True}])
def lost_calls(rate=2, share=0.02, stream=False):
    """A few calls never return, and no timeout is set."""
    load = {"rate": rate, "end": 1500 / rate, "stream": stream}
    given = scenario(load["end"] + 2 * PATIENCE, {"primary": CHAT | {"hang_share": share}}, load)
    return given, [answered(), latency("p99", most=20), calls(most=1.03 + share)]


@day(variations=[{"size": 600, "rpm": 120}, {"share": 0.02}, {"size": 3000, "rpm": 1200}])
def hanging_batch(size=1500, rpm=600, share=0.005):
    """One call in 200 hangs, in a batch with one endpoint."""
    primary = CHAT | {"like": "openai", "rpm": rpm, "enforced_over": 1, "hang_share": share}
    given = scenario(20_000, {"primary": primary}, BATCH | {"burst": size})
    return given, [answered(least=1), speed(least=0.8), calls()]


@day(
    {},
    {"effort": True},
    variations=[{"tail": 1.5}, {"effort": True, "stream": True}, {"rate": 0.05, "effort": True}],
)
def long_answers(effort=False, tail=1.1, rate=1, stream=False):
    """Some answers are long, on a healthy endpoint with a fallback."""
    healthy = CHAT | {"like": "openai", "output_tokens": 250, "tail": tail}
    healthy |= {"reasoning_tokens": {"low": 100, "high": 2000}}
    load = {"end": (200 if stream else 800) / rate, "stream": stream, "max_tokens": 16_000}
    loads = [load | {"rate": rate}]
    if effort:
        loads = [
            load | {"rate": share * rate, "params": {"reasoning_effort": level}}
            for level, share in (("low", 0.9), ("high", 0.1))
        ]
    given = scenario(
        load["end"] + PATIENCE,
        {"primary": healthy, "fallback": healthy},
        *loads,
        fallback={"fallbacks": {"primary": ["fallback"]}},
    )

    def paid(run):
        return run.result.tokens / run.result.tokens_answered

    return given, [answered(least=1), Figure("times the tokens", paid, "{:.3f}", most=1.06)]


@day(variations=[{"rate": 0.1}, {"rate": 5, "replicas": 6}, {"slowness": 3}, {"stream": True}])
def slow_replica(rate=0.5, slowness=8, replicas=3, stream=False):
    """One replica is much slower than the rest, under light load."""

    def with_last(slowness):
        providers = {f"r{n}": CHAT for n in range(replicas - 1)}
        providers["last"] = CHAT | {"slowness": slowness}
        load = {"rate": rate, "end": 600 / rate, "stream": stream}
        endpoints = {name: {"model": "chat"} for name in providers}
        return scenario(load["end"] + PATIENCE, providers, load, endpoints=endpoints)

    @cache
    def fast(seed):
        return part(play(with_last(1), seed, lab.backoff_client)).mean

    def ratio(run):
        return part(run).mean / fast(run.result.seed)

    figure = Figure("times the fast ones'", ratio, "{:.2f}", most=1.25)
    return with_last(slowness), [answered(least=1), latency("mean"), figure]


@day(
    {},
    {"declared": True},
    variations=[{"prompt": 30_000, "every": 8}, {"prompt": 8000, "turns": 10, "every": 2}],
)
def cached_agents(declared=False, prompt=100_000, turns=50, every=40):
    """Agents with long cached prompts on Anthropic use 70% of its limit on input."""
    limit = round((prompt + turns * 500) * 60 / every / 0.7)
    primary = CHAT | {"like": "anthropic", "rpm": 4000, "input_tpm": limit, "output_tpm": 90_000}
    load = {"rate": 1 / every, "turns": turns, "prompt_tokens": prompt, "max_tokens": 8000}
    endpoints = {"primary": {"tokens_per_minute": limit} if declared else {}}
    given = scenario(400, {"primary": primary}, load, endpoints=endpoints)
    return given, [attained(least=0.95), latency("p95"), calls()]


@day(
    {"like": "anthropic"},
    {"like": "openai"},
    {"like": "azure"},
    {"like": "bedrock"},
    variations=[
        {"like": like, "size": 400, "minutes": 10, "max_tokens": 4000}
        for like in ("anthropic", "openai", "azure", "bedrock")
    ],
)
def token_batch(like, size=1000, minutes=6, max_tokens=1000):
    """A batch against a limit on output, or where `max_tokens` is charged."""
    output, prompt = 113, BATCH["prompt_tokens"]  # the mean of CHAT's answers
    unit, cost = {
        "anthropic": ("output_tpm", output),
        "openai": ("tpm", max_tokens),
        "azure": ("tpm", prompt + max_tokens),
        "bedrock": ("tpm", prompt + 5 * output),
    }[like]
    rate = size / minutes
    primary = CHAT | {"like": like, unit: rate * cost, "rpm": 4 * rate, "enforced_over": 1}
    load = BATCH | {"burst": size, "max_tokens": max_tokens}
    given = scenario(7200, {"primary": primary}, load)
    return given, [answered(least=1), speed(least=0.95), calls(most=1.1)]


@day(
    {"processes": 2},
    {"processes": 8},
    variations=[
        {"processes": 4, "rate": 2, "size": 600},
        {"processes": 3, "rate": 30, "size": 3000},
        {"processes": 5, "hint": False},
    ],
)
def shared_key(processes, rate=10, size=1600, hint=True):
    """Processes share a batch and a key, with no Redis and no headers."""
    primary = CHAT | {"requests": {"rate": rate}, "retry_after": hint}
    given = scenario(7200, {"primary": primary}, BATCH | {"burst": size}, processes=processes)
    return given, [answered(least=1), speed(least=0.9), calls(most=1.25)]


@day(variations=[{"wait": 2}, {"rate": 0.3}])
def rejected_request(rate=1, wait=10):
    """One request always gets a 429 from a provider with no limit, and later a burst comes."""
    burst = {"name": "burst", "burst": 50, "start": 25}
    given = scenario(60 + PATIENCE, {"primary": CHAT}, {"rate": rate, "end": 60}, burst)
    return given, [latency("p95", "burst")], poisoning(429, first=1, wait=wait)


@day(
    {"like": "azure"},
    {"like": "anthropic"},
    variations=[{"rpm": 60}, {"share": 0.7}, {"like": "bedrock", "share": 0.5}, {"like": "openai"}],
)
def shared_limit(rpm=300, share=0.3, like="anthropic", declared=False):
    """A background flood on one model, and foreground calls on another that shares its limit."""
    model = CHAT | {"like": like, "rpm": rpm, "enforced_over": 2, "account": "org"}
    rate, duration = rpm / 60, 50_000 / rpm
    given = scenario(
        duration + 15,
        {"big": model, "small": model},
        {"name": "foreground", "model": "big", "rate": share * rate, "deadline": 15}
        | {"end": duration},
        BATCH | {"model": "small", "rate": 2 * rate},
        endpoints={name: {"limit_group": "org"} for name in ("big", "small")},
        limit_groups={"org": {"requests_per_minute": round(0.9 * rpm)} if declared else {}},
    )
    return given, [answered("foreground", least=0.99), latency("p95", "foreground"), attained()]


@day(variations=[{"rate": 1}, {"tenants": 1000, "share": 0.6}, {"flood": 10, "rate": 2}])
def noisy_tenant(rate=5, tenants=20, share=0.4, flood=4):
    """One tenant sends several times the capacity, beside many small ones."""
    primary = CHAT | {"requests": {"rate": rate, "burst": max(rate, 3)}}
    small = {"name": "small", "tenant": "small", "tenants": tenants, "rate": share * rate}
    loads = small | {"deadline": 20}, {"tenant": "big", "rate": flood * rate, "deadline": 20}
    given = scenario(2400 / flood / rate, {"primary": primary}, *loads)
    unloaded = 3.9  # the p95 of CHAT's answers, with no wait
    wait = latency("p95", "small", most=unloaded + 1)
    return given, [answered("small", least=0.99), wait, attained()]


@day(variations=[{"slowness": 10, "deadline": 60}])
def slowdown(slowness=6, deadline=30):
    """A provider slows for its own reasons, so sending it less gains nothing."""
    primary = CHAT | {"phases": [{"start": 60, "end": 360, "set": {"slowness": slowness}}]}
    given = scenario(420, {"primary": primary}, {"rate": 4, "deadline": deadline})
    return given, [answered(), latency("p50")]


@day(variations=[{"stream": False}])
def long_after_short(stream=True):
    """A server queues short calls for a while. It then has room, and the calls become long."""
    later = {"start": 40, "set": {"slots": 1000, "output_tokens": 20_000}}
    primary = CHAT | {"tail": 0, "slots": 4, "phases": [later]}
    short = {"rate": 4, "end": 30, "deadline": 15}
    long = BATCH | {"name": "long", "burst": 100, "start": 60, "stream": stream}
    return scenario(7200, {"primary": primary}, short, long), [latency("p95", "long")]


@day(variations=[{"slots": 32}])
def queued_flood(slots=8):
    """A background flood and a few foreground calls, on a server that queues them alike."""
    loads = {"name": "foreground", "rate": slots / 10, "deadline": 30}, BATCH | {"rate": slots}
    given = scenario(1600 / slots, {"primary": CHAT | {"slots": slots}}, *loads)
    return given, [answered("foreground"), latency("p50", "foreground")]


def fixed_concurrency(limit):
    """A client that keeps so many calls open, and sends the newest waiting call first."""

    @asynccontextmanager
    async def client(stage):
        waiting, running = {}, set()

        async def gated(call):
            turn = anyio.Event()
            try:
                if len(running) < limit:
                    running.add(turn)
                else:
                    waiting[turn] = None
                    await turn.wait()
                await send(call)
            finally:
                waiting.pop(turn, None)
                running.discard(turn)
                if waiting and len(running) < limit:
                    running.add(newest := waiting.popitem()[0])
                    newest.set()

        async with lab.backoff_client(stage, retries=0) as send:
            yield gated

    return client


@day({"slots": 32}, {"slots": 256}, variations=[{"deadline": 30}, {"prompt": 3000}, {"times": 1.3}])
def batching(deadline=15, slots=64, prompt=500, times=2):
    """Twice the capacity of a server that batches as vLLM does."""
    primary = CHAT | {"like": "vllm", "slots": slots, "first_token": 0.02, "batch_slowdown": 0.06}
    work = 0.02 + 113 * 0.014
    capacity = 1 / (prompt * 0.0001 + work * (1 + 0.06 * (slots - 1)) / slots)
    load = {"rate": times * capacity, "deadline": deadline, "prompt_tokens": prompt}
    given = scenario(700 / capacity, {"primary": primary}, load)

    @cache
    def best(seed):
        limits = [n for n in (12, 17, 24, 34, 48, 68, 96) if n < 1.5 * slots]
        return max(play(given, seed, fixed_concurrency(n)).result.answered for n in limits)

    def share(run):
        return run.result.answered / best(run.result.seed)

    return given, [Figure("of the best fixed limit", share, least=0.95), attained()]


@day(variations=[{"replicas": 20}, {"size": 1500}])
def many_replicas(replicas=100, size=500):
    """A long queue over many replicas, beside one replica with the same capacity."""

    def over(count):
        providers = {f"r{n}": CHAT for n in range(count)}
        endpoint = {"model": "chat", "max_concurrency": replicas // count}
        endpoints = dict.fromkeys(providers, endpoint)
        return scenario(7200, providers, BATCH | {"burst": size}, endpoints=endpoints)

    def ratio(run):
        return run.cpu / play(over(1), run.result.seed, run.client).cpu

    return over(replicas), [answered(least=1), Figure("times the CPU", ratio, "{:.1f}", most=1.5)]


def replay(path, pace, like, room):
    """A trace, against a limit of `room` times its mean use."""
    rows = read_trace(path).rows
    duration, max_tokens = rows[-1].at / pace + 1, max(row.output_tokens for row in rows)
    prompts = sum(row.prompt_tokens for row in rows)
    outputs = sum(row.output_tokens for row in rows)
    a_minute = room * 60 / duration
    limit = {
        "openai": {"tpm": a_minute * sum(max(row.prompt_tokens, max_tokens) for row in rows)},
        "azure": {"tpm": a_minute * (prompts + len(rows) * max_tokens)},
        "anthropic": {"input_tpm": a_minute * prompts},
        "bedrock": {"tpm": a_minute * (prompts + 5 * outputs)},
        "vllm": {"per_prompt_token": duration / room / prompts},  # prompts are most of its work
    }[like]
    primary = CHAT | {"like": like} | limit
    load = {"trace": path, "speed": pace, "deadline": 30, "max_tokens": max_tokens}
    figures = [answered(), attained(least=0.9), latency("p50"), latency("p99"), calls()]
    return scenario(duration, {"primary": primary}, load), figures
