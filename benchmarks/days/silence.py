"""Days of hangs, long answers and endpoints that come and go."""

from contextlib import asynccontextmanager
from math import inf

from benchmarks.days.figures import (
    BATCH,
    CHAT,
    PATIENCE,
    Figure,
    answered,
    calls,
    day,
    latency,
    scenario,
    speed,
)
from benchmarks.troubles import poisoning

HOURS = 20_000  # in which every attempt can run into its endpoint's timeout
UNEVEN = CHAT | {"like": "openai", "output_tokens": 250, "finishes_abandoned": True}


def pair(duration, primary, fallback, *loads):
    """A primary, and its fallback unless that is None."""
    if not fallback:
        return scenario(duration, {"primary": primary}, *loads)
    providers, fallbacks = {"primary": primary, "fallback": fallback}, {"primary": ["fallback"]}
    return scenario(duration, providers, *loads, fallback={"fallbacks": fallbacks})


def tokens(**target):
    def paid(run):
        return run.result.tokens / run.result.tokens_answered if run.result.answered else inf

    return Figure("times the tokens", paid, "{:.3f}", **target)


def lost(**target):
    return Figure("lost", lambda run: run.result.offered - run.result.answered, "{:.1f}", **target)


@day(variations=[{"stream": True}, {"size": 20}, {"size": 200}, {"max_tokens": 16_000}])
def first_call_hangs(size=1, stream=False, max_tokens=None):
    """A process's first background call hangs, beside a healthy fallback."""
    load = BATCH | {"burst": size, "stream": stream, "max_tokens": max_tokens}
    given = pair(HOURS, CHAT | {"hang_share": 1}, CHAT, load)
    return given, [lost(most=0), latency("p99", most=900), calls()]


@day(
    variations=[
        {"minutes": 8},
        {"minutes": 50},
        {"size": 20},
        {"fallback": False},
        {"max_tokens": 64_000},
    ]
)
def first_call_is_long(minutes=25, size=1, fallback=True, max_tokens=None):
    """A process's first background call is honest, and takes very long wherever it goes."""
    slow = CHAT | {"tail": 0, "noise": 0, "per_output_token": 0.04, "finishes_abandoned": True}
    slow["output_tokens"] = round(minutes * 60 / 0.04)
    given = pair(HOURS, slow, fallback and slow, BATCH | {"burst": size, "max_tokens": max_tokens})
    return given, [lost(most=0), calls(most=1 + 1 / size), tokens()]


@day(
    variations=[
        {"tail": 1.1},
        {"tail": 2},
        {"rate": 0.1},
        {"rate": 10},
        {"fallback": False},
        {"request_class": "background"},
    ]
)
def uneven_answers(tail=1.5, rate=1, fallback=True, request_class="foreground"):
    """Answers of very uneven length, on a healthy endpoint that bills a cancelled one in full."""
    healthy = UNEVEN | {"tail": tail}
    load = {"rate": rate, "end": 2000 / rate, "max_tokens": 32_000, "request_class": request_class}
    given = pair(load["end"] + PATIENCE, healthy, fallback and healthy, load)
    return given, [answered(), tokens(most=1.05)]


@day(
    variations=[
        {"tail": 1.1},
        {"tail": 2},
        {"share": 0.002},
        {"rate": 0.1},
        {"request_class": "background"},
    ]
)
def uneven_hangs(tail=1.5, share=0.02, rate=1, request_class="foreground"):
    """Among answers of very uneven length, a few calls never return."""
    primary = UNEVEN | {"tail": tail, "hang_share": share}
    load = {"rate": rate, "end": 1500 / rate, "max_tokens": 16_000, "request_class": request_class}
    given = pair(load["end"] + HOURS, primary, None, load)
    return given, [answered(least=0.999), latency("mean"), latency("p99"), tokens()]


@day(variations=[{"like": "openai"}, {"share": 0.5}, {"rpm": 120}, {"hint": False}])
def shed_batch(share=0.3, rpm=600, like="anthropic", hint=True):
    """A batch of 3,000 into a rate limit, while some calls get a 529."""
    primary = CHAT | {"like": like, "rpm": rpm, "enforced_over": 1, "retry_after": hint}
    primary |= {"fail_share": share, "fail_status": 529}
    return pair(7200, primary, None, BATCH | {"burst": 3000}), [lost(most=0), speed(), calls()]


@day(variations=[{"status": 500}, {"share": 0}, {"wait": 2}])
def doomed_request(share=0.3, status=529, wait=None):
    """One request always fails, beside a batch into a rate limit in which others get a 529."""
    primary = CHAT | {"like": "anthropic", "rpm": 120, "enforced_over": 1}
    primary |= {"fail_share": share, "fail_status": 529}
    poison, sent = poisoning(status, first=1, wait=wait), []

    def counted(client):
        @asynccontextmanager
        async def wrapped(stage):
            async with poison(client)(stage) as send:
                sent.append(stage.transport)
                yield send

        return wrapped

    given = pair(7200, primary, None, BATCH | {"burst": 600})
    tries = Figure("its tries", lambda run: sent.pop(0).refused, "{:.0f}", most=25)
    return given, [lost(most=0), tries], counted


def outages(down, every):
    """Twenty of them, each at the end of its period."""
    ends = [number * every for number in range(1, 21)]
    return [{"start": end - down, "end": end, "set": {"fail_share": 1}} for end in ends]


@day(
    variations=[
        {"rate": 1},
        {"rate": 5},
        {"fallback": True},
        {"down": 3, "every": 10},
        {"down": 30, "every": 60},
    ]
)
def flapping(rate=2, down=8, every=20, fallback=False):
    """An endpoint is down for some seconds, again and again."""
    load = {"rate": rate, "end": 20 * every}
    primary = CHAT | {"phases": outages(down, every)}
    given = pair(load["end"] + PATIENCE, primary, fallback and CHAT, load)
    return given, [answered(least=0.995), calls(most=1.15), latency("mean"), latency("p99")]


@day(variations=[{"last": 8}, {"last": 60}, {"rate": 10}, {"down": 30, "every": 60}])
def flapping_ends(rate=2, down=8, every=20, last=1.5):
    """An endpoint has come and gone for a while, and its last outage is of another length."""
    start = 21 * every - down
    final = {"start": start, "end": start + last, "set": {"fail_share": 1}}
    primary = CHAT | {"phases": [*outages(down, every), final]}
    end = start + last
    after = {"name": "after", "burst": 5, "start": end}
    given = pair(end + PATIENCE, primary, None, {"rate": rate, "end": end + 30}, after)
    usual = 3.9  # the p95 of CHAT's answers, with no wait
    return given, [answered("after", least=1), latency("p50", "after", most=6 + usual)]


@day(variations=[{"share": 0.3}, {"rate": 10}, {"share": 0.01, "rate": 10}])
def flaky_after_outage(rate=2, share=0.1):
    """After an outage, an endpoint is well for a moment, and then fails some calls at random."""
    phases = [{"start": 20, "end": 40, "set": {"fail_share": 1}}]
    phases += [{"start": 60, "set": {"fail_share": share}}]
    loads = {"rate": rate, "end": 60}, {"name": "later", "rate": rate, "start": 60, "end": 180}
    given = pair(180 + PATIENCE, CHAT | {"phases": phases}, None, *loads)
    return given, [answered("later", least=1), latency("mean", "later"), latency("p99", "later")]
