"""Checking that each name of a model in a config leads to one, perhaps through aliases."""

from collections.abc import Iterator

from seawall_machines.config import MOST_ALIAS_STEPS, Config
from seawall_machines.fallback import TABLES

from ...suggestions import suggestion


def name_faults(config: Config) -> Iterator[tuple[str, str]]:
    models = {endpoint.model for endpoint in config.endpoints.values()}
    known = models | config.aliases.keys()
    for key, names in _uses(config):
        for name in (name for name in names if name not in known):
            hint = suggestion(name, known, "models")
            if name in config.endpoints:
                hint = f"that is an endpoint, so name its model, {config.endpoints[name].model!r}"
            yield key, f"no endpoint serves the model {name!r}; {hint}"
    for alias in config.aliases:
        if not alias:
            yield "aliases", "an alias needs a name"
        elif alias in models:
            yield f"aliases.{alias}", "a model has that name; rename one of the two"
    for alias in config.aliases:
        if config.model_of(alias) not in models:
            yield f"aliases.{alias}", _why_endless(config, alias)
    for table in TABLES:
        entries: dict[str, str] = {}
        for name in getattr(config.fallback, table):
            if (other := entries.setdefault(model := config.model_of(name), name)) != name:
                yield (
                    f"fallback.{table}.{name}",
                    f"{other!r} and {name!r} are both the model {model!r}, which can have only"
                    " one entry; remove one",
                )


def _uses(config: Config) -> Iterator[tuple[str, list[str]]]:
    for alias, target in config.aliases.items():
        yield f"aliases.{alias}", [target]
    for name, tenant in config.tenants.items():
        yield f"tenants.{name}.models", tenant.models or []
    yield "fallback.default_fallbacks", config.fallback.default_fallbacks
    for table in TABLES:
        for model, targets in getattr(config.fallback, table).items():
            yield f"fallback.{table}.{model}", [model, *targets]


def _why_endless(config: Config, alias: str) -> str:
    path = [alias]
    for _ in range(MOST_ALIAS_STEPS):
        path.append(config.aliases[path[-1]])
        if path[-1] in path[:-1]:
            return f"it goes round in a cycle, {' -> '.join(path)}; point one of them at a model"
    return f"it takes more than {MOST_ALIAS_STEPS} steps to reach a model"
