"""Reading a job's steps, retrying it from one, cancelling it, and testing it."""

import asyncio
import json

import anyio
import pytest

import seawall
from seawall import receive, step
from seawall.lab import Answer
from tests.cli.commands import SEAWALL, start
from tests.durability.workers.support import tool_turns, until
from tests.durability.workflows.support import bench, effects, trial


def command(folder, *arguments):
    with start(folder, *SEAWALL, "jobs", *arguments, "--store", "jobs.db") as process:
        return process.communicate()[0].decode()


@pytest.mark.slow
async def test_steps_are_kept_whole_until_the_job_is_pruned(store, tmp_path):
    async def walk(n: int) -> str:
        return "ok"

    async def flow(job):
        with seawall.step_key("order 7"):
            await step(str.__mul__, "x", 5000)
        with pytest.raises(ZeroDivisionError):
            await step(divmod, 1, 0)
        await seawall.create_agent(b.runtime, tools=[seawall.Tool(walk, "step")]).generate("go")
        await receive()

    async with bench(store, tool_turns(1)) as b, b.work(flow):
        await b.queue.send("j", {"$": 1})
        await b.text()
        steps = await b.queue.steps("j")
        if "://" not in store:
            shown = json.loads(
                await anyio.to_thread.run_sync(command, tmp_path, "show", "j", "--json")
            )
            assert [each["value"] for each in shown["steps"]] == [each.value for each in steps]
        await b.queue.prune(0)
        assert await b.queue.store.steps("j") == {}
    whats = ["step str.__mul__", "step divmod", "agent", "turn", "tool", "turn", "receive"]
    assert [(each.number, each.what) for each in steps] == [*enumerate(whats)]
    assert (steps[0].value, steps[0].key, steps[6].value) == ("x" * 5000, "order 7", {"$": 1})
    assert steps[1].state == "failed" and "ZeroDivisionError" in steps[1].error["type"]
    assert steps[0].began <= steps[0].ended <= steps[1].began


async def test_a_retry_from_a_step_asks_again_and_gives_messages_back(store):
    done, do = effects()

    async def flow(job):
        await step(do, "before")
        reply = await b.runtime.generate("A number?")
        first = await receive()
        child = await seawall.job_result(await seawall.start_job("child"))
        return [int(reply.text), first, child.text, await receive()]

    async with bench(store, Answer("7")) as b, b.work(flow, max_attempts=1):
        b.provider.script.extend([Answer("seven"), Answer("once")])
        for message in "ab":
            await b.queue.send("j", message)
        await b.reaches("dead")
        for bad in -1, 5, "1":
            with pytest.raises(seawall.ValidationError, match="steps are 0 to 4"):
                await b.queue.retry("j", from_step=bad)
        assert await b.queue.retry("j", from_step=1)
        assert await b.text() == '[7,"a","once","b"]'
        assert not await b.queue.retry("j", from_step=1)
    assert done == ["before"] and len(b.provider.requests) == 3


@pytest.mark.only_on("asyncio")
async def test_the_commands_cancel_and_retry_from_a_step(path):
    async def flow(job):
        await step(str.upper, "\x1b[2Jone")
        await receive()

    async def jobs(*arguments):
        return await anyio.to_thread.run_sync(command, path.parent, *arguments)

    async with bench(path) as b:
        async with b.work(flow):
            await b.reaches("waiting")
        shown = await jobs("show", "j")
        assert "0  flow:0  step str.upper gave" in shown and "\x1b" not in shown
        assert "1  flow:1  receive is unfinished" in shown
        assert await jobs("cancel", "j", "--children", "--no-clean-up") == "cancelled 1\n"
        assert await jobs("retry", "j", "--from-step", "1") == "retried 1\n"
        assert [each.name for each in await b.queue.steps("j")] == ["flow:0"]


@pytest.mark.parametrize("is_workflow", [False, True])
async def test_a_retry_can_start_from_an_agents_turn(path, is_workflow):
    done = []

    async def walk(n: int) -> str:
        done.append(n)
        return "ok"

    async def flow(job):
        return str(int((await agent.generate("go")).text))

    async with bench(path, tool_turns(1)) as b:
        agent = seawall.create_agent(b.runtime, tools=[seawall.Tool(walk, "step")])
        strict = seawall.create_agent(
            b.runtime, tools=[seawall.Tool(walk, "step")], output=int, max_answer_attempts=1
        )
        async with b.work(flow, {} if is_workflow else {"flow": strict}, max_attempts=1):
            await b.reaches("dead")
            b.provider.default = Answer("7")
            await b.queue.retry("j", from_step=(await b.queue.steps("j"))[-1].number)
            assert await b.text() == "7"
    assert done == [0] and len(b.provider.requests) == 3


def renting(do, hold):
    async def rent(name):
        await step(do, f"create {name}")
        try:
            await hold(name)
            await step(do, f"use {name}")
        finally:
            await step(do, f"stop {name}")
            await step(do, f"delete {name}")

    return rent


HOLDS = {
    "waiting": lambda name: receive(topic=name),
    "running": lambda name: step(anyio.sleep, 100 + ord(name)),
    "outside a step": lambda name: anyio.sleep(100),
}


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("how", ["alone", "group", "gather", "asyncio group", "stray"])
@pytest.mark.slow
async def test_a_cancelled_workflow_cleans_up(loop, hold, how):
    done, do = effects()
    rent, names = renting(do, HOLDS[hold]), "a" if how == "alone" else "ab"
    if loop == "trio" and how not in ("alone", "group"):
        pytest.skip("asyncio's own")

    async def flow(job):
        if how == "alone":
            await rent("a")
        elif how == "gather":
            await asyncio.gather(rent("a"), rent("b"))
        elif how == "stray":
            other = asyncio.create_task(rent("b"))
            await rent("a")
            await other
        elif how == "group":
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(rent, "a")
                tasks.start_soon(rent, "b")
        else:
            async with asyncio.TaskGroup() as tasks:
                [tasks.create_task(rent(name)) for name in names]

    async with trial(flow, lease=0.4) as b:
        await until(lambda: len(done) == len(names))
        await (b.queue.skip() if hold == "waiting" else anyio.sleep(0.1))
        assert await b.queue.cancel("j") and await b.queue.cancel("j")
        with pytest.raises(seawall.JobError, match="is cancelled"):
            await b.queue.result("j")
    assert sorted(done) == [
        f"{verb} {name}" for verb in ("create", "delete", "stop") for name in names
    ]


async def test_a_cleanup_may_wait_and_fail_and_a_retry_must_start_before_it(store):
    (done, do), tries = effects(), []

    async def delete():
        tries.append(1)
        if len(tries) == 1:
            raise OSError("down")

    async def flow(job):
        await step(do, "create")
        try:
            return await receive()
        except anyio.get_cancelled_exc_class():
            await step(do, await receive(topic="sure"))
            await step(delete)
            raise

    async def is_asking():
        return [wait.topic for wait in (await b.queue.get("j")).waiting_for] == ["sure"]

    async with bench(store) as b, b.work(flow):
        await b.reaches("waiting")
        await b.queue.cancel("j")
        await until(is_asking)
        await b.queue.send("j", "yes", topic="sure")
        await b.reaches("cancelled")
        with pytest.raises(seawall.ValidationError, match="has cleaned up, from step 2"):
            await b.queue.retry("j")
        await b.queue.retry("j", from_step=0)
        await b.queue.send("j", "end")
        assert await b.text() == "end"
    assert done == ["create", "yes", "create"] and len(tries) == 2


@pytest.mark.parametrize("clean_up", [False, True])
async def test_a_cancelled_workflow_that_undid_nothing_can_be_retried(clean_up):
    done, do = effects()

    async def flow(job):
        await step(do, "once")
        return await receive()

    async with trial(flow) as b:
        await b.queue.skip()
        await b.queue.cancel("j", clean_up=clean_up)
        if clean_up:
            await b.queue.skip()
        assert (await b.queue.get("j")).state == "cancelled"
        assert await b.queue.retry("j") and await b.reply("end") == "end"
    assert done == ["once"]


@pytest.mark.parametrize("children", [False, True])
async def test_a_cancel_can_take_the_children_along(children):
    done, do = effects()

    async def flow(job):
        if job.depth < 2:
            await seawall.start_job("go", agent="flow")
        try:
            await receive()
        finally:
            await step(do, job.depth)

    async with trial(flow) as b:
        await b.queue.submit("go", id=f"j/{0:016}", agent="flow")
        await b.queue.skip()
        await b.queue.cancel("j", children=children)
        await b.queue.skip()
        assert (await b.queue.counts())["waiting"] == (3 if children else 5)
    assert sorted(done) == ([0, 1, 2] if children else [0])


async def test_a_test_queue_lets_days_pass_at_once():
    done, do = effects()

    async def flow(job):
        for day in range(30):
            try:
                return await receive(timeout=86_400)
            except TimeoutError:
                await step(do, day)
        return "nobody came"

    async with trial(flow) as b:
        await b.queue.skip(2.5 * 86_400)
        assert done == [0, 1]
        assert await b.reply("here") == "here"
        assert (
            await b.queue.result(await b.queue.submit("go", agent="flow"))
        ).text == "nobody came"
        with pytest.raises(seawall.ValidationError, match="number of seconds"):
            await b.queue.skip(-1)
    assert len(done) == 32


async def test_a_test_queue_names_a_job_that_its_worker_cannot_run():
    async def flow(job):
        return "done"

    async with trial(flow) as b:
        with pytest.raises(seawall.ValidationError, match="unknown agent 'flwo'"):
            await b.queue.result(await b.queue.submit("go", agent="flwo"))


async def test_a_jobs_error_says_what_failed_inside_a_task_group():
    async def decline():
        raise LookupError("no such card")

    async def flow(job):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(seawall.step, decline)

    async with trial(flow) as b:
        assert (await b.death()).message == "LookupError: no such card"


async def test_a_stream_that_was_left_shows_the_text_that_had_come():
    async def flow(job):
        async with b.runtime.stream("Hi") as stream:
            return (await anext(stream)).text

    async with trial(flow, lambda request: Answer(["One", "Two"])) as b:
        assert (await b.queue.result("j")).text == "One"
        [step] = await b.queue.steps("j")
    assert step.value["text"].startswith("One") and step.value["reply"] is None
