"""Real `llama-server` processes for a benchmark, and prompts for them. It needs Linux."""

import argparse
import logging
import re
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.gateway import launched
from benchmarks.isolation import is_isolated, run_isolated
from seawall.lab.live.plan import request_of

CHAT = "/v1/chat/completions"
WHOLE = {"ignore_eos": True, "temperature": 0}  # so that every run has the same to write
STARTUP = 120  # seconds


def parser_for(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("server", type=existing, help="the llama-server program")
    parser.add_argument("model", type=existing, help="a chat model's GGUF file")
    parser.add_argument("--threads", type=int, default=1, help="of each server")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def existing(name):
    """The whole path, since a server runs in a folder of its own."""
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"{name} is not a file")
    return str(Path(name).absolute())


def isolate():
    """Returns only in a copy of this program that can reach nothing but loopback."""
    if not is_isolated():
        sys.exit(run_isolated([sys.executable, *sys.orig_argv[1:]]))
    logging.disable(logging.WARNING)


@contextmanager
def llama(given, slots, slot_tokens, *flags):
    """The address of a new server, with nothing in its cache or its queue."""
    options = f"--host 127.0.0.1 --port PORT -np {slots} -c {slots * slot_tokens} --metrics"
    command = [given.server, "-m", given.model, "-t", str(given.threads), *options.split(), *flags]
    with launched(command, {}) as target:
        yield when_ready(f"http://127.0.0.1:{target.port}", "/health")


def when_ready(url, path):
    deadline = time.monotonic() + STARTUP
    while not httpx.get(url + path, trust_env=False).is_success:
        if time.monotonic() > deadline:
            raise SystemExit(f"{url}{path} was not ready in {STARTUP} s")
        time.sleep(0.1)
    return url


def tokens_evaluated(url):
    """The server's own count of the prompt tokens that it did not have cached."""
    metrics = httpx.get(f"{url}/metrics", trust_env=False).text
    return round(float(re.search(r"^llamacpp:prompt_tokens_total (\S+)", metrics, re.M)[1]))


def text_of(tokens, random):
    """It differs from every other from its first words on."""
    return request_of(tokens, 1, random).body["messages"][0]["content"]


def plain_client():
    return httpx.AsyncClient(trust_env=False, timeout=None)


async def post(client, url, messages, max_tokens, **fields):
    body = {"messages": messages, "max_tokens": max_tokens, **WHOLE, **fields}
    return (await client.post(url + CHAT, json=body)).raise_for_status().json()
