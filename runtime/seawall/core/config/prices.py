"""Finding an endpoint's price in the data that comes with genai-prices. Nothing is fetched."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib.util import find_spec
from typing import Any

import httpx
from msgspec.structs import replace

from seawall_machines.config import EndpointConfig, Price
from seawall_machines.money.prices import is_free

from ...providers.clouds.addresses import cloud_of
from ...providers.profiles import Profile, profile_for

# Each rate of a `Price`, by its name in the list.
_RATES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "audio_input": "input_audio_mtok",
    "audio_output": "output_audio_mtok",
    "image_input": "input_image_mtok",
    "image_output": "output_image_mtok",
    "video_input": "input_video_mtok",
}
_FEES = {
    "request": "requests_kcount",
    "web_search": "web_searches_kcount",
    "file_search": "storage_searches_kcount",
}
_SELLERS = {"bedrock": "aws", "bedrock-mantle": "aws", "vertex": "google", "azure": "azure"}
_RESERVED = ("localhost", "local", "internal", "test", "example", "invalid", "example.com")


def has_library() -> bool:
    return find_spec("genai_prices") is not None


@cache
def library() -> Any:
    """None without the extra. It is slow to load, so that waits until it is needed."""
    if not has_library():
        return None
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


def with_price(endpoint: EndpointConfig) -> EndpointConfig:
    """With the listed price and context window, if it has no price of its own and there is one."""
    if isinstance(endpoint.price, str):
        provider, _, model = endpoint.price.partition("/")
        info = _find(model, provider, None) if provider else None
    elif endpoint.price is None and _may_be_a_provider(endpoint.base_url):
        info = next(filter(None, _listings(endpoint)), None)
    else:
        return endpoint
    if not (price := info and _price(info)):
        return endpoint
    window = endpoint.context_window or info.context_window
    return replace(endpoint, price=price, context_window=window)


def listed_beside(model: str, base_url: str) -> Price | None:
    """The price of another model at that address, or else at its maker's."""
    info = _find(model, None, base_url) or _find(model, None, None)
    return _price(info) if info else None


def cheaper_tiers(endpoint: EndpointConfig) -> Sequence[str]:
    """Another seller has terms of its own. An address that names none may be a maker's proxy."""
    if endpoint.cheaper_tiers is not None:
        return endpoint.cheaper_tiers
    profile, price = profile_for(endpoint), endpoint.price
    if cloud_of(endpoint) or (isinstance(price, Price) and is_free(price)):
        return ()
    if profile == Profile() and not _may_be_a_provider(endpoint.base_url):
        return ("batch",) if endpoint.dialect == "anthropic" else ("batch", "flex")
    return profile.cheaper_tiers


def _may_be_a_provider(url: str) -> bool:
    host = httpx.URL(url).host
    is_named = "." in host and not host.rpartition(".")[2].isdigit()
    return is_named and not f".{host}".endswith(tuple(f".{each}" for each in _RESERVED))


def _listings(endpoint: EndpointConfig) -> Iterator[Any]:
    """The list knows one host for each seller, and its own spelling of each model."""
    model, url = endpoint.upstream_model, httpx.URL(endpoint.base_url)
    yield _find(model, None, endpoint.base_url)
    if seller := _SELLERS.get(cloud_of(endpoint) or ""):
        for name in (model, model.partition("/")[2], f"{model}-1:0", f"{model}-v1:0"):
            yield _find(name, seller, None)
    if (parent := url.host.partition(".")[2]).startswith("api."):  # a region's own host
        yield _find(model, None, f"https://{parent}{url.path}")


def _find(model: str, provider: str | None, url: str | None) -> Any:
    if model and library():
        with suppress(LookupError):
            return library().find_provider_model(model, None, provider, url)[1]
    return None


def _price(info: Any) -> Price | None:
    # Where the rates change with the time of day, the dearest keeps a budget safe.
    hours = [datetime.now(UTC) + timedelta(hours=hour) for hour in range(24)]
    when = max(hours, key=lambda hour: _rate(info.get_prices(hour).input_mtok, 0) or 0.0)
    listed = info.get_prices(when)
    if listed.input_mtok is None:  # it is sold by some other unit than tokens
        return None
    base, *tiers = _tiers(listed, "")
    contexts = {tuple(each.when.items()) for each in info.price_variants or ()}
    for (key, name), *others in sorted(contexts):
        if key in ("service_tier", "speed") and name != "default" and not others:
            tiers += _tiers(info.get_prices(when, {key: name}), name)
    fees = {name: _rate(getattr(listed, theirs), 0) for name, theirs in _FEES.items()}
    each: dict[str, Any] = {name: usd / 1000 for name, usd in fees.items() if usd is not None}
    return replace(base, tiers=tuple(tiers), **each)


def _tiers(listed: Any, service_tier: str) -> Iterator[Price]:
    given = {name: getattr(listed, theirs) for name, theirs in _RATES.items()}
    starts = {tier.start for each in given.values() for tier in getattr(each, "tiers", ())}
    for start in sorted({0, *starts}):
        rates: dict[str, Any] = {name: _rate(each, start) for name, each in given.items()}
        if rates["audio_input"] is None:  # the list has a rate for it wherever that differs
            rates["audio_input"] = rates["input"]
        yield Price(**rates, above=start, service_tier=service_tier)


def _rate(listed: Any, start: int) -> float | None:
    if not hasattr(listed, "tiers"):
        return None if listed is None else float(listed)
    return float([listed.base, *(tier.price for tier in listed.tiers if tier.start <= start)][-1])
