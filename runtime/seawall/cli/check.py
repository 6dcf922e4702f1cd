"""`seawall check`: is the config right, and does each endpoint answer?"""

from collections.abc import Iterator
from pathlib import Path

import anyio
from rich.console import Console
from rich.text import Text

from seawall_machines.config import Config, EndpointConfig, RequestClass, RetryPolicy
from seawall_machines.failures.errors import AgentError, ValidationError
from seawall_machines.fallback import FallbackConfig

from ..core.calls.runtime import open_runtime
from ..core.config.loading import load_config, standard_endpoint
from ..gateway.access import Access
from ..providers.auth.keyring import library_for
from ..providers.clouds.addresses import cloud_of
from ..stores.secret import given_secret
from ..suggestions import suggestion
from .terminal import find_config, quiet_log, safe_line

_ONE_TRY = RetryPolicy(
    request_classes={"foreground": RequestClass(max_consecutive_overload_retries=0)}
)


async def check(
    *, config: Path | None = None, model: str | None = None, timeout: float = 30
) -> int:
    """Validate the config, and send each enabled endpoint one small request.

    Parameters
    ----------
    config
        By default, seawall.toml.
    model
        Try only this model's endpoints. With no config, one such as openai/NAME.
    timeout
        Seconds to wait for each answer.
    """
    if not timeout > 0:
        raise ValidationError("--timeout must be a positive number of seconds")
    endpoints = _endpoints(find_config(config, model), model)
    console = Console(soft_wrap=True)
    width = max(len(safe_line(name)) for name in endpoints)
    enabled, failed = {name for name, each in endpoints.items() if each.enabled}, []

    def show(label: tuple[str, str], name: str, detail: str) -> None:
        console.print(Text.assemble(label, f"  {safe_line(name):{width}}  {safe_line(detail)}"))

    async def report(name: str) -> None:
        label = ("ok    ", "green")
        try:
            detail = await _try_alone(name, endpoints[name], timeout)
        except AgentError as error:
            failed.append(name)
            label, detail = ("FAILED", "bold red"), f"{error.subtype}: {error.message}"
        show(label, name, detail)

    with quiet_log():
        async with anyio.create_task_group() as tasks:
            for name in endpoints:
                if name in enabled:
                    tasks.start_soon(report, name)
                else:
                    show(("off   ", "yellow"), name, "disabled, so nothing was sent")
    print(f"{len(enabled) - len(failed)} of {len(enabled)} answered.")
    return 1 if failed else 0


def _endpoints(path: Path | None, model: str | None) -> dict[str, EndpointConfig]:
    if path is None:
        endpoint = standard_endpoint(model or "")
        return {endpoint.model: endpoint}
    config = load_config(path)
    Access(config)  # these two raise what `serve` would
    given_secret()
    for note in _lost_fallbacks(config.resolved):
        print(safe_line(note))
    endpoints, models = config.endpoints, config.names_for()
    if model and model not in models:
        raise ValidationError(f"unknown model {model!r}; {suggestion(model, models, 'models')}")
    return {n: each for n, each in endpoints.items() if not model or each.model == models[model]}


def _lost_fallbacks(config: Config) -> Iterator[str]:
    for name, tenant in config.tenants.items():
        allowed = tenant.models or []
        for model in allowed:
            if lost := [each for each in config.fallback.reach(model) if each not in allowed]:
                yield (
                    f"The tenant {name!r} does not fall back from {model!r} to"
                    f" {', '.join(map(repr, lost))}, which its `models` leaves out."
                )


async def _try_alone(name: str, endpoint: EndpointConfig, timeout: float) -> str:
    """In a runtime of its own, where no retry, replica or fallback can hide a failure."""
    alone = Config(
        endpoints={name: endpoint}, fallback=FallbackConfig(num_retries=0), retry_policy=_ONE_TRY
    )
    async with open_runtime(alone) as runtime:
        reply = await runtime.generate("Say OK.", timeout=timeout, max_tokens=16)
    return (
        f"{endpoint.upstream_model} answered in {reply.attempts[-1].latency:.2f} s{_how(endpoint)}"
    )


def _how(endpoint: EndpointConfig) -> str:
    """On a cloud, the config alone does not say whose credentials were used."""
    if not (cloud := cloud_of(endpoint)):
        return ""
    library = library_for(endpoint)
    return f" on {cloud}, " + (f"signed in by {library.title}" if library else "with a key")
