"""A bad day, written down: how the providers behave, what load arrives, and Seawall's config."""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import groupby
from math import ceil, inf
from pathlib import Path
from random import Random
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict, force_setattr, replace

from seawall_machines.config import FOREGROUND, Config, Section, policies
from seawall_machines.failures.errors import ValidationError

from ...core.config.documents import convert, read_toml
from ...core.config.loading import load_config
from ...suggestions import suggestion
from ..simulator.behaviour import Behaviour, Time
from ..simulator.vendors import vendor_of
from .loads import Call, Load, Span
from .trace import Trace, read_trace

MAX_CALLS = 2_000_000
LONGEST = 1e7  # seconds
ROLES = ("primary", "sibling", "fallback")
BUILT_IN = {
    path.stem.partition("-")[2]: path
    for path in sorted(Path(__file__).parent.with_name("scenarios").glob("*.toml"))
}
"""The built-in scenarios' files, by name."""


class Scenario(Section, frozen=True, kw_only=True):
    """Simulated providers, the loads that call them, and the config to try."""

    name: str = ""
    description: str = ""
    duration: Span = 0  # for which calls arrive; by default, to the end of the traces
    drain: Time | None = None  # how much longer a call with no deadline has
    providers: Annotated[dict[str, Behaviour], Meta(min_length=1)]  # by endpoint name
    loads: Annotated[tuple[Load, ...], Meta(min_length=1, max_length=100)]
    processes: Annotated[int, Meta(ge=1, le=100)] = 1  # clients that cannot see each other
    config: dict[str, Any] = field(default_factory=dict)  # a seawall.toml; needs no base_url

    def __post_init__(self) -> None:
        ends = [load.trace_end for load in self.loads if load.trace]
        if not self.duration:
            if not ends:
                raise ValueError("`duration` is missing; only a scenario with a trace needs none")
            if max(ends) > LONGEST:
                raise ValueError(
                    f"the trace lasts {max(ends):,.0f} s, and the limit is {LONGEST:,.0f}; "
                    "give a `duration` or a `speed`"
                )
            force_setattr(self, "duration", float(ceil(max(ends))))
        if self.drain is None:
            force_setattr(self, "drain", FOREGROUND.timeout if ends else 0.0)
        if any(load.start >= self.duration for load in self.loads):
            raise ValueError("every load must start before `duration`")
        if (expected := self.expected_calls) > MAX_CALLS:
            raise ValueError(f"the loads make {expected:,.0f} calls; the limit is {MAX_CALLS:,}")
        if any((load.process or 0) >= self.processes for load in self.loads):
            raise ValueError("a load's `process` counts from 0, and must be less than `processes`")
        limits: dict[str, object] = {}
        for behaviour in self.providers.values():
            if account := behaviour.account:
                timeline = [(at, b.like, vendor_of(b).limits) for at, b in behaviour.timeline()]
                own = [next(same) for _, same in groupby(timeline, lambda entry: entry[1:])]
                if limits.setdefault(account, own) != own:
                    raise ValueError(f"the providers on account {account!r} differ in their limits")

    def config_at(self, base_urls: Mapping[str, str]) -> Config:
        """The config, with every endpoint at its simulated provider and without credentials."""
        where = self.name or "scenario"
        given = convert(self.config, _Endpoints, where).endpoints
        if unknown := given.keys() - self.providers.keys():
            raise ValidationError(
                f"{where}: the endpoint {min(unknown)!r} needs a [providers] table"
            )
        nowhere = {"base_url": "http://nowhere.invalid", "cloud": None}
        endpoints = {}
        for name, behaviour in self.providers.items():
            if "provider" in given.get(name, {}):  # which gives its address and its dialect
                endpoints[name] = given[name]
                continue
            endpoint = {"dialect": vendor_of(behaviour).dialect} | given.get(name, {})
            if "base_url" not in endpoint and behaviour.like not in (None, "vllm"):
                endpoint = {"hosted": True} | endpoint  # as that provider's own address would say
            endpoints[name] = endpoint if "base_url" in endpoint else endpoint | nowhere
        try:  # at the real addresses first, by which prices are listed
            config = load_config(self.config | {"endpoints": endpoints}, need_keys=False)
        except ValidationError as error:
            raise ValidationError(f"{where}: {error}") from None
        for name in (name for name in config.endpoints if name not in self.providers):
            raise ValidationError(f"{where}: the endpoint {name!r} needs a [providers] table")
        self._check_names(config, where)
        simulated = {
            name: replace(
                endpoint,
                base_url=base_urls.get(name, "http://nowhere.invalid"),
                cloud=None,
                api_key_env=None,
                api_key_header=None,
                headers={},
            )
            for name, endpoint in config.endpoints.items()
        }
        return replace(config.resolved, endpoints=simulated)

    def _check_names(self, config: Config, where: str) -> None:
        models = config.names_for()
        classes = policies(config.retry_policy)
        for load in self.loads:
            places = {(load.request_class, load.model): "a load"}
            if isinstance(trace := load.trace, Trace):
                for kind, line in trace.kinds.items():
                    places.setdefault(kind, f"line {line} of {trace.path}")
            for (request_class, model), place in places.items():
                if model and model not in models:
                    hint = suggestion(model, models, "models")
                    raise ValidationError(f"{where}: {place} names the model {model!r}; {hint}")
                if request_class and request_class not in classes:
                    hint = suggestion(request_class, classes, "request classes")
                    raise ValidationError(
                        f"{where}: {place} names the class {request_class!r}; {hint}"
                    )

    def calls(self, seed: int) -> list[Call]:
        """Every arrival, in order. They depend on nothing but the seed.

        A session's later turns stand at their earliest times: as if answers took no time.
        """
        config = self.config_at({})
        first = next(iter(config.endpoints.values())).model
        # A timeout that the config sets says how long callers wait, whichever client serves them.
        own = config.retry_policy.request_classes
        timeouts = {name: each.timeout for name, each in own.items() if each.timeout}
        classes = policies(config.retry_policy)
        calls: list[Call] = []
        for number, written in enumerate(self.loads):
            load = replace(written, model=config.model_of(written.model or first))
            random = Random(f"{seed} load {number}")
            # A day's trace must not leave the morning's calls waiting until the evening.
            waits = (
                {name: each.timeout for name, each in classes.items()} if load.trace else timeouts
            )
            calls += load.calls(
                self.duration, self.drain or 0, waits, self.processes, random, len(calls)
            )
        return sorted(calls, key=lambda call: call.at)

    def _changed(self, **changes: Any) -> "Scenario":
        """A copy that has been through the checks again."""
        return Scenario(**asdict(self) | changes)

    def scaled(self, factor: float) -> "Scenario":
        """This scenario with `factor` times the calls in each load, over the same time."""
        try:
            if not 0 < factor < inf:
                raise ValueError("the factor must be a number above 0")
            loads = tuple(load.scaled(factor) for load in self.loads)
            return self._changed(loads=loads)
        except ValueError as error:
            where = self.name or "scenario"
            raise ValidationError(f"{where} at {factor:g} times its load: {error}") from None

    @property
    def expected_calls(self) -> float:
        """How many calls its loads make, on average."""
        return sum(load.expected_calls(self.duration) for load in self.loads)

    @property
    def trace_files(self) -> list[str]:
        """The paths of its loads' traces."""
        return [load.trace.path for load in self.loads if isinstance(load.trace, Trace)]

    def with_own_config(self, source: str | Path) -> "Scenario":
        """This scenario, checked, with a provider for each replica of a model that it names.

        Errors name `source`, which it was read from.
        """
        given = convert(self.config, _Endpoints, str(source)).endpoints
        models = {name: str(endpoint.get("model") or name) for name, endpoint in given.items()}
        named = _named(self.providers, models)
        providers: dict[str, Behaviour] = {}
        for name, behaviour in self.providers.items():
            replicas = [each for each in named if each != name and named[each] is behaviour]
            providers |= dict.fromkeys(replicas or [name], behaviour)
        scenario = replace(self, providers=providers)
        replace(scenario, name=str(source)).config_at({})
        return scenario

    def with_config(self, path: str | Path, others: Iterable[str | Path] = ()) -> "Scenario":
        """This scenario for a user's seawall.toml, whose keys need not be set.

        `others` are the configs that it is compared with. A provider may be in only one of them.
        """
        config = load_config(path, need_keys=False)
        known = set(ROLES)
        for each in config, *(load_config(other, need_keys=False) for other in others):
            known |= {*each.endpoints, *(endpoint.model for endpoint in each.endpoints.values())}
        if unknown := self.providers.keys() - known:
            raise ValidationError(
                f"{self.name}: the provider {min(unknown)!r} is no endpoint or model of {path}, "
                f"and no role; {suggestion(min(unknown), known, 'names')}"
            )
        models = {name: endpoint.model for name, endpoint in config.endpoints.items()}
        primary = "primary" if "primary" in models else next(iter(models))
        named = _named(self.providers, models)
        first = self.providers.get("primary") or next(iter(self.providers.values()))
        providers = {}
        for name in sorted(models, key=lambda name: name != primary):
            role = ROLES[0 if name == primary else 1 if models[name] == models[primary] else 2]
            like = next((named[each] for each in named if models[each] == models[name]), first)
            healthy = replace(like, phases=(), fail_share=0, hang_share=0, account=None)
            providers[name] = named.get(name) or self.providers.get(role, healthy)
        theirs = msgspec.to_builtins(config)
        for name, endpoint in config.endpoints.items():
            theirs["endpoints"][name]["dialect"] = endpoint.dialect  # theirs, even if the default
        policy = theirs.setdefault("retry_policy", {})
        ours = self.config.get("retry_policy", {}).get("request_classes", {})
        policy["request_classes"] = ours | policy.get("request_classes", {})
        try:
            scenario = self._changed(providers=providers, config=theirs)
        except ValueError as error:
            raise ValidationError(f"{self.name} with {path}: {error}") from None
        replace(scenario, name=f"{self.name} with {path}").config_at({})
        return scenario


class _Endpoints(Struct):
    endpoints: dict[str, dict[str, Any]] = {}


def _named(providers: Mapping[str, Behaviour], models: Mapping[str, str]) -> dict[str, Behaviour]:
    """The endpoints that a provider names: by their own name, or else by their model's."""
    by_model = {name: b for name, b in providers.items() if name not in (*models, *ROLES)}
    return {
        name: behaviour
        for name, model in models.items()
        if (behaviour := providers.get(name) or by_model.get(model))
    }


def read_scenario(source: str | Path) -> Scenario:
    """A built-in scenario by name, or a TOML file, with its names not yet checked."""
    path = BUILT_IN.get(str(source)) or Path(source)
    if not path.suffix and not path.exists():
        raise ValidationError(f"{source} is not a file or one of: {', '.join(BUILT_IN)}")
    if path.suffix.lower() == ".csv":
        raise ValidationError(
            f"{path} is a trace, and not a scenario: write a TOML file that describes your "
            f'[providers], with trace = "{path.name}" under [[loads]]'
        )
    data, read = read_toml(path), cache(read_trace)
    if "endpoints" in data and "loads" not in data:
        raise ValidationError(f"{path} is a config, and not a scenario: give it its own --config")
    for load in loads if isinstance(loads := data.get("loads"), list) else ():
        if isinstance(load, dict) and "trace" in load:
            if not isinstance(load["trace"], str):
                raise ValidationError(f"{path}: a load's `trace` must be the name of a file")
            load["trace"] = read(str(path.parent / load["trace"]))
    scenario = convert(data, Scenario, str(path))
    name = scenario.name or (str(source) if source in BUILT_IN else path.stem)
    return replace(scenario, name=name)


def load_scenario(
    source: str | Path, config: str | Path | None = None, others: Iterable[str | Path] = ()
) -> Scenario:
    """A scenario, checked against `config` or else its own. `others` is as in `with_config`."""
    scenario = read_scenario(source)
    return (
        scenario.with_own_config(source) if config is None else scenario.with_config(config, others)
    )
