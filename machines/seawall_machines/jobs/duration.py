"""How long ordinary calls would take over many rows, by the limits that are declared."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from ..config import Config, Limits
from ..records import Usage

USUAL_OUTPUT = 500  # tokens, for a row that sets no limit
TOKENS_A_SECOND = 50
_FIRST_TOKEN = 1.0


class Part(Struct):
    """The rows of one model."""

    rows: int = 0
    usage: Usage = Usage()


def seconds_for(
    config: Config, parts: Mapping[str, Part], tenant: str | None, concurrency: int | None
) -> float:
    """With no `concurrency`, only limits by the minute count, and nothing is guessed."""

    def seconds(part: Part, limits: Limits) -> float:
        usage = part.usage
        busy = part.rows * _FIRST_TOKEN + usage.output_tokens / TOKENS_A_SECOND
        shares = (
            (busy, concurrency and limits.max_concurrency),
            (60 * part.rows, limits.requests_per_minute),
            (60 * usage.total_tokens, limits.tokens_per_minute),
            (60 * usage.input_tokens, limits.input_tokens_per_minute),
            (60 * usage.output_tokens, limits.output_tokens_per_minute),
        )
        return max((amount / limit for amount, limit in shares if limit), default=0.0)

    whole = Part(
        sum(part.rows for part in parts.values()), sum((p.usage for p in parts.values()), Usage())
    )
    times = [seconds(whole, Limits(max_concurrency=min(concurrency or 1, whole.rows)))]
    if tenant in config.tenants:
        times.append(seconds(whole, config.tenants[tenant]))
    groups = Counter[str]()
    for model, part in parts.items():
        own = [each for each in config.endpoints.values() if each.model == model]
        times.append(_side_by_side([seconds(part, each) for each in own]))
        if len(names := {each.limit_group for each in own}) == 1:
            name = names.pop() or ""
            groups[name] += round(seconds(part, config.limit_groups.get(name, Limits())))
    return max(*times, *groups.values(), 0)


def _side_by_side(times: list[float]) -> float:
    """How long replicas take together, where each alone would take that long."""
    return 1 / sum(1 / each for each in times) if times and all(times) else 0.0
