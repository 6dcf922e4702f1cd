"""A limit group's and a tenant's limits, over several runtimes on one real server."""

from contextlib import asynccontextmanager

import anyio
import pytest

import seawall
from seawall.lab import Answer, Fail, Provider, SimulatedTransport
from tests.support import config_for, outcome, together

pytestmark = pytest.mark.slow

GROUP = {"a": {"limit_group": "org"}, "b": {"limit_group": "org"}}


@asynccontextmanager
async def two(url, providers, **sections):
    config = config_for("ab", fallback={"fallbacks": {}}, **sections)
    options = {"transport": SimulatedTransport(providers), "store": url}
    async with (
        seawall.open_runtime(config, **options) as first,
        seawall.open_runtime(config, **options) as second,
    ):
        yield first, second


@pytest.mark.parametrize(
    "sections",
    [
        {"tenants": {"acme": {"requests_per_minute": 5}}},
        {"endpoints": GROUP, "limit_groups": {"org": {"requests_per_minute": 5}}},
        {
            "endpoints": {name: each | {"max_concurrency": 1} for name, each in GROUP.items()},
            "limit_groups": {"org": {"requests_per_minute": 5}},
        },
    ],
)
async def test_a_limit_holds_across_endpoints_and_processes(url, sections):
    providers = {name: Provider(default=Answer("ok", delay=0.02)) for name in "ab"}
    async with two(url, providers, **sections) as runtimes:
        calls = iter([(each, model) for each in runtimes for model in "ab"] * 3)

        def call():
            runtime, model = next(calls)
            return runtime.generate("Hi", model=model, tenant="acme", timeout=2)

        results = await together(12, call)
    assert sum(isinstance(each, seawall.Reply) for each in results) == 5
    assert sum(len(each.requests) for each in providers.values()) == 5


async def test_a_pause_reaches_the_rest_of_the_group_in_another_process(url):
    providers = {"a": Provider(Fail(429, retry_after=50)), "b": Provider()}
    async with two(url, providers, endpoints=GROUP) as (first, second):
        await outcome(first.generate("Hi", model="a", timeout=5))
        with anyio.fail_after(20):
            while second.statistics()["b"].new_request_wait < 20:
                await anyio.sleep(0.01)
