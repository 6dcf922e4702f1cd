"""Labelling a table with a typed answer against an instant provider, beside Bespoke Curator.

    python benchmarks/tables.py --curator-python PYTHON   # of a venv with bespokelabs-curator
    python benchmarks/tables.py --rows 1000 --rounds 1    # with no Curator
    python benchmarks/tables.py --memory 100000 1000000   # `seawall run` on a CSV, at each size

Each client has a process of its own, a new home folder and no network but loopback, so this needs
Linux. The provider's answer depends on the row, and every row's is checked. A call's clock runs
from the table in memory to the labelled table, and leaves out the client's import. A command has
no such part, so all of it counts. Each client's best median over the concurrencies is reported.

With --memory, a tenth as many rows are also embedded, into Parquet. Batches and vectors come from
the simulator, which is not instant, so read the CPU of those cases and not their seconds.
"""

# Curator's Python runs this file too, so each part imports what it needs.
import argparse
import asyncio
import csv
import json
import logging
import os
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import isclose
from pathlib import Path
from typing import Any, Literal, NamedTuple

DICTS, PANDAS, COMMAND, CURATOR = "`map`, dicts", "`map`, pandas", "`seawall run`", "Curator"
PROMPT = "Label this: {review}"
REVIEW = "Review {}. The kettle boils quickly, but its lid rattles and the handle gets hot."
MOODS = "for", "against", "neither"
FIELDS = {"mood": {"type": "string", "enum": MOODS}, "number": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}
TOKENS, DIMENSIONS = (250, 60), 1536  # of an answer's usage, as canned.py has it, and of a vector
RUN = [sys.executable, "-m", "seawall", "run", "in.csv"]
LABEL = [*RUN, "--prompt", PROMPT, "--schema", json.dumps(SCHEMA), "-o", "out.csv"]
EMBED = [*RUN, "--prompt", "{review}", "--embed", "-o", "out.parquet"]
EMBED += ["--param", f"dimensions={DIMENSIONS}"]
# No telemetry, viewer, display or download.
QUIET = {
    "TELEMETRY_ENABLED": "false",
    "CURATOR_VIEWER": "0",
    "CURATOR_DISABLE_RICH_DISPLAY": "1",
    "TQDM_DISABLE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}

Table = list[dict[str, Any]]


class Used(NamedTuple):
    seconds: float
    cpu: float
    megabytes: float
    call_seconds: float
    call_cpu: float


def reviews(count: int) -> Iterator[dict[str, Any]]:
    return ({"id": number, "review": REVIEW.format(number)} for number in range(count))


def label_of(number: int) -> dict[str, Any]:
    return {"mood": MOODS[number % 3], "number": number}


def write_csv(path: Path, names: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, names, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


# The providers.


def answer_to(body: str) -> str:
    found = re.search(r"Review (\d+)", body)  # or else it is Curator's test for typed answers
    return json.dumps(label_of(int(found[1])) if found else {"name": "Jason", "age": 25})


def serve_instantly() -> None:
    import canned

    width = len(canned.TEXT)

    class Labelling(canned.Connection):
        def on_message_complete(self) -> None:
            # The spaces go after the string's end, so the length in the headers holds.
            content = json.dumps(answer_to(self.body.decode())).ljust(width + 2).encode()
            self.transport.write(before + content + after)
            self.url.clear()
            self.body.clear()

    before, after = canned.OPENAI.plain.split(f'"{canned.TEXT}"'.encode())
    asyncio.run(canned.serve(Labelling))


async def simulate() -> None:
    from seawall import Usage
    from seawall.lab import Answer, Batches, Provider, serve

    def answer(request: Any) -> Answer:
        if "input" in request.body:
            return Answer()
        return Answer(answer_to(request.prompt), usage=Usage(*TOKENS))

    provider = Provider(default=answer, record=False, batches=Batches(time=1, validation=0))
    async with serve(provider) as base_url:
        print(base_url.removesuffix("/v1"), flush=True)
        await asyncio.to_thread(sys.stdin.read)


# The clients. Each is imported and given its table, and then its call is timed.


def seawall_call(table: Any, label: type, concurrency: int) -> Callable[[], Any]:
    from seawall import open_runtime_sync

    def call() -> Any:
        with open_runtime_sync("seawall.toml") as runtime:
            rows = runtime.map(table, PROMPT, output=label, concurrency=concurrency, progress=False)
        return rows.to_dicts() if isinstance(table, list) else rows.to_pandas()

    return call


def curator_call(table: Table, label: type, concurrency: int, origin: str) -> Callable[[], Any]:
    tokenizers = Path(sysconfig.get_path("purelib"), "litellm/litellm_core_utils/tokenizers")
    os.environ["TIKTOKEN_CACHE_DIR"] = str(tokenizers.resolve(strict=True))  # or it would download

    from bespokelabs import curator
    from datasets import Dataset

    class Labeller(curator.LLM):
        response_format = label

        def prompt(self, input: dict[str, Any]) -> str:
            return PROMPT.format_map(input)

        def parse(self, input: dict[str, Any], response: Any) -> dict[str, Any]:
            return input | response.model_dump()

    logging.getLogger("curator").setLevel(logging.WARNING)  # or it logs each row to a file
    settings = {
        "base_url": f"{origin}/v1",
        "api_key": "-",
        "max_requests_per_minute": 10**9,
        "max_tokens_per_minute": 10**13,
        "max_concurrent_requests": concurrency,
    }

    def call() -> Any:  # with a model that LiteLLM has no price for, which saves it some work
        labeller = Labeller("canned", backend="openai", backend_params=settings)
        return labeller(Dataset.from_list(table)).dataset

    return call


def client(name: str, origin: str, count: str, concurrency: str) -> None:
    from pydantic import BaseModel

    class Label(BaseModel):
        mood: Literal["for", "against", "neither"]
        number: int

    table: Any = [*reviews(int(count))]
    if name == PANDAS:
        import pandas

        table = pandas.DataFrame(table)
    given = table, Label, int(concurrency)
    call = curator_call(*given, origin) if name == CURATOR else seawall_call(*given)
    began, cpu = time.perf_counter(), time.process_time()
    rows = call()
    Path("call.json").write_text(
        json.dumps([time.perf_counter() - began, time.process_time() - cpu])
    )
    if name != DICTS:
        rows = rows.to_dict("records") if name == PANDAS else rows.to_list()
    write_csv(Path("out.csv"), ["id", "review", *FIELDS], rows)


# The checks. A price, in USD for a million tokens, shows which tier answered.


def check_labels(folder: Path, count: int, price: float | None = None) -> None:
    with (folder / "out.csv").open(newline="") as file:
        for asked, row in zip(reviews(count), csv.DictReader(file), strict=True):
            right = {name: str(value) for name, value in (asked | label_of(asked["id"])).items()}
            is_priced = not price or isclose(float(row["cost"] or 0), price * sum(TOKENS) / 1e6)
            if not (right.items() <= row.items() and is_priced):
                raise SystemExit(f"row {asked['id']} is wrong: {row}")


def check_vectors(path: str, count: str, price: str) -> None:
    from pyarrow.parquet import ParquetFile

    from seawall.lab import vector_for

    rows = (row for part in ParquetFile(path).iter_batches(500) for row in part.to_pylist())
    cost = tokens = 0
    for asked, row in zip(reviews(int(count)), rows, strict=True):
        text = asked["review"]
        if (row["review"], row["vector"]) != (text, vector_for(text, "canned", DIMENSIONS)):
            raise SystemExit(f"the vector of row {asked['id']} is wrong")
        cost, tokens = cost + row["cost"], tokens + -(-len(text) // 4)
    if not isclose(cost, float(price) * tokens / 1e6):
        raise SystemExit(f"{tokens} tokens cost ${cost}, which is not the price of their tier")


# The measuring. A child's peak memory starts from its parent's, so this process stays small.


def part(function: Callable[..., Any], *arguments: object) -> list[str]:
    return [os.path.abspath(__file__), "--part", function.__name__, *map(str, arguments)]


@contextmanager
def prepared(origin: str, count: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, price = Path(scratch), "price = { input = 1, output = 1 }"
        endpoint = f'[endpoints.canned]\nbase_url = "{origin}/v1"\n{price}\n'
        (folder / "seawall.toml").write_text(endpoint)
        write_csv(folder / "in.csv", ["id", "review"], reviews(count))
        yield folder


def measure(folder: Path, command: Sequence[str]) -> Used:
    from isolation import bare_environment

    env = bare_environment(folder / "home", TMPDIR=str(folder), **QUIET)
    with (folder / "log").open("w") as log:
        began = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        _, process.returncode, used = os.wait4(process.pid, 0)
    whole = time.perf_counter() - began, used.ru_utime + used.ru_stime
    if process.returncode:
        raise SystemExit((folder / "log").read_text())
    call = folder / "call.json"
    alone = json.loads(call.read_text()) if call.exists() else whole
    return Used(*whole, used.ru_maxrss * 1024 / 1e6, *alone)


def compare(origin: str, count: int, rounds: int, concurrencies: list[int], peer: str) -> None:
    names = [DICTS, PANDAS, COMMAND] + [CURATOR] * bool(peer)
    runs = {(name, each): list[Used]() for name in names for each in concurrencies}
    for turn in range(1, rounds + 1):  # interleaved: a slow spell falls on every row
        for (name, concurrency), earlier in runs.items():
            python = os.path.abspath(peer) if name == CURATOR else sys.executable
            command = [python, *part(client, name, origin, count, concurrency)]
            if name == COMMAND:
                command = [*LABEL, "--concurrency", str(concurrency)]
            with prepared(origin, count) as folder:
                earlier.append(used := measure(folder, command))
                check_labels(folder, count)
            rate = count / used.call_seconds
            print(f"round {turn}: {name} at {concurrency}: {rate:,.0f} a second", flush=True)
    medians = {key: Used(*map(statistics.median, zip(*runs[key], strict=True))) for key in runs}
    best = {name: min(concurrencies, key=lambda c: medians[name, c].call_seconds) for name in names}
    columns = ["Client", "At concurrency", "Call, s", "Rows a second", "CPU µs a row"]
    columns += ["Process, s", "Rows a second", "CPU µs a row", "Peak MB"]
    columns += ["Call against Curator's", "Process against Curator's"] * bool(peer)
    print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for name, concurrency in best.items():
        used, cells = medians[name, concurrency], [name, str(concurrency)]
        for seconds, cpu in (used.call_seconds, used.call_cpu), (used.seconds, used.cpu):
            cells += f"{seconds:.1f}", f"{count / seconds:,.0f}", f"{1e6 * cpu / count:,.0f}"
        cells.append(f"{used.megabytes:,.0f}")
        if peer:
            theirs = medians[CURATOR, best[CURATOR]]
            cells.append(f"{theirs.call_seconds / used.call_seconds:.2f}x")
            cells.append(f"{theirs.seconds / used.seconds:.2f}x")
        print(f"| {' | '.join(cells)} |")


def memory(instant: str, simulated: str, sizes: list[int]) -> None:
    print("| Work | By | Rows | Seconds | CPU µs a row | Peak MB |\n|---|---|--:|--:|--:|--:|")
    ways = ("calls", [], 1.0), ("batches", ["--within", "12h"], 0.5)
    cases = ((work, way, size) for work in ("labels", "vectors") for way in ways for size in sizes)
    for work, (way, options, price), size in cases:
        labels = work == "labels"
        count = size if labels else max(1, size // 10)
        with prepared(instant if labels and not options else simulated, count) as folder:
            used = measure(folder, [*(LABEL if labels else EMBED), *options])
            if labels:
                check_labels(folder, count, price)
            else:
                check = part(check_vectors, folder / "out.parquet", count, price)
                subprocess.check_call([sys.executable, *check])
        figures = f"{used.seconds:.1f} | {1e6 * used.cpu / count:,.0f} | {used.megabytes:,.0f}"
        print(f"| {work} | {way} | {count:,} | {figures} |", flush=True)


def main() -> int | None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--curator-python", default="", help="without it, Curator is left out")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--memory", type=int, nargs="+", metavar="ROWS")
    parser.add_argument("--part", nargs="+", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.part:
        done = globals()[given.part[0]](*given.part[1:])
        return done and asyncio.run(done)

    import canned
    from isolation import is_isolated, run_isolated

    if not is_isolated():
        return run_isolated([sys.executable, *sys.orig_argv[1:]])
    with canned.started(*part(serve_instantly)) as origin:
        if not given.memory:
            return compare(
                origin, given.rows, given.rounds, given.concurrency, given.curator_python
            )
        with canned.started(*part(simulate)) as simulated:
            return memory(origin, simulated, given.memory)


if __name__ == "__main__":
    sys.exit(main())
