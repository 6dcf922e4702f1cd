"""Are people's questions answered while a backlog runs on a real `llama-server`?

    python -m benchmarks.llama_backlog path/to/llama-server MODEL.gguf [--threads 2]

The server has 4 slots. 40 background calls with 400-token prompts start at once, and until they
end a short question comes every 4 s. It may take as long as ten of those calls.

The backlog first runs alone, sent all at once by a plain client, which gives its full speed and the
time of one call. Each run has a new server. With a much faster model, shorten `--every` to match.
"""

from contextlib import suppress
from random import Random
from statistics import median

import anyio

import seawall
from benchmarks.llama_servers import WHOLE, isolate, llama, parser_for, plain_client, post, text_of

SLOTS, SLOT_TOKENS = 4, 1024
CALLS, PROMPT_TOKENS, OUTPUT_TOKENS = 40, 400, 8
QUESTION_TOKENS = 12
PATIENCE = 10  # background calls
WAYS = {"untold": {}, "declared": {"max_concurrency": 2}}


def backlog(seed):
    random = Random(seed)
    return [[{"role": "user", "content": text_of(PROMPT_TOKENS, random)}] for _ in range(CALLS)]


async def alone(url, prompts):
    """The backlog's seconds."""
    async with plain_client() as client:
        began = anyio.current_time()
        async with anyio.create_task_group() as calls:
            for prompt in prompts:
                calls.start_soon(post, client, url, prompt, OUTPUT_TOKENS)
        return anyio.current_time() - began


async def with_questions(endpoint, prompts, every, timeout):
    """The backlog's seconds and its answers, the questions asked, and each answered one's time."""
    answers, questions, waits, random = [], [], [], Random("questions")

    async def work(prompt):
        with suppress(seawall.AgentError):
            options = {"max_tokens": OUTPUT_TOKENS, "request_class": "background"}
            answers.append(await runtime.generate(prompt, **options))

    async def ask(question):
        asked = anyio.current_time()
        with suppress(seawall.AgentError):
            await runtime.generate(question, max_tokens=OUTPUT_TOKENS, timeout=timeout)
            waits.append(anyio.current_time() - asked)

    async def keep_asking():
        with asking:
            while True:
                await anyio.sleep_until(began + every * (len(questions) + 1))
                questions.append(text_of(QUESTION_TOKENS, random))
                people.start_soon(ask, questions[-1])

    async with (
        seawall.open_runtime({"endpoints": {"llama": endpoint}}) as runtime,
        anyio.create_task_group() as people,
    ):
        began, asking = anyio.current_time(), anyio.CancelScope()
        people.start_soon(keep_asking)
        async with anyio.create_task_group() as calls:
            for prompt in prompts:
                calls.start_soon(work, prompt)
        seconds = anyio.current_time() - began
        asking.cancel()
    return seconds, len(answers), len(questions), waits


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--every", type=float, default=4, help="seconds between questions")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    given = parser.parse_args()
    isolate()
    prompts = backlog(given.seed)
    with llama(given, SLOTS, SLOT_TOKENS) as url:
        least = anyio.run(alone, url, prompts)
    timeout = PATIENCE * least / CALLS
    print(f"Alone, the backlog takes {least:.1f} s, so a question has {timeout:.1f} s.\n")
    print("| Limit | Questions answered | Median | Slowest | Backlog answered | Its speed |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    for way in given.ways:
        with llama(given, SLOTS, SLOT_TOKENS) as url:
            endpoint = {"base_url": f"{url}/v1", "params": WHOLE, **WAYS[way]}
            seconds, done, asked, waits = anyio.run(
                with_questions, endpoint, prompts, given.every, timeout
            )
        times = f"{median(waits):.1f} s | {max(waits):.1f} s" if waits else "- | -"
        speed = done / CALLS * least / seconds
        print(
            f"| {way} | {len(waits)} of {asked} | {times} | {done} of {CALLS} | {speed:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
