"""Bad days in virtual time, most with a target, through Seawall and the SDK's retries.

    python -m benchmarks.days [NAME ...] [--seeds 3] [--variations] [--retries 2 10]
    python -m benchmarks.days --trace FILE.csv [--speed 2] [--room 0.5 1 3]

A figure is the mean of the seeds, and a target is met only if it is on every seed. `sdk-2` retries
twice, as the openai SDK does. Only `many-replicas` depends on the machine.
"""

import argparse
import logging
import time
from functools import partial
from itertools import product
from statistics import fmean

from benchmarks.days.figures import DAYS, play
from benchmarks.days.overload import replay
from seawall import ValidationError, lab


def show(name, build, arguments, seeds, clients):
    """Print one day's figures, and say whether Seawall met every target."""
    began = time.process_time()
    given, figures, *trouble = build(**arguments)
    runs = {
        name: [play(given, seed, each, *trouble) for seed in seeds]
        for name, each in clients.items()
    }
    said = "".join(f" {key}={value}" for key, value in arguments.items())
    lines, met = [], True
    for figure in figures:
        values = {client: [figure.of(run) for run in each] for client, each in runs.items()}
        verdict = figure.verdict(values["seawall"])
        met &= "MISSED" not in verdict
        means = "".join(f"{figure.show(fmean(each)):>10}" for each in values.values())
        lines.append(f"  {figure.name:<24}{means}   {verdict}".rstrip())
    print(f"\n{name}{said}: {build.__doc__} [{time.process_time() - began:.1f} s of CPU]")
    print(" " * 26 + "".join(f"{client:>10}" for client in clients), *lines, sep="\n", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(DAYS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--variations", action="store_true", help="add other rates and sizes")
    parser.add_argument(
        "--retries", type=int, nargs="*", default=[2], help="the SDK's; give none to leave it out"
    )
    parser.add_argument("--trace", help="replay this CSV file against each provider")
    parser.add_argument("--speed", type=float, default=1, help="of the trace")
    parser.add_argument(
        "--room", type=float, nargs="+", default=[1.5], help="limits, over the trace's mean use"
    )
    providers = ["openai", "azure", "anthropic", "bedrock", "vllm"]
    parser.add_argument("--like", nargs="+", choices=providers, default=providers)
    options = parser.parse_args()
    if unknown := set(options.names) - DAYS.keys():
        parser.error(f"no day is named {min(unknown)}; they are {', '.join(DAYS)}")
    if options.seeds < 1 or min(options.speed, *options.room) <= 0:
        parser.error("--seeds, --speed and --room must be more than 0")
    chosen = []
    for name in options.names or (() if options.trace else DAYS):
        build, cases, variations = DAYS[name]
        chosen += [(name, build, each) for each in (*cases, *variations * options.variations)]
    trace = {"path": options.trace, "pace": options.speed}
    for like, room in product(options.like, options.room) if options.trace else ():
        chosen.append(("trace", replay, trace | {"like": like, "room": room}))
    logging.disable(logging.WARNING)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    clients = {"seawall": lab.seawall_client}
    clients |= {f"sdk-{n}": partial(lab.backoff_client, retries=n) for n in options.retries}
    try:
        met = [show(*each, seeds, clients) for each in chosen]
    except ValidationError as error:
        parser.error(str(error))
    print(f"\n{sum(met)} of {len(met)} met every target.")


if __name__ == "__main__":
    main()
