"""`seawall simulate`: a provider that misbehaves on request, for any HTTP client."""

from pathlib import Path

import anyio

from seawall_machines.failures.errors import ValidationError

from ..core.config.documents import convert, read_toml
from ..lab import Batches, Behaviour, Fail, Flex, Hang, Provider, Reset, serve
from ..lab.simulator.steps import Step
from .terminal import tell


async def simulate(
    behaviour: Path | None = None,
    /,
    *,
    port: int = 8080,
    script: str = "",
    rate: float | None = None,
    slots: int | None = None,
    first_token: float | None = None,
    fail_share: float | None = None,
    hang_share: float | None = None,
    api_key: str | None = None,
    seed: int = 0,
) -> None:
    """Serve a simulated provider on a loopback port, and print its base URL.

    Parameters
    ----------
    behaviour
        A TOML file of speeds, limits, faults and phases. Flags replace its keys.
    port
        0 takes any free port.
    script
        What the first requests get, in turn, as in 429,503,hang,reset.
    rate
        Requests a second. The rest get a 429.
    slots
        Answers written at once. The rest queue.
    first_token
        Seconds before an answer begins.
    fail_share
        The share of requests, from 0 to 1, that get a 503.
    hang_share
        The share of requests that get no response.
    api_key
        Any other key gets a 401.
    seed
        Fixes which requests fail or hang.
    """
    flags = {
        "requests": None if rate is None else {"rate": rate},
        "slots": slots,
        "first_token": first_token,
        "fail_share": fail_share,
        "hang_share": hang_share,
    }
    fields = read_toml(behaviour) if behaviour else {}
    convert(fields, Behaviour, str(behaviour))  # so that a fault of the file's names the file
    fields |= {name: value for name, value in flags.items() if value is not None}
    provider = Provider(
        *map(_step, script.replace(",", " ").split()),
        behaviour=convert(fields, Behaviour, "flags") if fields or behaviour else None,
        seed=seed,
        api_key=api_key,
        record=False,
        batches=Batches(time=60, validation=2, cancel_time=5),  # as someone is waiting
        flex=Flex(),
    )
    async with serve(provider, port=port) as base_url:
        print(base_url, flush=True)
        tell("Serving chat, Responses, messages, embeddings and batches. Ctrl-C stops it.")
        await anyio.sleep_forever()


def _step(word: str) -> Step:
    steps: dict[str, Step] = {str(status): Fail(status) for status in range(400, 600)}
    steps |= {"hang": Hang(), "reset": Reset()}
    if word not in steps:
        raise ValidationError(f"--script: {word!r} is not hang, reset or a status from 400 to 599")
    return steps[word]
