"""A limit on open calls that was learned from short ones does not strand long ones."""

import anyio
import pytest

from seawall.lab import Answer, Provider
from tests.support import read, running, together


@pytest.mark.parametrize(("streams", "within"), [(True, 12), (False, 70)])
async def test_a_learned_limit_lapses_though_no_call_ends(virtual_time, streams, within):
    def step(request):
        if request.prompt == "long":
            return Answer(["word"] * 400, delay=0.1, chunk_delay=0.5)
        return Answer("ok", delay=0.1 * max(1, runtime.statistics()["a"].in_flight / 2))

    async def short_calls():
        for _ in range(10):
            await runtime.generate("short")

    def long_call():
        options = {"request_class": "background", "timeout": 3000}
        if streams:
            return read(runtime.stream("long", **options))
        return runtime.generate("long", **options)

    async with running({"a": Provider(default=step)}, endpoints={"a": {"hosted": True}}) as runtime:
        await together(40, short_calls, every=0.02)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(together, 100, long_call)
            await anyio.sleep(2)
            assert runtime.statistics()["a"].queued > 40
            await anyio.sleep(within)
            assert runtime.statistics()["a"].queued == 0
            assert runtime.statistics()["a"].in_flight >= 100
            tasks.cancel_scope.cancel()
