"""What an attempt can cost at most, and what to charge when its provider does not say.

A ceiling comes only from the request and the model's limits, so a budget may rest on it. An
estimate also learns from the answers that were counted, and errs high.
"""

from collections import defaultdict
from enum import Enum, auto
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from ..failures.errors import AgentError
from ..records import Extent, Itemised, Usage
from ..ticket import Demand
from .habits import Habits
from .prices import BATCH, UNITS, Offer, PriceOf, is_free, priced


class MeterTuning(Struct, frozen=True):
    window: int = 2**20  # the context window, where none is declared or listed
    longest: int = 2**17  # the most output, where the request sets no limit
    shortest: int = 16  # a lower limit may be raised to this, for an API that takes no less
    expected: int = 8192  # the least output expected with no limit, or the margin times the longest
    template: int = 1000  # the most that a provider adds around a prompt and its tools
    tool_uses: int = 20  # the most fees for one hosted tool
    unseen: int = 200_000  # the likely size of a file or other hidden input, or the largest seen
    speed: float = 200.0  # output tokens a second, or the margin times the fastest seen
    unheard: int = 32_768  # a plain answer with no limit, until one has been counted
    running_on: float = 4.0  # how long such an answer may go on, for the time that it was awaited
    margin: float = 2.0
    notice: float = 1.0  # seconds for which a provider may go on before it sees us leave


class Fate(Enum):
    """What became of the output of an attempt, as far as its bill goes."""

    WHOLE = auto()  # it ended, and all of it arrived
    REFUSED = auto()  # it was never begun, though the prompt may have been read
    CUT = auto()  # it broke or hung, or it was a stream, whose closing most providers notice
    UNHEARD = auto()  # a plain call's caller left, and its provider may write on to the end


def fate_of(error: AgentError, is_stream: bool, has_left: bool) -> Fate:
    if error.status not in (None, 200) and error.subtype not in ("timeout", "server_error"):
        return Fate.REFUSED
    return Fate.UNHEARD if has_left and not is_stream else Fate.CUT


class Quote(Struct, frozen=True, gc=False):
    """USD for one attempt."""

    ceiling: float
    reserve: float  # the same, unless it sets no limit on its output
    least: float  # what it asks for outright
    likely: float  # its estimate, if it were cut off at once
    per_second: float = 0.0  # what that estimate then grows by


class Meter:
    """For the endpoints that have the same model and terms. `own` is what their `params` add."""

    def __init__(
        self, offer: Offer, own: Extent, price_of: PriceOf, tuning: MeterTuning = MeterTuning()
    ) -> None:
        self.offer = offer
        self.is_free = is_free(offer.price)
        self._own = own if own != Extent() else None
        self._price_of = price_of
        self._tuning = tuning
        self._window = offer.context_window or tuning.window
        # A tenant that pays has its own, or another's answers could raise its charges.
        self._habits: defaultdict[str | None, Habits] = defaultdict(Habits)

    def habits_of(self, demand: Demand) -> Habits:
        return self._habits[demand.tenant if demand.is_granted else None]

    def counted(self, usage: Usage, habits: Habits, choices: int, seconds: float) -> Usage:
        """The charge for an answer whose provider has stated its cost or its counts."""
        habits.learn(usage, choices, seconds, self._window)
        return usage if usage.cost is not None else priced(usage, self.offer.price, self._price_of)

    def estimated(
        self, seen: Usage, habits: Habits, extent: Extent, seconds: float, fate: Fate
    ) -> Usage:
        """The charge for any other attempt. `seen` is what was stated or had arrived."""
        extent = self._with_own(extent)
        if extent.outlives and fate is not Fate.REFUSED:
            return replace(self._ceiling(extent, self._most_output(extent)), estimated=True)
        output: float = seen.output_tokens
        if seen.estimated or not output or fate is not Fate.WHOLE:
            guess = self._output(habits, extent, seconds, fate)
            guess = max(guess, output * self._tuning.margin if seen.estimated else 0)
            output = max(output, min(guess, self._most_output(extent)))
        prompt = seen.input_tokens or self._likely_prompt(habits, extent)
        if extent.reads_on and fate is Fate.CUT:  # the count at a stream's start leaves that out
            prompt = max(prompt, self._likely_prompt(habits, extent))
        usage = self._usage(extent, prompt, output, 1)
        if seen.input_tokens:
            cache = {
                "cached_tokens": seen.cached_tokens,
                "cache_write_tokens": seen.cache_write_tokens,
            }
            usage = replace(usage, **cache)
            if type(usage) is Itemised:  # the count says how much of the prompt was written
                units = dict(usage.units) | {"cache_write_1h": seen.cache_write_tokens}
                usage = replace(usage, units=tuple((k, units[k]) for k, _ in usage.units))
        return replace(self._priced(usage), estimated=True)

    def quote(self, extent: Extent, demand: Demand) -> Quote:
        extent, offer, habits = self._with_own(extent), self.offer, self.habits_of(demand)
        most, limit = self._most_output(extent), offer.output_limit(extent.output)
        reserve = ceiling = self._ceiling(extent, most).cost or 0.0
        least = offer.most(demand.prompt_tokens, extent.choices * (limit or 0))
        if extent.outlives:
            return Quote(ceiling, ceiling, least, ceiling)
        if limit is None and habits.longest:
            expected = max(self._tuning.expected, self._tuning.margin * habits.longest)
            reserve = self._ceiling(extent, min(most, extent.choices * expected)).cost or 0.0
        output = min(self._output(habits, extent, 0.0, Fate.CUT), most)
        likely = self._priced(self._usage(extent, self._likely_prompt(habits, extent), output, 1))
        rate = extent.choices * (offer.price.output or 0.0) / 1e6
        return Quote(ceiling, reserve, least, likely.cost or 0.0, rate * self._speed(habits))

    def ceiling(self, extent: Extent) -> float:
        extent = self._with_own(extent)
        return self._ceiling(extent, self._most_output(extent)).cost or 0.0

    def _speed(self, habits: Habits) -> float:
        return max(self._tuning.speed, self._tuning.margin * habits.fastest)

    def _with_own(self, extent: Extent) -> Extent:
        if not self._own:
            return extent
        whole = extent + self._own
        return replace(whole, service_tier=BATCH) if extent.service_tier == BATCH else whole

    def _ceiling(self, extent: Extent, output: float) -> Usage:
        seen = extent.most_prompt + self._tuning.template
        prompt = self._fitted(self._window if extent.is_open else seen, extent)
        return self._priced(self._usage(extent, prompt, output, self._tuning.tool_uses))

    def _most_output(self, extent: Extent) -> int:
        if self.offer.price.output is None:
            return 0
        tuning, limit = self._tuning, self.offer.output_limit(extent.output)
        most = tuning.longest if limit is None else limit and max(limit, tuning.shortest)
        return extent.choices * min(
            max(most, min(extent.rival_limit, tuning.longest)), self._window
        )

    def _likely_prompt(self, habits: Habits, extent: Extent) -> float:
        unseen = max(self._tuning.unseen, habits.largest) if extent.is_open else 0
        return self._fitted(extent.likely_prompt + unseen, extent)

    def _fitted(self, prompt: float, extent: Extent) -> float:
        """Texts to embed have a window each."""
        return prompt if extent.output == 0 else min(prompt, self._window)

    def _output(self, habits: Habits, extent: Extent, seconds: float, fate: Fate) -> float:
        """Reasoning may be hidden, so it goes by the time taken, and not by what arrived."""
        tuning = self._tuning
        if fate is Fate.REFUSED:
            return 0.0
        if fate is Fate.WHOLE:
            return extent.choices * self._speed(habits) * seconds
        usual, written = habits.mean, self._speed(habits) * (seconds + tuning.notice)
        if fate is Fate.UNHEARD:  # callers tend to leave the longest answers
            usual, written = habits.longest, written * tuning.running_on
            usual = (
                usual or self.offer.output_limit(extent.output) or tuning.unheard / tuning.margin
            )
        return extent.choices * max(tuning.margin * usual, written)

    def _usage(self, extent: Extent, prompt: float, output: float, tool_uses: int) -> Usage:
        """With nothing read from the cache, and every token of the dearest kind asked for."""
        read, price = ceil(prompt), self.offer.price
        is_written = "cache_write_1h" in extent.units or (price.cache_write or 0) > price.input
        counts = read, ceil(output), 0, 0, read * is_written
        if not (extent.units or extent.service_tier or extent.models or extent.surcharge != 1):
            return Usage(*counts)
        sizes = {"input": read, "output": ceil(output)}
        units = tuple((name, sizes.get(UNITS[name].side, tool_uses)) for name in extent.units)
        own = Itemised(*counts, units=units)
        passes = (("", own), *((model, own) for model in extent.models)) if extent.models else ()
        return replace(
            own, service_tier=extent.service_tier, passes=passes, surcharge=extent.surcharge
        )

    def _priced(self, usage: Usage) -> Usage:
        """A provider may answer in the standard tier, whatever tier a call asked for."""
        charge = priced(usage, self.offer.price, self._price_of)
        if type(usage) is Itemised and usage.service_tier not in ("", BATCH):
            standard = self._priced(replace(usage, service_tier=""))
            return max(charge, standard, key=lambda each: each.cost or 0.0)
        return charge
