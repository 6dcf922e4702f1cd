"""Turning tokens into dollars. What has no rate is charged at a high guess, and marked."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from ..config import EndpointConfig, Price
from ..records import Itemised, Usage

_MILLION = 1e6
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
BATCH = "batch"  # the tier; where it has no rates, it costs half, as at OpenAI and Anthropic
_UNPRICED_TIER = 3.0  # times the standard rates; the listed priority tiers are 1.75 to 2.5
_UNPRICED_MODEL = 10.0  # times the rates of the model that called on it

PriceOf = Callable[[str], Price | None]  # finds a model that an answer names


class Unit(NamedTuple):
    """Something that is priced apart, at the `Price`'s rate of the same name."""

    side: str = ""  # "input" or "output" if it is a token, and otherwise it has a fee
    guess: float = 0.0  # near the dearest that is listed; without one, it costs as its side does
    is_counted: bool = True  # its side's count has it already


UNITS: Mapping[str, Unit] = {
    "cache_write_1h": Unit("input"),
    "image_input": Unit("input"),
    "video_input": Unit("input"),
    "audio_input": Unit("input", 40.0),
    "audio_output": Unit("output", 80.0),
    "image_output": Unit("output", 120.0),
    "video_output": Unit("output", 120.0),
    "other_input": Unit("input", is_counted=False),
    "other_output": Unit("output", is_counted=False),
    "web_search": Unit(guess=0.035),
    "file_search": Unit(guess=0.01),
    "generated_image": Unit(guess=0.25),
    "hosted_tool": Unit(guess=0.05),
}


def is_free(price: Price) -> bool:
    rates = (getattr(price, name, None) for name in ("input", "output", "request", *UNITS))
    return not any(rates) and all(map(is_free, price.tiers))


def rates_for(price: Price, input_tokens: float, service_tier: str = "") -> Price:
    """A long prompt, or a service tier that has rates, puts the whole call at them."""
    rates = price
    for wanted in ("", service_tier) if service_tier else ("",):
        fitting = (t for t in price.tiers if t.service_tier == wanted and input_tokens > t.above)
        rates = max(fitting, key=lambda tier: tier.above, default=rates)
    if rates.output is None and price.output is not None:  # it is as much dearer as its input
        dearer = max(1.0, rates.input / price.input) if price.input else 1.0
        return replace(rates, output=price.output * dearer)
    return rates


def in_tier(usage: Usage, service_tier: str) -> Itemised:
    itemised = usage if type(usage) is Itemised else Itemised(*astuple(usage))
    return replace(itemised, service_tier=service_tier)


def priced(usage: Usage, price: Price, price_of: PriceOf = lambda model: None) -> Usage:
    """The usage with its cost, unless it has output and the price has no rate for that."""
    if type(usage) is Itemised:
        return _itemised(usage, price, price_of)
    return _at(usage, rates_for(price, usage.input_tokens) if price.tiers else price, price.request)


def _at(usage: Usage, rates: Price, fee: float) -> Usage:
    prompt, output = usage.input_tokens, usage.output_tokens
    read, written = usage.cached_tokens, usage.cache_write_tokens
    cost = fresh * rates.input if (fresh := prompt - read - written) > 0 else 0.0
    if output > 0 and rates.output:
        cost += output * rates.output
    if read > 0:
        cost += read * (rates.input if rates.cached_input is None else rates.cached_input)
    if written > 0:
        cost += written * _write_rate(rates)
    usd = None if output and rates.output is None else cost / _MILLION + fee
    return Usage(prompt, output, read, usage.reasoning_tokens, written, usage.estimated, usd)


def _write_rate(rates: Price) -> float:
    return rates.input if rates.cache_write is None else rates.cache_write


def _itemised(usage: Itemised, price: Price, price_of: PriceOf) -> Usage:
    total = _tokens(usage, price, usage.service_tier)
    if usage.passes:
        runs = (_pass(*each, usage.service_tier, price, price_of) for each in usage.passes)
        total = max(sum(runs, Usage()), total, key=lambda each: each.cost or 0.0)
    if total.cost is None:
        return total
    cost, is_guess = total.cost * usage.surcharge + price.request, total.estimated
    for name, count in usage.units:
        if not (unit := UNITS[name]).side:
            if (fee := getattr(price, name)) is None and not is_free(price):
                fee, is_guess = unit.guess, True
            cost += count * (fee or 0.0)
    return replace(total, cost=cost, estimated=is_guess or usage.estimated)


def _pass(model: str, usage: Usage, service_tier: str, own: Price, price_of: PriceOf) -> Usage:
    if price := price_of(model) if model else own:
        return _tokens(usage, price, service_tier)
    return _scaled(_tokens(usage, own, service_tier), _UNPRICED_MODEL)


def _tokens(usage: Usage, price: Price, service_tier: str) -> Usage:
    """What the tokens cost, with no fees."""
    rates = rates_for(price, usage.input_tokens, service_tier)
    total = _at(usage, rates, 0.0)
    if total.cost is None or is_free(price):
        return total
    cost, is_guess = total.cost, total.estimated
    for name, count in usage.units if type(usage) is Itemised else ():
        if not (unit := UNITS[name]).side:
            continue
        counted = usual = getattr(rates, unit.side) or 0.0
        if name == "cache_write_1h":  # Anthropic, Bedrock and Vertex all charge twice the input
            counted, usual = _write_rate(rates), max(2 * usual, _write_rate(rates))
        if (rate := getattr(rates, name, None)) is None:
            rate = max(usual, unit.guess)
            is_guess = is_guess or rate > usual or not unit.is_counted
        cost += count * (rate - counted * unit.is_counted) / _MILLION
    total = replace(total, cost=max(0.0, cost), estimated=is_guess)
    if service_tier == rates.service_tier:
        return total
    if service_tier == BATCH:
        return replace(total, cost=max(0.0, cost) / 2)
    return _scaled(total, 1.0 if service_tier == "flex" else _UNPRICED_TIER)


def _scaled(usage: Usage, factor: float) -> Usage:
    return replace(usage, cost=usage.cost * factor, estimated=True) if usage.cost else usage


class Offer(Struct, frozen=True):
    """The terms on which one endpoint would answer."""

    price: Price
    keeps_limit: bool = True  # It sends the caller's limit on output.
    own_limit: int | None = None
    context_window: int | None = None

    def output_limit(self, asked: int | None) -> int | None:
        return asked if self.keeps_limit or asked == 0 else self.own_limit

    def most(self, prompt: float, output: float) -> float:
        """For plain text, with nothing read from the cache, and all of the prompt written to it."""
        rates = rates_for(self.price, prompt) if self.price.tiers else self.price
        rate = max(rates.input, rates.cache_write or 0.0)
        return (prompt * rate + output * (rates.output or 0.0)) / _MILLION + self.price.request


def offers(endpoints: Iterable[EndpointConfig]) -> tuple[Offer, ...]:
    """The different terms among these endpoints, in order. Each must have a price."""
    found: dict[Offer, None] = {}
    for endpoint in endpoints:
        assert isinstance(endpoint.price, Price)
        given = (endpoint.params.get(name) for name in _OUTPUT_LIMITS)
        own = max((limit for limit in given if isinstance(limit, int)), default=None)
        keeps = own is None and not any(name in endpoint.drop_params for name in _OUTPUT_LIMITS)
        found[Offer(endpoint.price, keeps, own, endpoint.context_window)] = None
    return tuple(found)


def has_price(endpoint: EndpointConfig, needs_output: bool) -> bool:
    price = endpoint.price
    return isinstance(price, Price) and not (needs_output and price.output is None)
