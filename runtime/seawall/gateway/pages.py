"""What the gateway answers by itself, with no call to a provider."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import asdict

from seawall_machines.money.balance import Balance

from ..core.calls.runtime import Runtime
from ..providers.apis.codec import Json, encode
from .calls import COST_DIGITS, Response
from .tenant_use import Tally


def json_page(content: Any, status: int = 200) -> Response:
    return Response(status, {"content-type": "application/json"}, encode(content))


def model(name: str) -> Json:
    """It has both OpenAI's fields and Anthropic's."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "seawall"}
    return openai | {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}


def model_list(names: Iterable[str]) -> Response:
    data = [model(name) for name in names]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    paging = {"has_more": False, "first_id": first, "last_id": last}
    return json_page({"object": "list", "data": data, **paging, "models": []})  # Codex needs that


def statistics(runtime: Runtime, tally: Tally) -> Json:
    """A cause is given by its kind alone, as a provider's words may quote a prompt."""
    endpoints = {
        name: asdict(each) | {"cause": each.cause and each.cause.summary}
        for name, each in runtime.statistics().items()
    }
    return {
        "endpoints": endpoints,
        "tenants": tenant_statistics(runtime, tally),
        "refused": tally.refused,
    }


def tenant_statistics(runtime: Runtime, tally: Tally) -> dict[str, Json]:
    waiting = {name: each.queued for name, each in runtime.tenant_statistics().items()}
    return {
        name: asdict(use) | {"queued": waiting.get(name, 0)} for name, use in tally.tenants.items()
    }


def balance_page(tenant: str | None, balance: Balance | None) -> Response:
    budget = None
    if balance:
        resets_at = datetime.fromtimestamp(balance.resets_at, UTC)
        sums = {name: round(getattr(balance, name), COST_DIGITS) for name in ("spent", "left")}
        budget = asdict(balance) | sums | {"resets_at": resets_at}
    return json_page({"tenant": tenant, "budget": budget})
