"""Any config, scenario, batch or trace is read, or refused with a ValidationError."""

import json
import os
import tomllib
from contextlib import suppress
from math import inf, nan
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import httpx
import trio

import seawall
from fuzz.mutation import ODD, Choices, damaged, mutated
from fuzz.samples import REQUESTS
from seawall.core.config.loading import load_config
from seawall.durability.batch.lines import Reader
from seawall.durability.batch.source import Source
from seawall.lab.harness.scenario import BUILT_IN, load_scenario
from seawall.lab.harness.trace import read_trace

CONFIG = tomllib.loads("""
limit_groups.org = { requests_per_minute = 60, max_concurrency = 2 }
tenants.acme = { weight = 2, tokens_per_minute = 900, models = ["m"], highest_class = "bulk" }
fallback = { fallbacks = { m = ["b"] }, default_fallbacks = ["b"], num_retries = 1 }
gateway = { hosts = ["gateway.invalid"], ping_interval = 5 }

[endpoints.a]
base_url = "http://user:word@a.invalid:8000/v1?api-version=2025-01-01"
model = "m"
api_key_env = "FUZZ_KEY"
api_key_header = "x-key"
headers = { x-team = "${FUZZ_KEY}" }
params = { temperature = 0.5 }
drop_params = ["seed"]
limit_group = "org"
price = { input = 1, output = 2, tiers = [{ above = 1000, input = 2, output = 4 }] }

[endpoints.b]
base_url = "http://b.invalid"
dialect = "anthropic"
upstream_model = "claude"
attempt_timeout = 30
weight = 2

[retry_policy]
request_classes.bulk = { priority = 1, timeout = 60, max_wait = 5, hedge_after = 2 }
context_overflow = { reduction_factor = 0.5 }
""")
SCENARIOS = [tomllib.loads(path.read_text()) for path in BUILT_IN.values()]
LINES = [
    {"id": 1, "prompt": "Hi", "system": "Be brief.", "max_tokens": "20", "n": 2, "topic": "t"},
    {"custom_id": "a", "model": "m", **REQUESTS["openai"][0], "logprobs": True, "stop": ["."]},
    {"custom_id": "b", "url": "/v1/chat/completions", "body": REQUESTS["openai"][0]},
    {"custom_id": "c", "url": "/v1/responses", "body": REQUESTS["responses"][0]},
    {"custom_id": "d", "url": "/v1/embeddings", "body": {"input": ["a"], "dimensions": 2}},
    {"custom_id": "e", "params": REQUESTS["anthropic"][0] | {"model": "b"}},
]
_TIES = "answer_ms", "session_key", "prefix_keys"
TRACE = [
    ["time", "prompt_tokens", "output_tokens", "tenant", "max_tokens", "class", "model", *_TIES],
    ["2025-01-31 18:17:03.5", 10, 20, "acme", 100, "background", "m"],
    ["2025-01-31 18:17:03.6", 90, 20, "", "", "", "", 5, "", "a:50/b:100"],
    ["2025-01-31 18:17:03.7", 200, 20, "", "", "", "", 5, "s", "a:22/b:45/c:100"],
    ["2025-01-31T18:17:04+01:00", 10, 20, ""],
    [1.5, 10, 20, '"a,b"'],
]
_ODD = [
    *(each for each in ODD if each is not None),
    inf,
    nan,
    1e-320,
    "${",
    "0001-01-01 00:00+01:00",
]
_ODD += [
    "http://",
    "http://[",
    "http://a.invalid:99999",
    "http://é.invalid/é",
    "http://xn--.invalid",
]


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def as_toml(document):
    return "\n".join(f"{toml(key)} = {toml(value)}" for key, value in document.items())


def as_csv(rows):
    return "\n".join(",".join(map(str, row if type(row) is list else [row])) for row in rows)


def in_runtime(config, use):
    async def run():
        transport = httpx.MockTransport(lambda _: httpx.Response(500))
        async with seawall.open_runtime(config, transport=transport) as runtime:
            use(runtime)

    trio.run(run)


def read_config(path):
    in_runtime(load_config(path), lambda runtime: runtime.statistics())


def read_batch(path):
    def read(runtime):
        reader, source = Reader(runtime, "m", "background"), Source(Path(path))
        list(reader.read(source))
        list(reader.notes())
        source.check()

    in_runtime(CONFIG, read)


# Each kind's samples, the odd values to put in them, how it is written and how it is read.
KINDS = [
    ([CONFIG], _ODD, as_toml, read_config),
    (SCENARIOS, _ODD, as_toml, load_scenario),
    ([LINES], [*ODD, nan], lambda lines: "\n".join(map(json.dumps, lines)), read_batch),
    ([TRACE], _ODD, as_csv, read_trace),
]


def check(data: bytes) -> None:
    choose = Choices(data)
    samples, odd, write, read = choose.of(KINDS)
    text = write(mutated(choose.of(samples), choose, odd))
    with TemporaryDirectory() as folder, patch.dict(os.environ, FUZZ_KEY="made-up"):
        path = Path(folder, "input")
        path.write_bytes(damaged(text.encode(errors="surrogatepass"), choose))
        with suppress(seawall.ValidationError):
            read(str(path))
