"""Every async test runs twice: on trio, through pytest-trio, and on asyncio.

A test that takes `virtual_time` runs on a clock that jumps to the next deadline whenever all tasks
are waiting. Such a test must not touch real sockets, threads or processes.

`pytest -m quick` runs a sample of every folder, on one loop. It leaves out:

- tests marked `slow`, which take more than about a fifth of a second;
- tests that need a temporary folder, as those with stores, commands and servers do, but for the
  first in each file;
- all of an async test's cases but the first and the middle one;
- most of hypothesis' examples.
"""

import asyncio
import atexit
import functools
import gc
import inspect
import os
import sys
from collections import defaultdict
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from tempfile import TemporaryDirectory

import pytest
import sniffio
import trio.testing
from hypothesis import HealthCheck, settings

from seawall.lab.harness.virtual import VirtualLoop

pytest_plugins = ["tests.postgres_server", "tests.redis_server"]

QUICK_CASES = 2
QUICK_EXAMPLES = 20

# The clouds' libraries must find no real credentials, and never ask a metadata service for any.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    NO_GCE_CHECK="true",
    GOOGLE_APPLICATION_CREDENTIALS=os.devnull,
    AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
)
# Where a budget with no config file and no store is kept.
_state = TemporaryDirectory()
atexit.register(_state.cleanup)
os.environ["XDG_STATE_HOME"] = _state.name
# Azure's default chain is never built. A test that needs one gives this empty module a fake.
sys.modules["azure.identity"] = module_from_spec(ModuleSpec("azure.identity", None))


def pytest_configure(config):
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
        max_examples=QUICK_EXAMPLES if config.option.markexpr == "quick" else 100,
    )
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports every SDK, and the garbage collector would walk those again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


def pytest_generate_tests(metafunc):
    if inspect.iscoroutinefunction(metafunc.function):
        only = metafunc.definition.get_closest_marker("only_on")
        loops = {"trio": pytest.mark.trio, "asyncio": ()}
        cases = [pytest.param(name, marks=loops[name]) for name in (only.args if only else loops)]
        metafunc.parametrize("loop", cases, indirect=True)


@pytest.fixture(autouse=True)
def loop(request):
    """The name of the loop that an async test runs on."""
    return getattr(request, "param", None)


@pytest.fixture
def virtual_time(loop):
    trio._core._run._r.seed(0)  # by which trio picks the order of the tasks that are ready
    return trio.testing.MockClock(autojump_threshold=0) if loop == "trio" else VirtualLoop


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by the marks
def pytest_collection_modifyitems(items):
    for item in _quick_among(items):
        item.add_marker("quick")
    for item in items:
        if inspect.iscoroutinefunction(item.obj):
            item.obj = _on_loop(item.obj, item.callspec.params["loop"])


def _quick_among(items):
    first_with_folder, cases = {}, defaultdict(list)
    for item in items:
        loop = item.callspec.params.get("loop") if hasattr(item, "callspec") else None
        is_repeat = loop == "asyncio" and not item.get_closest_marker("only_on")
        if is_repeat or item.get_closest_marker("slow"):
            continue
        if "tmp_path_factory" in item.fixturenames:
            first_with_folder.setdefault(item.path, item)
        elif loop:
            cases[item.path, item.originalname].append(item)
        else:
            yield item
    yield from first_with_folder.values()
    for each in cases.values():
        yield from {each[n * len(each) // QUICK_CASES] for n in range(QUICK_CASES)}


def _on_loop(test, loop):
    @functools.wraps(test)
    async def checked(**fixtures):
        assert sniffio.current_async_library() == loop
        await test(**fixtures)

    def on_asyncio(**fixtures):
        with asyncio.Runner(loop_factory=fixtures.get("virtual_time")) as runner:
            runner.run(checked(**fixtures))

    return checked if loop == "trio" else on_asyncio
