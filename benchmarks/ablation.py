"""What each mechanism of the core is worth: a day that misses it, with it and without.

    python -m benchmarks.ablation [NAME ...] [--seeds 3] [--jobs 2]

The mechanisms are the fields of `Tuning`. To see what one does on every day of the sweep, give its
name to `python -m benchmarks.sweep --without`.
"""

import argparse
import logging
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean

from benchmarks import days, sweep
from seawall.lab import run_scenario, seawall_client
from seawall_machines.tuning import Tuning


def swept(kind, figure, client, seed):
    """A kind of trouble in the sweep, as the mean of its shapes."""
    values = []
    for shape in sweep.SHAPES:
        scenario, troubled = sweep.scenario_of(kind, *shape, wide=False)
        result = run_scenario(scenario, seed=seed, client=troubled(client), loop="asyncio")
        share, calls = sweep.share_of(scenario, result), result.calls_per_answer or float("inf")
        values.append({"share": share, "calls an answer": calls}[figure])
    return fmean(values)


def lived(name, arguments, figure, client, seed):
    scenario, figures, *trouble = days.DAYS[name][0](**arguments)
    (chosen,) = (each for each in figures if each.name == figure)
    return chosen.of(days.play(scenario, seed, client, *trouble))


def kind(name, figure="share"):
    shape = {"share": "{:.0%}", "calls an answer": "{:.2f}"}[figure]
    return f"Sweep: {name}", figure, shape, partial(swept, name, figure)


def day(name, figure, **arguments):
    (shape,) = (each.shape for each in days.DAYS[name][0](**arguments)[1] if each.name == figure)
    return f"Day: {name}", figure, shape, partial(lived, name, arguments, figure)


TRIALS = {
    "singling_out": kind("batch, poisoned 500s"),
    "extra_tries": day("overloaded", "fault answered"),
    "slow_start": kind("batch", "calls an answer"),
    "learned_rate": kind("bucket", "calls an answer"),
    "advertised_limits": kind("batch, openai", "calls an answer"),
    "checked_headers": kind("batch, openai", "calls an answer"),
    "reserved_output": kind("batch, bedrock"),
    "noise": day("shared-pool", "answered"),
    "open_call_cap": kind("concurrency 429s", "calls an answer"),
    "learned_concurrency": kind("vllm"),
    "collapse": day("batching", "of the attainable", slots=256),
    "checked_cuts": day("slowdown", "answered"),
    "early_cuts": day("batching", "of the attainable", slots=32),
    "lapsing": day("long-after-short", "long p95"),
    "mixed_priorities": day("queued-flood", "foreground p50"),
    "backlog_window": day("people-first", "questions answered"),
    "begun_first": day("long-tasks", "of paid turns wasted"),
    "warming": day("one-document", "times the least bill"),
    "working_set": day("crowded-agents", "of the best fixed number"),
    "affinity": day("conversations", "of the speed with sessions"),
    "spreading": day("hot-prefix", "on the busiest replica", hosted=True),
    "cache_marks": day("claude-agents", "times the least bill"),
    "guessed_deadlines": kind("cancelling, bucket"),
    "newest_when_late": kind("bucket"),
    "newest_when_stuck": kind("batch, poisoned 500s"),
    "passing": day("cached-agents", "of the attainable", declared=True),
    "reserve": day("shared-limit", "foreground p95", declared=True, share=0.05),
    "standing_queues": day("provisioned", "mean"),
    "circuit": day("outage", "of the load sent"),
    "tolerance": day("overloaded", "fault p50"),
    "relapses": day("flapping", "calls an answer"),
    "retry_budget": day("retry-storm", "times the load"),
    "hedges": day("lost-calls", "answered"),
    "hedge_budget": day("uneven-answers", "times the tokens", tail=2),
    "uneven_waits": day("uneven-answers", "times the tokens"),
    "rescue_credit": day("lost-calls", "p99"),
    "outage_hedges": day("cold-hang", "early mean"),
    "probe_hedges": day("cold-hang", "later p99"),
    "stream_stalls": day("stalled-streams", "median silence"),
    "doubted_repeats": day("rejected-request", "burst p95"),
    "quick_climb": kind("other clients"),
    "cache_estimates": day("cached-agents", "of the attainable", declared=True),
    "stalls": day("quiet-hang", "fault p50", every=0.5, calls=100, hedge_after=60),
    "replica_speed": day("slow-replica", "mean"),
}


def measure(name, is_on, seed):
    logging.disable(logging.WARNING)
    return TRIALS[name][3](partial(seawall_client, tuning=Tuning(**{name: is_on})), seed)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TRIALS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="processes to run in")
    options = parser.parse_args()
    if unknown := set(options.names) - TRIALS.keys():
        parser.error(f"no mechanism is named {min(unknown)}")
    print("| Mechanism | Missed on | Figure | With | Without |\n|---|---|---|--:|--:|")
    with ProcessPoolExecutor(options.jobs) as pool:
        for name in options.names or Tuning.__struct_fields__:
            where, figure, shape, _ = TRIALS[name]
            runs = [
                pool.map(partial(measure, name, on), range(options.seeds)) for on in (True, False)
            ]
            means = " | ".join(shape.format(fmean(each)) for each in runs)
            print(f"| `{name}` | {where} | {figure} | {means} |", flush=True)


if __name__ == "__main__":
    main()
