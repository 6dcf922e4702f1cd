"""Merging each `[providers.NAME]` table into its endpoints, which are all that the rest sees."""

from collections.abc import Iterator
from typing import Any

import httpx
import msgspec
from msgspec.structs import replace

from seawall_machines.config import Config, EndpointConfig, ProviderConfig

from ...suggestions import suggestion


def with_listed_models(config: Config) -> Config:
    """With an endpoint for each of the providers' `models`. A table of its name adds to it."""
    listed = {}
    for name, provider in config.providers.items():
        for model in provider.models:
            own = config.endpoints.get(f"{name}/{model}", EndpointConfig())
            listed[f"{name}/{model}"] = replace(
                own,
                provider=own.provider or name,
                model=own.model or model,
                upstream_model=own.upstream_model or model,
            )
    return replace(config, endpoints=listed | config.endpoints | listed)


def provider_faults(config: Config) -> Iterator[tuple[str, str]]:
    for name, endpoint in config.endpoints.items():
        if endpoint.provider is None:
            if not endpoint.base_url:
                yield f"endpoints.{name}.base_url", "missing; add it, or name a `provider`"
        elif (provider := config.providers.get(endpoint.provider)) is None:
            hint = suggestion(endpoint.provider, config.providers, "providers")
            yield f"endpoints.{name}.provider", f"there is no such provider; {hint}"
        elif _is_elsewhere(endpoint, provider) and (kept := _credentials_left(endpoint, provider)):
            yield (
                f"endpoints.{name}.base_url",
                f"is not at the scheme, host and port of the provider {endpoint.provider!r}, whose"
                f" {', '.join(kept)} would be sent there; state each here, or leave out `provider`",
            )
    named = {each.provider for each in config.endpoints.values()}
    for name in (name for name in config.providers if name not in named):
        yield f"providers.{name}", "no endpoint has it as its `provider`, and it lists no `models`"


def merged(endpoint: EndpointConfig, config: Config) -> EndpointConfig:
    if endpoint.provider is None:
        return endpoint
    provider = config.providers[endpoint.provider]
    fields = _inherited(endpoint, provider) | {
        "provider": None,
        "enabled": provider.enabled and endpoint.enabled,
        "headers": _inherited_headers(endpoint, provider) | endpoint.headers,
        "params": provider.params | endpoint.params,
        "drop_params": [*dict.fromkeys(provider.drop_params + endpoint.drop_params)],
    }
    return replace(endpoint, **fields)


def place_of(config: Config, name: str, key: str) -> str:
    """Where a key of that endpoint, such as "headers.x-team", was written."""
    endpoint, (field, _, entry) = config.endpoints[name], key.partition(".")
    if provider := config.providers.get(endpoint.provider or ""):
        is_own = entry in getattr(endpoint, field) if entry else field in _stated(endpoint)
        if not is_own and field in _stated(provider):
            return f"providers.{endpoint.provider}.{key}"
    return f"endpoints.{name}.{key}"


def _stated(table: EndpointConfig | ProviderConfig) -> list[str]:
    return list(msgspec.to_builtins(table))  # which leaves out the defaults


def _inherited(endpoint: EndpointConfig, provider: ProviderConfig) -> dict[str, Any]:
    own = (*_stated(endpoint), "models")
    return {key: getattr(provider, key) for key in _stated(provider) if key not in own}


def _inherited_headers(endpoint: EndpointConfig, provider: ProviderConfig) -> dict[str, str]:
    own = {name.lower() for name in endpoint.headers}
    return {name: value for name, value in provider.headers.items() if name.lower() not in own}


def _credentials_left(endpoint: EndpointConfig, provider: ProviderConfig) -> list[str]:
    """`cloud` is one, as it sends this machine's own login."""
    inherited = _inherited(endpoint, provider)
    keys = ["api_key_env"] * ("api_key_env" in inherited)
    keys += ["cloud"] * (inherited.get("cloud", "none") != "none")
    return keys + [f"headers.{name}" for name in _inherited_headers(endpoint, provider)]


def _is_elsewhere(endpoint: EndpointConfig, provider: ProviderConfig) -> bool:
    if not endpoint.base_url:
        return False
    own, shared = (httpx.URL(each.base_url.strip()) for each in (endpoint, provider))
    return (own.scheme, own.host, own.port) != (shared.scheme, shared.host, shared.port)
