"""Another name for a model, wherever one is named."""

import anyio
import pytest
from msgspec.structs import replace

import seawall
from seawall import open_queue
from seawall.lab import Answer, Fail, Provider
from tests.cli.commands import seawall as command, serving, write_config
from tests.durability.workers.support import working
from tests.support import config_for, outcome, read, running

NO_RETRIES = {"num_retries": 0, "fallbacks": {}}


async def test_an_alias_serves_every_kind_of_call(virtual_time):
    providers = {"a": Provider(), "b": Provider()}
    async with running(providers, aliases={"fast": "b", "default": "fast"}) as runtime:
        assert (await runtime.generate("Hi", model="default")).model == "b"
        await read(runtime.stream("Hi", model="fast"))
        assert (await runtime.embed(["Hi"], model="fast")).model == "b"
        assert (await seawall.create_agent(runtime, model="fast").generate("Hi")).model == "b"
        assert "did you mean 'fast'" in str(await outcome(runtime.generate("Hi", model="fst")))
    assert [each.body["model"] for each in providers["b"].requests] == ["b"] * 4


async def test_it_serves_jobs_and_tables(tmp_path):
    async with running({"a": Provider(), "b": Provider()}, aliases={"fast": "b"}) as runtime:
        async with open_queue(tmp_path / "jobs.db") as queue, working(runtime, queue):
            assert (await queue.result(await queue.submit("Hi", model="fast"))).model == "b"
        await runtime.map([{"q": "Hi"}], "{q}", model="fast")
        assert runtime.statistics()["b"].successes == 2


async def test_a_reload_repoints_it_in_calls_and_in_lists_of_fallbacks(virtual_time):
    providers = {"a": Provider(default=Fail(500)), "b": Provider(), "c": Provider()}
    fallback = NO_RETRIES | {"fallbacks": {"main": ["spare"]}}
    async with running(
        providers, aliases={"main": "a", "spare": "b"}, fallback=fallback
    ) as runtime:
        assert (await runtime.generate("Hi", model="a")).model == "b"
        await runtime.reload(replace(runtime.config, aliases={"main": "a", "spare": "c"}))
        assert (await runtime.generate("Hi", model="main")).model == "c"
        assert (await runtime.generate("Hi", model="spare")).model == "c"
        await runtime.reload(replace(runtime.config, aliases={"main": "c", "spare": "b"}))
        assert (await runtime.generate("Hi", model="a", fallbacks=["main"])).model == "c"
        assert seawall.load_config(runtime.config) == runtime.config


async def test_a_waiting_call_keeps_the_model_that_it_was_made_for(virtual_time):
    providers = {"a": Provider(default=Answer("A", delay=1)), "b": Provider()}
    sections = {"endpoints": {"a": {"max_concurrency": 1}}, "fallback": NO_RETRIES}
    async with running(providers, aliases={"fast": "a"}, **sections) as runtime:
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(lambda: runtime.generate("Hi", model="fast"))
            await anyio.sleep(0.5)
            await runtime.reload(replace(runtime.config, aliases={"fast": "b"}))
        assert runtime.statistics()["a"].successes == 3


@pytest.mark.parametrize(("models", "answers"), [(["a", "spare"], True), (["a"], False)])
async def test_a_tenant_falls_back_only_to_what_its_list_stands_for(virtual_time, models, answers):
    providers = {"a": Provider(default=Fail(500)), "b": Provider()}
    sections = {
        "aliases": {"spare": "b"},
        "fallback": NO_RETRIES | {"fallbacks": {"a": ["spare"]}},
        "tenants": {"t": {"models": models}},
    }
    async with running(providers, **sections) as runtime:
        await outcome(runtime.generate("Hi", model="a", tenant="t"))
    assert bool(providers["b"].requests) is answers


def test_a_tenant_may_ask_for_its_models_by_any_of_their_names():
    tenants = {"by_model": {"models": ["a"]}, "by_alias": {"models": ["x"]}, "none": {"models": []}}
    config = seawall.load_config(config_for("ab", aliases={"x": "a", "y": "b"}, tenants=tenants))
    names = {name: config.names_for(each) for name, each in config.tenants.items()}
    assert names == {"by_model": {"a": "a", "x": "a"}, "by_alias": {"a": "a", "x": "a"}, "none": {}}
    assert config.names_for() == {"a": "a", "b": "b", "x": "a", "y": "b"}


@pytest.mark.parametrize(
    ("aliases", "said"),
    [
        ({"x": "y", "y": "z", "z": "y"}, "aliases.x: it goes round in a cycle, x -> y -> z -> y"),
        ({"x": "x"}, "aliases.x: it goes round in a cycle, x -> x"),
        ({"a": "smart"}, "aliases.a: a model has that name"),
        ({"x": "smrt"}, "aliases.x: no endpoint serves the model 'smrt'; did you mean 'smart'?"),
        ({"x": "b"}, "aliases.x: no endpoint serves the model 'b'; that is an endpoint, so name"),
        ({"x": ["a"]}, "aliases.x: expected str, got array"),
        ({"": "a"}, "aliases: an alias needs a name"),
        ({"gpt-4": {"1": "a"}}, 'quote it: aliases."gpt-4.1"'),
        ({f"n{n}": f"n{n + 1}" for n in range(50)} | {"n50": "a"}, "n0: it takes more than 16"),
    ],
)
def test_a_wrong_alias_is_refused(aliases, said):
    with pytest.raises(seawall.ValidationError) as raised:
        seawall.load_config(config_for("ab", {"b": {"model": "smart"}}, aliases=aliases))
    assert said in str(raised.value)


def test_a_model_has_one_list_of_fallbacks_under_all_its_names():
    fallback = {"fallbacks": {"a": ["b"], "x": []}}
    with pytest.raises(seawall.ValidationError, match="'a' and 'x' are both the model 'a'"):
        seawall.load_config(config_for("ab", aliases={"x": "a"}, fallback=fallback))


def test_the_commands_take_an_alias(tmp_path):
    first, second = Provider(), Provider(default=Answer("Two"))
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n{"prompt": "Ho", "model": "fast"}\n')
    with serving(first, second) as urls:
        write_config(tmp_path, dict(zip("ab", urls, strict=True)), aliases={"fast": "b"})
        assert command(tmp_path, "ask", "Hi", "--model", "fast") == (0, "Two\n", "")
        assert command(tmp_path, "check", "--model", "fast")[0] == 0
        assert command(tmp_path, "run", "in.jsonl", "-o", "out.jsonl", "--model", "fast")[0] == 0
    assert (len(first.requests), len(second.requests)) == (0, 4)


async def test_a_job_reaches_a_fallback_that_is_named_by_an_alias(tmp_path):
    sections = {
        "aliases": {"spare": "b"},
        "endpoints": {"a": {"enabled": False}},
        "fallback": {"fallbacks": {"a": ["spare"]}},
    }
    async with (
        running({"a": Provider(), "b": Provider()}, **sections) as runtime,
        open_queue(tmp_path / "jobs.db") as queue,
        working(runtime, queue),
    ):
        assert (await queue.result(await queue.submit("Hi", model="a"))).model == "b"
