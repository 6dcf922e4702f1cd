"""Do calls go to the real `llama-server` that has their prompt cached?

    python -m benchmarks.llama_affinity path/to/llama-server MODEL.gguf [--smg venv/bin/smg]

Two servers keep 8 prompts each, one in each slot. The work is 12 conversations, or questions on 12
documents, so it fits the two caches together and neither alone. No call names a session.

Each way of routing gets new servers and the same prompts, and is judged by the servers' own counts
of the prompt tokens that they evaluated. `fixed` is the yardstick: it knows whose call each is, and
gives each server half of them. It is no floor, as two calls at once on one document take two slots,
and both evaluate it. The counts hardly depend on the model, so take a very small one.
"""

from contextlib import ExitStack, asynccontextmanager
from functools import partial
from itertools import cycle
from random import Random

import anyio

import seawall
from benchmarks.gateway import free_port, launched
from benchmarks.llama_servers import (
    WHOLE,
    existing,
    isolate,
    llama,
    parser_for,
    plain_client,
    post,
    text_of,
    tokens_evaluated,
    when_ready,
)

MODEL = "llama"
SERVERS, SLOTS = 2, 8
SUBJECTS, CALLS_EACH = 12, 6  # conversations or documents
TURN_TOKENS, OUTPUT_TOKENS = 30, 4
READERS = 4  # who ask about the documents at once
LONGEST_PAUSE = 0.5  # seconds before a call


def user(text):
    return {"role": "user", "content": text}


def conversations(tokens, random):
    """For each caller, its calls in order: the subject's number, and the messages."""
    for subject in range(SUBJECTS):
        messages, calls = [user(text_of(tokens, random))], []
        for _ in range(CALLS_EACH):
            calls.append((subject, messages))
            reply = {"role": "assistant", "content": "Go on."}
            messages = [*messages, reply, user(text_of(TURN_TOKENS, random))]
        yield calls


def documents(tokens, random):
    texts = [text_of(tokens, random) for _ in range(SUBJECTS)]
    calls = [
        (subject, [user(f"{text}\n\n{text_of(TURN_TOKENS, random)}")])
        for subject, text in enumerate(texts)
        for _ in range(CALLS_EACH)
    ]
    random.shuffle(calls)
    return [calls[reader::READERS] for reader in range(READERS)]


@asynccontextmanager
async def straight_to(choose):
    async with plain_client() as client:

        async def send(subject, messages):
            answer = await post(client, choose(subject), messages, OUTPUT_TOKENS, model=MODEL)
            return answer["usage"]["prompt_tokens"]

        yield send


def fixed(urls):
    return straight_to(lambda subject: urls[subject % len(urls)])


def round_robin(urls):
    turns = cycle(urls)
    return straight_to(lambda subject: next(turns))


@asynccontextmanager
async def through_seawall(urls):
    endpoints = {
        f"llama-{number}": {"base_url": f"{url}/v1", "model": MODEL, "params": WHOLE}
        for number, url in enumerate(urls)
    }
    async with seawall.open_runtime({"endpoints": endpoints}) as runtime:

        async def send(subject, messages):
            reply = await runtime.generate(messages, model=MODEL, max_tokens=OUTPUT_TOKENS)
            return reply.usage.input_tokens

        yield send


@asynccontextmanager
async def through_smg(program, urls):
    options = ["--host", "127.0.0.1", "--port", "PORT", "--policy", "cache_aware"]
    options += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with launched([program, "launch", *options, "--worker-urls", *urls], {}) as target:
        router = when_ready(f"http://127.0.0.1:{target.port}", "/readiness")
        async with plain_client() as client:  # It is ready once it has one of them.
            with anyio.fail_after(60):
                while (await client.get(f"{router}/readiness")).json()["healthy_workers"] < SERVERS:
                    await anyio.sleep(0.1)
        async with straight_to(lambda subject: router) as send:
            yield send


async def play(way, urls, callers, seed):
    """The tokens in all the prompts, and the seconds taken."""
    sizes = []

    async def keep_calling(calls, random):
        for call in calls:
            await anyio.sleep(random.uniform(0, LONGEST_PAUSE))
            sizes.append(await send(*call))

    async with way(urls) as send:
        began = anyio.current_time()
        async with anyio.create_task_group() as tasks:
            for number, calls in enumerate(callers):
                tasks.start_soon(keep_calling, calls, Random(f"{seed} {number}"))
        return sum(sizes), anyio.current_time() - began


def measure(given, way, callers):
    room = 2 * (given.tokens + CALLS_EACH * TURN_TOKENS)
    flags = "--alias", MODEL, "--cache-ram", "0"  # or else it keeps old slots' prompts too
    with ExitStack() as stack:
        urls = [stack.enter_context(llama(given, SLOTS, room, *flags)) for _ in range(SERVERS)]
        sent, seconds = anyio.run(play, way, urls, callers, given.seed)
        counts = list(map(tokens_evaluated, urls))
    each = " + ".join(f"{count:,}" for count in counts)
    return f"{sum(counts):,} | {each} | {1 - sum(counts) / sent:.0%} | {seconds:.1f} s"


def main():
    works = {"conversations": conversations, "documents": documents}
    ways = {"fixed": fixed, "seawall": through_seawall, "round-robin": round_robin}
    parser = parser_for(__doc__)
    parser.add_argument("--smg", type=existing, help="the smg program, from that package")
    parser.add_argument("--tokens", type=int, default=600, help="of a document or a first turn")
    parser.add_argument("--works", nargs="+", choices=works, default=list(works))
    parser.add_argument("--ways", nargs="*", choices=ways, default=list(ways), help="besides smg")
    given = parser.parse_args()
    isolate()
    ways = {name: ways[name] for name in given.ways}
    if given.smg:
        ways["smg"] = partial(through_smg, given.smg)
    print("| Work | Routing | Prompt tokens evaluated | By each server | Cached | Time |")
    print("|---|---|--:|--:|--:|--:|", flush=True)
    for work in given.works:
        callers = list(works[work](given.tokens, Random(given.seed)))
        for name, way in ways.items():
            print(f"| {work} | {name} | {measure(given, way, callers)} |", flush=True)


if __name__ == "__main__":
    main()
