"""`--max-cost`, which is a budget for the run's tenant, so that calls under way count too."""

from collections.abc import Iterable
from math import inf

from msgspec.structs import replace

from seawall_machines.config import Budget, Config, TenantConfig
from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.job import Job

from ...core.calls.runtime import Runtime
from ...core.config.prices import has_library
from ...core.deposits import spent_so_far
from ...extras import install_advice

OWN_TENANT = "seawall run"  # for a run that names none


def check_prices(config: Config) -> None:
    for name, endpoint in config.endpoints.items():
        if not endpoint.price:
            extra = "" if has_library() else f", or {install_advice('prices')}"
            raise ValidationError(
                f"--max-cost needs prices, and the endpoint {name!r} has none; "
                f"give it a `price` in a config{extra}"
            )


async def limit_cost(runtime: Runtime, tenant: str, usd: float, batches: Iterable[Job]) -> None:
    """A budget that the tenant has already still holds. `batches` are those that it takes over."""
    config = runtime.config
    listed = config.tenants.get(tenant, TenantConfig())
    own = listed.budget or Budget(inf, "month")
    spent, deposited = await spent_so_far(runtime, tenant, own.per)
    # What those cost counts as this run's, or the return of their deposits would raise its limit.
    held = (job.submission for job in batches if job.request.tenant == tenant)
    deposits = sum(each.deposit.usd for each in held if each and each.deposit)
    spent -= min(deposits, deposited)
    budget = replace(own, usd=min(own.usd, spent + usd))
    tenants = config.tenants | {tenant: replace(listed, budget=budget)}
    await runtime.reload(replace(config, tenants=tenants))
