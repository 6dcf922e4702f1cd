"""What `within` saves, and whether it is on time, on good and bad days of a batch API.

    python benchmarks/tiers.py                    # 100,000 rows and 12 hours, on every day
    python benchmarks/tiers.py --rows 5000 stall  # the days with that in their name

It runs in virtual time. A bill is by the simulated provider's own count of each tier's tokens, at
half price in a batch or in flex, and is given as a share of the first day's, which has no `within`.
"""

import argparse
import logging
import tempfile
from math import inf
from unittest.mock import patch

import anyio

import seawall
from seawall.lab import Batches, Behaviour, Flex, Provider, SimulatedTransport
from seawall.lab.harness.virtual import run_virtually
from seawall.stores.sql.thread import StoreThread

HOUR = 3600
PRICE = {"input": 1.0, "output": 4.0}
PROMPT = "Say whether this review is for or against the product, and why.\n\n{review}"
USUAL, STALL = Batches(time=HOUR), Batches(time=inf)
# Each has the provider, and how its tiers behave. Nothing of either is declared to Seawall.
DAYS = {
    "no deadline": ("openai", {}),
    "usual": ("openai", {"batches": USUAL, "flex": Flex()}),
    "usual, Anthropic": ("anthropic", {"batches": USUAL}),
    "2% of rows fail": ("anthropic", {"batches": Batches(time=HOUR, fail_share=0.02)}),
    "a fifth fits the queue": ("openai", {"batches": Batches(time=HOUR, queue_tokens=-1)}),
    "slow (9 h)": ("openai", {"batches": Batches(time=9 * HOUR), "flex": Flex()}),
    "slow (9 h), Anthropic": ("anthropic", {"batches": Batches(time=9 * HOUR)}),
    "stall": ("openai", {"batches": STALL, "flex": Flex()}),
    "stall, Anthropic": ("anthropic", {"batches": STALL}),
    "stall, and flex is full": ("openai", {"batches": STALL, "flex": Flex(refuse_share=1)}),
    "stall, and so does cancel": ("anthropic", {"batches": Batches(time=inf, cancel_time=inf)}),
    "down": ("openai", {"batches": Batches(is_down=True), "flex": Flex(refuse_share=0.3)}),
}


async def inline(*arguments):
    work, *rest = arguments[1:] if isinstance(arguments[0], StoreThread) else arguments
    await anyio.lowlevel.checkpoint()
    return work(*rest)


def measure(day: str, count: int) -> tuple[float, str]:
    maker, tiers = DAYS[day]
    if tiers and tiers["batches"].queue_tokens:
        tiers = {"batches": Batches(time=HOUR, queue_tokens=count * 100 // 5)}
    behaviour = Behaviour(like=maker, rpm=1000, first_token=0.5, output_tokens=(20, 80), **tiers)
    provider = Provider(behaviour=behaviour, record=False)
    endpoint = {"base_url": "http://provider/v1", "dialect": maker, "price": PRICE}
    table = ({"review": f"Review {n}. " + "It does the job. " * 19} for n in range(count))

    async def main():
        transport = SimulatedTransport({"provider": provider})
        async with seawall.open_runtime({"endpoints": {"m": endpoint}}, transport=transport) as rt:
            began, within = anyio.current_time(), 12 * HOUR if tiers else None
            rows = await rt.map(
                table, PROMPT, max_tokens=100, within=within, resume=folder, progress=False
            )
            return rows, (anyio.current_time() - began) / HOUR, provider.billed, provider.stored

    # A thread would let the virtual clock run on while it worked.
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(StoreThread, "run", inline),
        patch.object(anyio.to_thread, "run_sync", inline),
    ):
        rows, hours, billed, stored = run_virtually(main, "asyncio", 0)
    costs = {
        tier: (usage.input_tokens * PRICE["input"] + usage.output_tokens * PRICE["output"])
        / (1e6 if tier == "standard" else 2e6)
        for tier, usage in billed.items()
    }
    bill, total = sum(costs.values()), sum(usage.input_tokens for usage in billed.values())
    if abs(rows.cost - bill) > 1e-6 * bill:
        raise SystemExit(f"{day}: the rows say ${rows.cost}, and the provider ${bill}")
    whole = sum(row.status == "whole" for row in rows)
    shares = " | ".join(f"{billed[t].input_tokens / total:.0%}" for t in ("batch", "flex"))
    return bill, f"{hours:.1f} | {whole:,} | {shares} | {len(stored)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rows", type=int, default=100_000)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Day | Bill | Hours | Rows whole | In batches | In flex | Left at the provider |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    ordinary = None
    for day in DAYS:
        if not (ordinary and given.names) or any(name in day for name in given.names):
            bill, figures = measure(day, given.rows)
            ordinary = ordinary or bill
            print(f"| {day} | {bill / ordinary:.0%} | {figures} |", flush=True)
