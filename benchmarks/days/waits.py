"""Days on which a wait may buy nothing, and days on which it does."""

from functools import cache
from math import inf
from random import Random

from benchmarks.days.figures import (
    BATCH,
    CHAT,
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
from seawall import lab


def crowded(share, wait):
    """That share of calls get a 429 from others' load, however few we send."""
    return {"fail_share": share, "fail_status": 429, "fail_retry_after": wait}


def beside_the_sdk(given, which, **target):
    @cache
    def plain(seed):
        return getattr(part(play(given, seed, lab.backoff_client)), which)

    def ratio(run):
        return (getattr(part(run), which) or inf) / plain(run.result.seed)

    return Figure(f"times the SDK's {which}", ratio, "{:.2f}", **target)


@day(
    variations=[
        {"rate": 1},
        {"rate": 40, "share": 0.05, "length": 60},
        {"share": 0.3, "wait": 1},
        {"wait": None},
        {"wait": 10, "deadline": 60},
        {"slowness": 10, "deadline": 200},
    ]
)
def shared_pool(rate=10, share=0.15, wait=3, deadline=20, slowness=1, length=None):
    """Some calls get a 429 from others' load on a shared pool."""
    primary = CHAT | crowded(share, wait) | {"slowness": slowness}
    length = length or max(300, 1000 / rate)
    given = scenario(length, {"primary": primary}, {"rate": rate, "deadline": deadline})
    return given, [answered(least=0.995), beside_the_sdk(given, "p50", most=1.05), calls()]


@day(variations=[{"share": 0.02}, {"share": 0.2}, {"at_once": 1, "size": 300}, {"wait": 10}])
def shared_pool_batch(size=3000, at_once=64, share=0.05, wait=3):
    """A batch, so many at once, of which some get such a 429."""
    primary = CHAT | crowded(share, wait) | {"slots": at_once}
    endpoints = {"primary": {"max_concurrency": at_once}}
    given = scenario(7200, {"primary": primary}, BATCH | {"burst": size}, endpoints=endpoints)
    return given, [answered(least=1), speed(least=0.85), calls()]


@day(
    {},
    {"batch": True},
    variations=[
        {"limit": 1},
        {"limit": 20, "share": 0.05},
        {"times": 1.2},
        {"times": 5},
        {"hint": False, "wait": None},
        {"hint": False, "wait": None, "batch": True},
        {"depth": 30, "batch": True},
    ],
)
def limit_in_a_pool(limit=5, times=2, share=0.15, wait=3, depth=1, hint=True, batch=False):
    """A real limit, with others' 429s on top of it."""
    primary = CHAT | crowded(share, wait) | {"retry_after": hint}
    primary |= {"requests": {"rate": limit, "burst": max(2, depth * limit)}}
    load = BATCH | {"burst": 1500} if batch else {"rate": times * limit, "deadline": 20}
    given = scenario(7200 if batch else 1500 / limit, {"primary": primary}, load)
    used = speed(least=0.8) if batch else attained(least=0.8)
    return given, [used, calls(most=1.2 / (1 - share))]


@day(variations=[{"limit": 2}, {"limit": 8}, {"rate": 2, "limit": 1}, {"window": 20}])
def pool_then_limit(rate=10, limit=5, share=0.15, window=None):
    """Others' 429s have been seen to be no limit, and then a real one begins."""
    real = {"requests": {"rate": limit, "window": window}}
    primary = CHAT | crowded(share, 3) | {"phases": [{"start": 100, "set": real}]}
    given = scenario(400, {"primary": primary}, {"rate": rate, "deadline": 20})

    def sent(run):
        return run.result.calls_in_fault * (1 - share) / (300 * limit)

    return given, [attained(least=0.8), Figure("times the limit sent", sent, "{:.2f}", most=1.2)]


@day(
    variations=[
        {"like": None},
        {"like": "anthropic"},
        {"like": "azure"},
        {"rate": 20},
        {"rate": 5.5},
        {"rate": 4.5},  # which it could nearly all take, so a wait does buy something
        {"rate": 1.6, "capacity": 1},
        {"rate": 40, "capacity": 25},
    ]
)
def provisioned(rate=8, capacity=5, like="openai"):
    """Capacity that is already paid for takes some of the calls, and a fallback the rest."""
    primary = CHAT | {"like": like, "rpm": 60 * capacity, "enforced_over": max(1, 2 / capacity)}
    length = 1500 / capacity
    given = scenario(
        length,
        {"primary": primary, "fallback": CHAT},
        {"rate": rate, "deadline": 30},
        fallback={"fallbacks": {"primary": ["fallback"]}},
    )

    def used(run):
        by_primary = run.result.answered - run.result.endpoints["fallback"].calls
        return by_primary / min(capacity * length, run.result.offered)

    figures = latency("mean", most=2.6), Figure("of the capacity used", used, least=0.95)
    return given, [answered(least=1), *figures, calls()]


@day(
    {},
    variations=[
        {"like": "openai"},
        {"like": "anthropic"},
        {"like": "azure"},
        {"like": "bedrock"},
        {"seconds": 20},
        {"hint": False},
        {"tpm": 1_000_000},
    ],
)
def uneven_batch(like=None, size=600, tpm=200_000, seconds=60, hint=True):
    """A batch with prompts of 100 to 50,000 tokens, into a limit on tokens."""
    limit = {"input_tpm" if like == "anthropic" else "tpm": tpm}
    if like is None:
        limit = {"tokens": {"rate": tpm / 60, "burst": seconds * tpm / 60}}
    primary = CHAT | limit | {"like": like, "retry_after": hint}
    random = Random(0)
    loads = [
        BATCH | {"burst": size // 100, "prompt_tokens": round(100 * 500 ** random.random())}
        for _ in range(100)
    ]
    given = scenario(20_000, {"primary": primary}, *loads)
    return given, [answered(least=1), speed(least=0.9), calls(most=1.1)]
