"""A provider's batches, and an endpoint that is disabled."""

import anyio

from seawall import JobRequest, open_queue
from tests.core.calls.test_disabled_endpoints import switch
from tests.durability.tiers.support import HOUR, at, provider, tiers
from tests.durability.workers.support import working


async def test_a_batch_is_not_sent_or_followed_until_it_is_enabled_again(virtual_time, tmp_path):
    host = provider()
    async with (
        at(host, enabled=False) as runtime,
        open_queue(tmp_path / "jobs.db") as queue,
        working(runtime, queue),
    ):
        rows = {f"row {n}": JobRequest(f"row {n}", within=12 * HOUR) for n in range(30)}
        await queue.submit_many(rows)
        await anyio.sleep(300)
        assert not host.batch_requests
        await switch(runtime, "m", True)
        await anyio.sleep(300)
        await switch(runtime, "m", False)
        assert (sent := len(host.batch_requests))
        await anyio.sleep(HOUR)
        assert len(host.batch_requests) == sent and not host.requests
        await switch(runtime, "m", True)
        await anyio.sleep(HOUR)
        assert (await queue.counts())["succeeded"] == 30
    assert tiers(host) == {"batch": 30}
