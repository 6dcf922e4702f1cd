"""An endpoint with `enabled = false` is sent nothing, and all that names it goes on working."""

import anyio
import pytest
from msgspec.structs import replace

import seawall
from seawall import OverloadedError, open_queue
from seawall.lab import Answer, Fail, Hang, Provider, SimulatedTransport
from tests.cli.commands import seawall as command, serving
from tests.durability.workers.support import until, working
from tests.support import Stopwatch, classes, config_for, outcome, read, running, together

OFF = {"enabled": False}


async def switch(runtime, name, enabled):
    endpoints = runtime.config.endpoints
    changed = endpoints | {name: replace(endpoints[name], enabled=enabled)}
    await runtime.reload(replace(runtime.config, endpoints=changed))


async def test_all_that_names_it_stays_valid_and_its_key_need_not_be_set(virtual_time):
    async def token():
        raise AssertionError

    unset = {"api_key_env": "UNSET_KEY", "headers": {"x-team": "${UNSET}"}, "limit_group": "g"}
    config = config_for(
        "abc",
        {"a": OFF | unset, "b": OFF},
        aliases={"fast": "a"},
        tenants={"t": {"models": ["a", "c"]}},
        limit_groups={"g": {"max_concurrency": 1}},
    )
    transport = SimulatedTransport({"c": Provider()})
    async with seawall.open_runtime(config, transport=transport, token_sources={"b": token}) as rt:
        reply = await rt.generate("Hi", model="fast", tenant="t")
        assert [each.state for each in rt.statistics().values()] == ["disabled"] * 2 + ["closed"]
        assert "UNSET" in str(await outcome(switch(rt, "a", True)))
    assert [each.endpoint for each in reply.attempts] == ["c"]


@pytest.mark.parametrize("request_class", ["foreground", "background", "droppable"])
async def test_its_models_calls_go_to_the_fallback_at_once(virtual_time, request_class):
    providers = {"a": Provider(), "b": Provider(default=Answer("B"))}
    policy = classes(droppable={"fallback_on_overload_exhaustion": False})
    async with running(providers, endpoints={"a": OFF}, retry_policy=policy) as runtime:
        elapsed = Stopwatch()
        assert (await runtime.generate("Hi", model="a", request_class=request_class)).text == "B"
        assert await read(runtime.stream("Hi", model="a", request_class=request_class)) == ["B"]
        assert elapsed() == 0 and not providers["a"].requests


@pytest.mark.parametrize("count", [1, 2, 9])
async def test_with_no_fallback_they_fail_at_once_and_may_be_retried(virtual_time, count):
    providers = {f"r{n}": Provider() for n in range(count)}
    async with running(providers, endpoints=dict.fromkeys(providers, OFF | {"model": "m"})) as rt:
        elapsed = Stopwatch()
        calls = (
            rt.generate("Hi", request_class="background"),
            read(rt.stream("Hi")),
            rt.embed(["a"]),
        )
        for error in [await outcome(call) for call in calls]:
            assert type(error) is OverloadedError and error.retryable and not error.retry_after
            assert "'r0', as it is disabled in the config" in error.message
        assert elapsed() == 0 and not any(each.requests for each in providers.values())


@pytest.mark.parametrize("other", [{"model": "a"}, {}], ids=["replica", "fallback"])
@pytest.mark.parametrize("group", [{}, {"limit_group": "g"}])
async def test_a_reload_loses_no_call(virtual_time, other, group):
    providers = {name: Provider(default=Answer(name, delay=1)) for name in "ab"}
    one = {"max_concurrency": 1} | group
    async with running(providers, endpoints={"a": one, "b": one | other}) as runtime:

        async def incident():
            await anyio.sleep(0.5)
            assert runtime.statistics()["a"].queued
            await switch(runtime, "a", False)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(incident)
            call = {"model": "a", "request_class": "background"}
            replies = await together(10, lambda: runtime.generate("Hi", **call))
        assert sorted(reply.text for reply in replies) == ["a"] + ["b"] * 9
        assert len(providers["a"].requests) == 1
        await switch(runtime, "a", True)
        assert "a" in {(await runtime.generate("Hi", **call)).text for _ in range(20)}


async def test_a_session_moves_and_no_retry_or_probe_goes_back(virtual_time):
    providers = {"a": Provider(), "b": Provider()}
    async with running(providers, endpoints={"b": {"model": "a"}}) as runtime:
        home = (await runtime.generate("Hi", session="s")).endpoint
        [other] = providers.keys() - {home}
        await switch(runtime, home, False)
        assert (await runtime.generate("Hi", session="s")).endpoint == other
        providers[other].script.extend([Fail(500)] * 1000)
        errors = await together(30, lambda: runtime.generate("Hi"), every=5)
    assert not any("disabled" in error.message for error in errors)
    assert len(providers[home].requests) == 1


async def test_it_still_says_which_vectors_are_its_models(virtual_time):
    providers = {"a": Provider(), "b": Provider()}
    endpoints = {"a": OFF, "b": {"model": "a", "upstream_model": "another"}}
    async with running(providers, endpoints=endpoints) as runtime:
        assert "'a', as it is disabled" in (await outcome(runtime.embed(["Hi"]))).message
    assert not providers["b"].requests


async def test_a_call_on_state_at_its_account_goes_nowhere_else(virtual_time):
    providers, api = {"a": Provider(), "b": Provider()}, {"dialect": "responses", "model": "a"}
    request = seawall.ChatRequest({"input": "Hi", "previous_response_id": "resp_1"}, "responses")
    async with running(providers, endpoints={"a": api | OFF, "b": api}) as runtime:
        error = await outcome(runtime.generate(request))
    assert error.retryable and "'a', as it is disabled" in error.message
    assert not providers["b"].requests


async def test_jobs_wait_for_it(tmp_path):
    providers, alone = {"a": Provider(), "b": Provider()}, {"fallbacks": {}}
    async with (
        running(providers, endpoints={"a": OFF}, fallback=alone) as runtime,
        open_queue(tmp_path / "jobs.db") as queue,
        working(runtime, queue, max_attempts=1),
    ):
        id = await queue.submit("Hi", model="a")
        await queue.result(await queue.submit("Hi", model="b"))
        assert (await queue.get(id)).state == "queued"
        await switch(runtime, "a", True)
        assert (await queue.result(id)).endpoint == "a"


async def test_a_job_that_was_waiting_there_loses_no_attempt(tmp_path):
    host = Provider(Hang())
    async with (
        running({"a": host}, endpoints={"a": {"max_concurrency": 1}}) as runtime,
        open_queue(tmp_path / "jobs.db") as queue,
        working(runtime, queue, max_attempts=1),
    ):
        await queue.submit("Hangs")
        await until(lambda: host.requests)
        id = await queue.submit("Hi")
        await until(lambda: runtime.statistics()["a"].queued)
        await switch(runtime, "a", False)

        async def has_left():
            return (await queue.get(id)).state != "running"

        await until(has_left)
        job = await queue.get(id)
    assert (job.state, job.attempts, len(host.requests)) == ("parked", 0, 1)


async def test_a_bulk_run_with_no_route_stops_and_says_why():
    async with running({"a": Provider()}, endpoints={"a": OFF}) as runtime:
        with pytest.raises(seawall.AgentError, match="a: it is disabled in the config"):
            await runtime.map([{"q": "Hi"}], "{q}")


def test_check_sends_it_nothing(tmp_path):
    host = Provider()
    with serving(host) as [url]:
        (tmp_path / "seawall.toml").write_text(
            f'[providers.p]\nbase_url = "{url}"\nmodels = ["a", "b"]\n'
            '[endpoints."p/a"]\nenabled = false\napi_key_env = "UNSET_KEY"'
        )
        status, out, _ = command(tmp_path, "check")
    assert status == 0 and out.split()[:3] == ["off", "p/a", "disabled,"]
    assert "1 of 1 answered" in out and [each.body["model"] for each in host.requests] == ["b"]
