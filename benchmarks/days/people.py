"""Days on which people wait behind a backlog, or tasks compete for too little capacity."""

from functools import cache
from math import inf

from benchmarks.days.figures import (
    BATCH,
    CHAT,
    Figure,
    answered,
    day,
    latency,
    part,
    play,
    scenario,
)
from seawall import lab

BATCHING = CHAT | {"like": "vllm", "first_token": 0.02}
# A CPU is busy with one prompt, and writes a few answers at once hardly faster than in turn.
SMALL = BATCHING | {"slots": 4, "per_prompt_token": 0.005, "batch_slowdown": 0.6}
SMALL |= {"output_tokens": 30, "per_output_token": 0.03}


@day(
    variations=[
        {"server": "small", "size": 40, "prompt": 400, "rate": 0.25},
        {"prompt": 1500, "size": 1500},
        {"prompt": 30_000, "size": 100, "rate": 0.3},
        {"rate": 4},
        {"start": 40},
        {"server": "slots", "prompt": 300},
    ]
)
def people_first(server="batching", size=400, prompt=6000, rate=1, start=0):
    """Questions come while a backlog of long prompts fills a server of one's own."""
    primary = {"batching": BATCHING, "small": SMALL, "slots": CHAT | {"slots": 8}}[server]
    backlog = BATCH | {"name": "backlog", "burst": size, "prompt_tokens": prompt}

    @cache
    def alone(seed):
        given = scenario(7200, {"primary": primary}, backlog)
        return play(given, seed, lab.backoff_client).result.finish_time

    questions = {"name": "questions", "rate": rate, "deadline": 30, "start": start, "end": alone(0)}

    @cache
    def idle(seed):
        return part(play(scenario(7200, {"primary": primary}, questions), seed, lab.backoff_client))

    def slower(run):
        return (part(run, "questions").mean or inf) / idle(run.result.seed).mean

    def longer(run):
        return (run.result.finish_time or inf) / alone(run.result.seed)

    return scenario(7200, {"primary": primary}, backlog, questions), [
        answered("questions", least=1),
        Figure("times slower than idle", slower, "{:.1f}", most=inf if server == "small" else 3.6),
        Figure("times the backlog's time", longer, "{:.2f}", most=2),
    ]


@day(
    {"like": "openai"},
    {},
    variations=[
        {"size": 100},
        {"slowness": 30},
        {"prompt": 20_000},
        {"like": "bedrock"},
        {"slows": 8},
    ],
)
def healthy_backlog(like=None, size=2000, prompt=300, slowness=1, slows=1):
    """A provider that could take a whole batch at once, at a known address or an unknown one."""
    primary = CHAT | {"like": like, "slowness": slowness}
    primary |= {"phases": [{"start": 5, "set": {"slowness": slowness * slows}}]}
    given = scenario(7200, {"primary": primary}, BATCH | {"burst": size, "prompt_tokens": prompt})

    def lost(run):
        plain = play(given, run.result.seed, lab.backoff_client).result
        return part(run).mean - plain.mean

    return given, [
        answered(least=1),
        Figure("added to the mean", lost, "{:.1f} s", most=0.1 if like else inf),
    ]


@day({}, {"rate": 1}, variations=[{"slots": 1, "size": 2000}, {"slots": 16, "size": 10_000}])
def autoscaler(slots=4, size=4000, rate=0):
    """A server grows only while it sees a queue, and ours could hide the demand."""
    primary = CHAT | {"slots": slots, "most_slots": 32 * slots}
    questions = [{"name": "questions", "rate": rate, "deadline": 30, "end": 200}] if rate else []
    given = scenario(7200, {"primary": primary}, BATCH | {"burst": size}, *questions)

    def share(run):
        plain = play(given, run.result.seed, lab.backoff_client).result
        return plain.finish_time / (run.result.finish_time or inf)

    figure = Figure("of the speed if all is sent", share, least=0.85)
    return given, [figure, *([answered("questions", least=0.99)] if rate else [])]


@day(
    variations=[
        {"times": 1.3},
        {"times": 5},
        {"turns": 3},
        {"turns": 30},
        {"limit": 2},
        {"deadline": 60},
        {"hints": True},
    ]
)
def long_tasks(turns=10, times=2, limit=10, deadline=15, hints=False):
    """Tasks of many turns come faster than a rate limit can serve them."""
    end = 100 * turns * max(1, deadline / 15)
    primary = CHAT | {"like": "openai", "rpm": 60 * limit, "enforced_over": 1}
    load = {"rate": times * limit / turns, "end": end, "deadline": deadline, "hints": hints}
    load |= {"turns": turns, "prompt_tokens": 200, "turn_tokens": 100}

    def attained(run):
        """The limit could have been in use until the last task had ended, at 3 s a turn."""
        return run.result.tasks_finished / (limit * (end + 3 * turns) / turns)

    return scenario(end + turns * (deadline + 1), {"primary": primary}, load), [
        Figure("of the attainable tasks", attained, least=0.92),
        Figure(
            "of paid turns wasted", lambda run: run.result.wasted / run.result.answered, most=0.08
        ),
        latency("mean"),
    ]


@day({}, {"background": True}, variations=[{"agents": 20}, {"agents": 60}, {"share": 0.4}])
def endless_agents(agents=35, share=0.1, background=False):
    """Agents that never finish could use all of a rate limit, and newcomers come too."""
    primary = CHAT | {"like": "openai", "rpm": 300, "enforced_over": 1}
    kind = {"request_class": "background"} if background else {"deadline": 15}
    loop = {"name": "agents", "burst": agents, "turns": 200, "turn_tokens": 10, "hints": False}
    newcomers = {"name": "newcomers", "rate": 5 * share, "start": 30, "end": 330}
    given = scenario(400, {"primary": primary}, loop | kind, newcomers | kind)
    return given, [answered("newcomers", least=0.95), latency("p95", "newcomers")]
