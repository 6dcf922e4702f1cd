"""What a workflow has finished is never done again, and changed code is found out."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from http import HTTPStatus
from uuid import UUID

import anyio
import pydantic
import pytest

import seawall
from seawall import receive, step
from seawall.lab import Answer, Fail
from tests.durability.workers.support import tool_turns, until
from tests.durability.workflows.support import bench, effects, trial


@dataclass
class Receipt:
    cents: int


class Card(pydantic.BaseModel):
    digits: str


class Declined(Exception):
    def __init__(self, *, reason):
        super().__init__(f"declined: {reason}")
        self.reason = reason


async def test_calls_streams_and_steps_are_replayed_as_they_were(store):
    seen, keys = [], []

    def charge(cents):
        keys.append(seawall.idempotency_key())
        return Receipt(cents)

    async def cards(job) -> list[Card]:
        return [Card(digits="42")]

    async def operation(endpoint):
        keys.append(endpoint.name)
        return Card(digits="7")

    async def flow(job):
        reply = await b.runtime.generate(job.request.prompt)
        async with b.runtime.stream("more") as stream:
            pieces = [(delta.text, await step(len, delta.text)) async for delta in stream]
        made = [await step(charge, 7), await step(charge, 7), await step(cards, job)]
        assert stream.request_id == stream.reply.request_id != ""
        seen.append((reply, pieces, stream.reply, await b.runtime.call(operation), made))
        return {"said": await receive()}

    async with bench(store) as b, b.work(flow):
        before = await b.reaches("waiting")
        await b.queue.send("j", "yes")
        job = await b.reaches("succeeded")
    assert job.result.text == '{"said":"yes"}'
    assert seen[0] == seen[1] and len(b.provider.requests) == 2
    reply, pieces, streamed, called, made = seen[1]
    assert (reply.text, "".join(text for text, _ in pieces)) == ("go #0", "more #1")
    assert (called, made) == (Card(digits="7"), [Receipt(7), Receipt(7), [Card(digits="42")]])
    assert len(keys) == len(set(keys)) == 3
    assert job.result.usage == before.usage == reply.usage + streamed.usage


@pytest.mark.parametrize("in_a_step", [False, True])
async def test_an_interrupted_agent_goes_on_from_its_last_tool(path, in_a_step):
    calls = []

    async def walk(n: int) -> str:
        calls.append((n, seawall.idempotency_key()))
        if len(calls) == 2:
            await anyio.sleep_forever()
        return "ok"

    async def ask():
        agent = seawall.create_agent(b.runtime, tools=[seawall.Tool(walk, name="step")])
        return (await agent.generate("walk")).text

    async def flow(job):
        return await (step(ask) if in_a_step else ask()) + await receive()

    async with bench(path, tool_turns(3)) as b:
        async with b.work(flow):
            await until(lambda: len(calls) == 2)
        async with b.work(flow):
            await b.reaches("waiting")
            await b.queue.send("j", "!")
            assert await b.text() == "done!"
    assert [n for n, _ in calls] == [0, 1, 1, 2] and calls[1] == calls[2]
    assert len(b.provider.requests) == 4


@pytest.mark.parametrize(
    "change", ["argument", "function", "inserted", "removed", "concurrent", "model"]
)
async def test_changed_code_stops_the_job_before_it_acts_and_can_be_restored(path, change):
    done, do = effects()

    async def other(name):
        done.append(name)

    async def old(job):
        await step(do, "a")
        await b.runtime.generate("one")
        return await receive()

    async def new(job):
        try:
            if change == "inserted":
                await step(do, "first")
            if change == "concurrent":
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(step, do, "a")
            await step(other if change == "function" else do, "b" if change == "argument" else "a")
            if change != "removed":
                await b.runtime.generate("one", model="a" if change == "model" else None)
        except Exception:
            await step(do, "caught")
        return "wrong"

    async with bench(path) as b:
        async with b.work(old):
            await b.reaches("waiting")
        await b.queue.send("j", "right")
        async with b.work(new):
            error = (await b.reaches("dead")).errors[-1]
        named = {
            "argument": "0 was 'step do', and now the code asks for it with a change in its arg",
            "function": "flow:0 was 'step do', and now the code asks for 'step other'",
            "inserted": "0 was 'step do', and now the code asks for it with a change in its arg",
            "removed": "flow:1 was 'generate', and now the code does not reach it",
            "concurrent": "flow:1 was 'generate', and now the code asks for 'step do'",
            "model": "1 was 'generate', and now the code asks for it with a change in its model",
        }[change]
        assert error.code == "WORKFLOW_CHANGED" and named in error.message
        await b.queue.retry("j")
        async with b.work(old):
            assert await b.text() == "right"
    assert done == ["a"] and len(b.provider.requests) == 1


async def test_an_agents_stream_is_replayed(path):
    (done, do), texts = effects(), []

    async def flow(job):
        async with seawall.create_agent(b.runtime).stream("go") as run:
            async for _ in run:
                pass
        texts.append(run.result.text)
        await step(do, "after")
        await receive()

    async with bench(path) as b, b.work(flow):
        await b.reaches("waiting")
        await b.queue.send("j", "on")
        await b.text()
    assert texts == ["go #0"] * 2 and done == ["after"] and len(b.provider.requests) == 1


async def test_embeddings_are_replayed(path):
    seen = []

    async def flow(job):
        seen.append((await b.runtime.embed(["one", "two"])).tolist())
        await receive()

    async with bench(path, Answer()) as b, b.work(flow):
        await b.reaches("waiting")
        await b.queue.send("j", "on")
        await b.text()
    assert seen[0] == seen[1] and len(seen[0]) == 2 and len(b.provider.requests) == 1


async def test_an_error_that_was_handled_is_raised_again(path):
    tries, caught = [], []

    async def pay():
        tries.append(1)
        raise Declined(reason="funds")

    async def flow(job):
        try:
            await step(pay)
        except Declined as error:
            caught.append((str(error), error.reason))
        try:
            await b.runtime.generate("bad")
        except seawall.ModelError as error:
            caught.append((error.status, error.subtype))
        return await receive()

    async with bench(path, Fail(400)) as b, b.work(flow):
        await b.reaches("waiting")
        await b.queue.send("j", "ok")
        assert await b.text() == "ok"
    assert caught == [("declined: funds", "funds"), (400, "invalid_request")] * 2
    assert len(tries) == len(b.provider.requests) == 1


@pytest.mark.parametrize("is_undone", [False, True])
async def test_a_failed_step_is_tried_again_unless_the_workflow_acted_on_it(path, is_undone):
    (done, do), keys = effects(), []

    async def pay():
        keys.append(seawall.idempotency_key())
        if len(keys) == 1:
            raise OSError("down")

    async def flow(job):
        await step(do, "book")
        try:
            await step(pay)
        except OSError:
            if is_undone:
                await step(do, "unbook")
            raise

    async with bench(path) as b, b.work(flow):
        job = await b.reaches("dead" if is_undone else "succeeded")
    assert job.attempts == 1 and len(set(keys)) == 1
    assert (done, len(keys)) == ((["book", "unbook"], 1) if is_undone else (["book"], 2))


async def test_a_step_that_the_workflow_timed_out_is_not_run_again(path):
    done, do = effects()

    async def hang():
        done.append("hang")
        await anyio.sleep_forever()

    async def flow(job):
        with anyio.move_on_after(0.2):
            await step(hang)
        await step(do, "after")
        return await receive()

    async with bench(path) as b, b.work(flow):
        await b.reaches("waiting")
        await b.queue.send("j", "ok")
        assert await b.text() == "ok"
    assert done == ["hang", "after"]


async def test_an_outage_parks_the_job_at_no_cost(path):
    async def flow(job):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(b.runtime.generate, "hi")

    async with bench(path, Fail(401)) as b, b.work(flow):
        assert (await b.reaches("parked")).attempts == 0


async def test_a_loop_of_calls_is_bounded_even_if_it_catches_everything(path):
    async def flow(job):
        while True:
            try:
                await b.runtime.generate("again")
            except Exception:
                continue

    async with bench(path, Answer("no")) as b, b.work(flow, max_calls=5):
        assert (await b.reaches("dead")).errors[-1].code == "MAX_CALLS"
        await b.queue.retry("j")
        await b.reaches("dead")
    assert len(b.provider.requests) == 5


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: step(object), "cannot be stored as JSON"),
        (lambda: step(receive), "not inside a step"),
        (lambda: step(5), "takes a function"),
        (lambda: seawall.sleep(-1), "number of seconds"),
        (lambda: receive(topic="a\0b"), "printable"),
        (lambda: seawall.job_result("stranger"), "not an id that start_job gave"),
        (lambda: seawall.restart(""), "prompt is empty"),
        (lambda: step(exit, 3), "SystemExit"),
    ],
)
async def test_a_mistake_ends_its_own_job_and_says_why(path, mistake, words):
    async def flow(job):
        await mistake()

    async with bench(path) as b, b.work(flow, max_attempts=1):
        assert words in (await b.reaches("dead")).errors[-1].message
        assert (await b.queue.result(await b.queue.submit("next"))).text == "next #0"


async def test_a_result_keeps_its_class_with_no_annotation(path):
    values = [b"\xff", Decimal("1.10"), UUID(int=1), HTTPStatus.OK, timedelta(days=1)]
    values += [date(2027, 1, 2), datetime(2027, 1, 2, tzinfo=UTC)]
    values += [[Receipt(1), Receipt(2)], [Card(digits="1")], [b"a"], [], ["2027-01-02"]]
    seen = []

    def get(number):
        return values[number]

    async def flow(job):
        seen.append([await step(get, number) for number in range(len(values))])
        await receive()

    async with bench(path) as b, b.work(flow):
        await b.reaches("waiting")
        await b.queue.send("j", 1)
        await b.text()
    assert repr(seen) == repr([values, values])


@pytest.mark.parametrize(
    ("value", "text", "output"),
    [(Receipt(7), '{"cents":7}', {"cents": 7}), (0, "0", 0), ("7", "7", None), (None, "", None)],
)
async def test_what_is_not_a_string_is_the_jobs_output(path, value, text, output):
    async def flow(job):
        return value

    async with bench(path) as b, b.work(flow):
        result = await b.queue.result("j")
    assert (result.text, result.output) == (text, output)


@pytest.mark.parametrize("wrap", [lambda name: lambda: name, lambda name: lambda own=name: own])
async def test_a_lambda_never_takes_the_result_of_one_that_captured_another_value(path, wrap):
    names = ["ann", "bob"]

    async def flow(job):
        results = {name: await step(wrap(name)) for name in names}
        await receive()
        return results

    async with bench(path) as b, b.work(flow):
        await b.reaches("waiting")
        names.reverse()
        await b.queue.send("j", 1)
        assert await b.text() == '{"bob":"bob","ann":"ann"}'


@pytest.mark.only_on("asyncio")
async def test_a_hosts_task_factory_is_kept_and_moves_no_step(path):
    loop, made = asyncio.get_running_loop(), []
    done, do = effects()

    def install():
        earlier = loop.get_task_factory()

        def factory(loop, coroutine, **options):
            made.append(coroutine.__name__)
            if earlier:
                return earlier(loop, coroutine, **options)
            return asyncio.Task(coroutine, loop=loop, **options)

        loop.set_task_factory(factory)

    async def flow(job):
        results = await asyncio.gather(step(do, "a"), step(do, "b"))
        await receive()
        return results

    install()
    async with bench(path) as b, b.work(flow):
        await b.reaches("waiting")
        assert made.count("step") == 2
        install()  # around the workflows' own, as a tracing library does
        await b.queue.send("j", 1)
        assert await b.text() == "[1,2]"
    assert done == ["a", "b"]


@pytest.mark.parametrize(("on_break", "shown"), [("continue", "a+b 1"), ("restart", "a!b 0")])
async def test_a_stream_that_broke_replays_as_it_was_read(on_break, shown):
    answers = iter([Answer("a", then="close"), Answer("b")])

    async def flow(job):
        async with run.runtime.stream("Hi", on_break=on_break) as stream:
            seen = ["+" * d.is_join + "!" * d.is_restart + d.text async for d in stream]
        await receive()
        return f"{''.join(seen)} {len(stream.reply.joins)}"

    async with trial(flow, lambda _: next(answers)) as run:
        assert await run.reply("on") == shown
