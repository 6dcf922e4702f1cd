"""Days on which the prompt cache decides the speed or the bill."""

from collections import Counter
from contextlib import asynccontextmanager
from functools import cache

import anyio
from msgspec.structs import replace

from benchmarks.days.figures import CHAT, PATIENCE, Figure, answered, day, part, play, scenario
from seawall import lab

SERVER = CHAT | {"like": "vllm", "first_token": 0.02, "batch_slowdown": 0.03}
CLAUDE = CHAT | {"like": "anthropic", "per_prompt_token": 0.00003}
PRICE = {"input": 3, "output": 15, "cached_input": 0.3, "cache_write": 3.75}
TOOL = {"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}
AGENT = {"prompt_tokens": 8000, "turns": 12, "turn_tokens": 600, "hints": False}


def replicas_of(count, provider, **endpoint):
    providers = {f"r{n}": provider for n in range(count)}
    return providers, {name: {"model": "chat"} | endpoint for name in providers}


def cached(**target):
    return Figure("of the prompts cached", lambda run: run.result.cached_share or 0, **target)


def bill(given, least, **target):
    """`least` gives the dollars for a run's calls, if the future had been known."""

    def of(run):
        return run.result.cost / least(given.calls(run.result.seed), run)

    return Figure("times the least bill", of, "{:.2f}", **target)


def least_bill(price):
    """Each token is paid for in full once, and as a write only if it will be read."""

    def least(calls, run):
        asked = Counter(call.document for call in calls if not call.earlier)
        write, tokens, seen = price.get("cache_write", price["input"]), 0.0, set()
        for call in calls:
            load, turn = call.load, len(call.earlier)
            shared = load.document_tokens if load.documents and asked[call.document] > 1 else 0
            read = (
                call.prompt_tokens - load.turn_tokens if turn else shared * (call.document in seen)
            )
            written = (call.prompt_tokens if turn + 1 < load.turns else max(shared, read)) - read
            seen.add(call.document)
            rest = call.prompt_tokens - read - written
            tokens += read * price["cached_input"] + written * write + rest * price["input"]
        output = run.result.tokens_answered - sum(call.prompt_tokens for call in calls)
        return (tokens + output * price["output"]) / 1e6

    return least


@day(
    variations=[
        {"count": 12, "prompt": 20_000},
        {"count": 120, "replicas": 12},
        {"prompt": 2000, "stream": True},
        {"shared": 6000},
        {"background": True},
    ]
)
def conversations(count=40, replicas=4, prompt=8000, shared=0, stream=False, background=False):
    """Conversations over replicas, which do not say that they are conversations."""
    held = round(1.6 * count / replicas * (prompt + 7200)) + shared
    providers, endpoints = replicas_of(replicas, SERVER | {"cache_tokens": held})
    load = AGENT | {"burst": count, "prompt_tokens": prompt, "stream": stream}
    load |= {"documents": 1, "document_tokens": shared} if shared else {}
    load |= {"request_class": "background"} if background else {}

    @cache
    def told(seed):
        given = scenario(3600, providers, load | {"hints": True}, endpoints=endpoints)
        return part(play(given, seed, lab.seawall_client)).mean

    def share(run):
        return told(run.result.seed) / part(run).mean

    figures = [answered(least=1), Figure("of the speed with sessions", share, least=0.97), cached()]
    return scenario(3600, providers, load, endpoints=endpoints), figures


def fixed_assignment(replicas):
    """A client that knows the documents, and gives each replica an even share of them."""

    @asynccontextmanager
    async def client(stage):
        endpoints = {
            name: replace(each, model=name) for name, each in stage.config.endpoints.items()
        }
        stage.config = replace(stage.config, endpoints=endpoints)
        async with lab.seawall_client(stage) as send:
            yield lambda call: send(
                replace(call, load=replace(call.load, model=f"r{call.document % replicas}"))
            )

    return client


@day(
    variations=[
        {"rate": 6},
        {"rate": 14},
        {"rate": 60, "after": 120},
        {"count": 40, "size": 24_000, "rate": 3},
        {"replicas": 8, "count": 240, "rate": 20},
    ]
)
def documents(count=120, size=8000, replicas=4, rate=10, after=0):
    """Questions on documents that fit the caches together, but no one alone."""
    held = round(1.3 * count / replicas * (size + 200))
    providers, endpoints = replicas_of(replicas, SERVER | {"cache_tokens": held})
    load = {"deadline": 20, "documents": count, "document_tokens": size}
    calm = [load | {"rate": 3, "end": after}] if after else []
    end = after + 1200 / min(rate, 20)
    load |= {"rate": rate, "start": after, "end": end}
    given = scenario(end + 20, providers, *calm, load, endpoints=endpoints)

    @cache
    def fixed(seed):
        return play(given, seed, fixed_assignment(replicas)).result.answered

    def share(run):
        return run.result.answered / fixed(run.result.seed)

    return given, [Figure("of a fixed assignment's", share, least=0.92), answered(), cached()]


@day(
    variations=[
        {"rate": 3},
        {"rate": 40, "replicas": 8},
        {"prefixes": 3},
        {"hosted": True},
        {"size": 30_000},
    ]
)
def hot_prefix(rate=20, size=8000, replicas=4, prefixes=1, hosted=False):
    """Every call has the same long opening, so following the cache would pile them on one."""
    providers, endpoints = replicas_of(replicas, CHAT | {"like": "openai"} if hosted else SERVER)
    load = {"rate": rate, "end": 1500 / rate}
    shared = load | {"documents": prefixes, "document_tokens": size}

    @cache
    def unshared(seed):
        given = scenario(load["end"] + PATIENCE, providers, load, endpoints=endpoints)
        return part(play(given, seed, lab.seawall_client)).mean

    def slower(run):
        return part(run).mean / unshared(run.result.seed)

    def busiest(run):
        return max(each.calls for each in run.result.endpoints.values()) / run.result.offered

    return scenario(load["end"] + PATIENCE, providers, shared, endpoints=endpoints), [
        answered(least=1),
        Figure("times the time unshared", slower, "{:.2f}", most=1.3),
        Figure("on the busiest replica", busiest),
    ]


def fixed_agents(limit):
    """A client that runs so many agents at a time, each to its end."""

    @asynccontextmanager
    async def client(stage):
        room = anyio.Semaphore(limit)

        async def gated(call):
            if not call.earlier:
                await room.acquire()
            await send(call)
            if len(call.earlier) + 1 == call.load.turns:
                room.release()

        async with lab.backoff_client(stage, retries=0) as send:
            yield gated

    return client


def finishing(client):
    """Note when the last call was answered."""

    @asynccontextmanager
    async def noted(stage):
        async def timed(call):
            await send(call)
            noted.took = anyio.current_time() - began

        began = anyio.current_time()
        async with client(stage) as send:
            yield timed

    return noted


@day(
    variations=[
        {"agents": 150, "holds": 40},
        {"holds": 8, "prompt": 20_000},
        {"turns": 40, "agents": 48, "prompt": 4000},
        {"pause": 5},
        {"pause": 60},
        {"holds": 100},
    ]
)
def crowded_agents(agents=64, holds=20, prompt=8000, turns=20, pause=1):
    """Background agents on a server whose cache holds the prompts of only some."""
    server = SERVER | {"cache_tokens": holds * (prompt + turns * 300)}
    load = AGENT | {"burst": agents, "prompt_tokens": prompt, "turns": turns, "pause": pause}
    given = scenario(30_000, {"primary": server}, load | {"request_class": "background"})

    @cache
    def took(seed, client):
        play(given, seed, timed := finishing(client))
        return timed.took

    limits = {min(agents, round(holds * share)) for share in (0.5, 0.65, 0.8, 1, 1.2, 10)}
    clients = [*map(fixed_agents, limits)]

    def share(run):
        return min(took(run.result.seed, each) for each in clients) / took(
            run.result.seed, run.client
        )

    return given, [
        answered(least=1),
        Figure("of the best fixed number", share, least=0.85),
        cached(),
    ]


@day(
    variations=[
        {"rate": 0.02},
        {"hosts": 6, "rate": 1},
        {"prompt": 2000},
        {"like": "anthropic"},
        {"shared": 10_000},
    ]
)
def three_hosts(hosts=3, rate=0.3, prompt=8000, shared=0, like="openai"):
    """Conversations on one model, which several hosts serve at one price."""
    price = PRICE if like == "anthropic" else {"input": 2, "output": 8, "cached_input": 0.2}
    providers, endpoints = replicas_of(hosts, CLAUDE | {"like": like}, price=price)
    load = AGENT | {"rate": rate, "end": 40 / rate, "prompt_tokens": prompt, "pause": 5}
    load |= {"documents": 1, "document_tokens": shared} if shared else {}
    given = scenario(load["end"] + PATIENCE, providers, load, endpoints=endpoints)
    return given, [answered(least=1), bill(given, least_bill(price), most=1.1), cached()]


def on_claude(*loads, most=1.1):
    endpoints = {"primary": {"price": PRICE}}
    given = scenario(3600, {"primary": CLAUDE}, *loads, endpoints=endpoints)
    wait = Figure("mean", lambda run: part(run).mean, "{:.1f} s")
    return given, [answered(least=1), bill(given, least_bill(PRICE), most=most), wait]


@day(
    variations=[
        {"turns": 3},
        {"burst": 100, "turns": 10},
        {"burst": 100, "turns": 10, "tools": True},
        {"prompt": 1500, "stream": True},
        {"shared": 10_000, "prompt": 100},
    ]
)
def claude_agents(burst=0, turns=30, prompt=20_000, shared=0, stream=False, tools=False):
    """Agents that write chat completions, and so do not ask for caching, are answered by Claude."""
    load = AGENT | {"prompt_tokens": prompt, "turns": turns, "stream": stream}
    load |= {"documents": 1, "document_tokens": shared} if shared else {}
    load |= {"params": {"tools": [TOOL]}} if tools else {}
    return on_claude(load | ({"burst": burst} if burst else {"rate": 0.05, "end": 600}))


@day(
    variations=[
        {"stream": True},
        {"size": 5000},
        {"questions": 1000, "count": 5, "background": True},
        {"questions": 40},
    ]
)
def one_document(questions=200, size=50_000, count=1, stream=False, background=False):
    """Many questions at once on one long document, on Claude."""
    load = {"burst": questions, "documents": count, "document_tokens": size, "stream": stream}
    return on_claude(load | {"request_class": "background" if background else "foreground"})


@day(variations=[{"rate": 0.002, "calls": 100}, {"rate": 0}, {"turns": 2}])
def unread_writes(rate=1, calls=400, turns=1):
    """Long prompts on Claude that nothing follows, so writing them would only cost more."""
    load = AGENT | {"turns": turns, "turn_tokens": 20_000, "prompt_tokens": 4000}
    load |= {"rate": rate, "end": calls / rate} if rate else {"burst": calls}
    given = scenario(
        load.get("end", 0) + PATIENCE,
        {"primary": CLAUDE},
        load,
        endpoints={"primary": {"price": PRICE}},
    )
    return given, [answered(least=1), bill(given, least_bill(PRICE), most=1.03)]
