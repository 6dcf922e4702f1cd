"""Every async test runs twice: on trio, through pytest-trio, and on asyncio.

A test that takes `virtual_time` runs on a clock that jumps to the next deadline whenever all tasks
are waiting. Such a test must not touch real sockets, threads or processes.

`pytest -m quick` runs each test on one loop, and leaves out the slow ones. A test is slow if it
needs a temporary folder, as those with stores, commands and servers do, or if it is marked `slow`.
The first slow test in each file stays in, so that no part of the product is left out.
"""

import asyncio
import atexit
import functools
import inspect
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from tempfile import TemporaryDirectory

import pytest
import sniffio
import trio.testing
from hypothesis import HealthCheck, settings

from seawall.lab.harness.virtual import VirtualLoop

pytest_plugins = ["tests.redis_server"]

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

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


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
    sampled = set()
    for item in items:
        if _is_quick(item, sampled):
            item.add_marker("quick")
        if inspect.iscoroutinefunction(item.obj):
            item.obj = _on_loop(item.obj, item.callspec.params["loop"])


def _is_quick(item, sampled):
    """`sampled` has the files that have had their one slow test."""
    loop = item.callspec.params.get("loop") if hasattr(item, "callspec") else None
    if loop == "asyncio" and not item.get_closest_marker("only_on"):
        return False
    if not (item.get_closest_marker("slow") or "tmp_path_factory" in item.fixturenames):
        return True
    is_first = item.path not in sampled
    sampled.add(item.path)
    return is_first


def _on_loop(test, loop):
    @functools.wraps(test)
    async def checked(**fixtures):
        assert sniffio.current_async_library() == loop
        await test(**fixtures)

    def on_asyncio(**fixtures):
        with asyncio.Runner(loop_factory=fixtures.get("virtual_time")) as runner:
            runner.run(checked(**fixtures))

    return checked if loop == "trio" else on_asyncio
