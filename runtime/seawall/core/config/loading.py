"""Loading a config, and refusing a wrong one before anything is sent."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import httpx
import msgspec
from msgspec.structs import replace

from seawall_machines.config import LONGEST_TENANT, Config, EndpointConfig, Price, policies
from seawall_machines.failures.errors import ValidationError

from ...extras import install_advice
from ...providers.apis.registry import APIS
from ...providers.auth.variables import expand, is_well_formed, variables_in
from ...providers.clouds.addresses import address_fault, cloud_of, completed
from ...providers.profiles import PROFILES, is_hosted, needs_cache_marks
from ...suggestions import suggestion
from .documents import convert, read_toml
from .keywords import is_secret
from .names import name_faults
from .prices import has_library, with_price
from .providers import merged, place_of, provider_faults, with_listed_models

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
"""A config as it is given: the path of a TOML file, a dict of the same shape, or a `Config`."""

_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*|[a-z_]+")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]*")


def load_config(source: ConfigSource, *, need_keys: bool = True) -> Config:
    """Read and check a config, and fill in each endpoint from its provider and its defaults."""
    if isinstance(source, str | os.PathLike):
        where, data = os.fspath(source), read_toml(source)
    else:
        try:  # a struct that was built by hand has had none of its values checked
            where, data = "config", msgspec.to_builtins(source, enc_hook=_plain)
        except TypeError as error:
            raise ValidationError(f"config: {error}") from None
    written = with_listed_models(convert(data, Config, where))
    _refuse(where, chain(_written_faults(written), provider_faults(written)))
    endpoints = {
        name: _named(name, merged(each, written)) for name, each in written.endpoints.items()
    }
    config = replace(written, endpoints=endpoints, providers={})
    _refuse(where, _faults(config, written, need_keys))
    return config


def _refuse(where: str, faults: Iterator[tuple[str, str]]) -> None:
    for key, problem in faults:
        raise ValidationError(f"{where}: {key}: {problem}")


def standard_endpoint(model: str) -> EndpointConfig:
    """The endpoint that a name such as "openai/NAME" means where there is no config."""
    prefix, _, name = model.partition("/")
    profiles = {profile.name: profile for profile in PROFILES if profile.name}
    if prefix not in profiles or not name:
        known = ", ".join(profiles)
        raise ValidationError(
            f'with no config, the model must be "PROVIDER/NAME", such as "openai/NAME", not '
            f"{model!r}; the providers are {known}"
        )
    profile, url_variable = profiles[prefix], f"{prefix.upper()}_BASE_URL"
    base_url = os.environ.get(url_variable, "").strip()
    variables = [*profile.key_variables, f"{prefix.upper()}_API_KEY"]
    key_variable = next((each for each in variables if os.environ.get(each, "").strip()), None)
    if not (base_url or profile.is_self_hosted):  # a server of one's own may need no key
        key_variable = key_variable or variables[0]
    endpoint = EndpointConfig(
        base_url=base_url or profile.base_url,
        model=model,
        upstream_model=name,
        dialect=profile.dialect,
        api_key_env=key_variable,
    )
    for key, problem in _endpoint_faults(endpoint, need_keys=True):
        raise ValidationError(f"{url_variable if key == 'base_url' else model}: {problem}")
    return _filled_in(endpoint)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value of type {type(value).__name__} has no place in a config")


def _named(name: str, endpoint: EndpointConfig) -> EndpointConfig:
    model = endpoint.model or name
    endpoint = replace(
        endpoint,
        base_url=endpoint.base_url.strip(),
        model=model,
        upstream_model=endpoint.upstream_model or model,
        dialect=str(endpoint.dialect),
    )
    return _filled_in(completed(endpoint))


def _filled_in(endpoint: EndpointConfig) -> EndpointConfig:
    endpoint = with_price(endpoint)
    is_sold = isinstance(endpoint.price, Price) and endpoint.price.input > 0
    if endpoint.hosted is None and (is_sold or is_hosted(endpoint) or cloud_of(endpoint)):
        endpoint = replace(endpoint, hosted=True)
    if endpoint.cache_marks is None and needs_cache_marks(endpoint):
        endpoint = replace(endpoint, cache_marks=True)
    return endpoint


def _written_faults(written: Config) -> Iterator[tuple[str, str]]:
    """Those that must be ruled out before tables can be merged."""
    for kind in ("providers", "endpoints"):
        for name, table in getattr(written, kind).items():
            if table.base_url or kind == "providers":
                for problem in _url_faults(table.base_url.strip()):
                    yield f"{kind}.{name}.base_url", problem
            if table.dialect is not None and table.dialect not in APIS:
                yield f"{kind}.{name}.dialect", f"must be one of {', '.join(map(repr, APIS))}"
            if not all(map(_HEADER_NAME.fullmatch, table.headers)):
                problem = "a header's name may hold only letters, digits and dashes"
                yield f"{kind}.{name}.headers", problem


def _faults(config: Config, written: Config, need_keys: bool) -> Iterator[tuple[str, str]]:
    if not config.endpoints:
        yield "endpoints", "there are none; add an [endpoints.NAME] table with a base_url"
    groups = {each.limit_group for each in config.endpoints.values() if each.limit_group}
    for name in sorted(config.limit_groups.keys() - groups):
        hint = suggestion(name, groups, "limit groups")
        yield f"limit_groups.{name}", f"no endpoint has it as its limit_group; {hint}"
    if not all(0 < len(name) <= LONGEST_TENANT for name in config.tenants):
        yield "tenants", f"a tenant's name must have 1 to {LONGEST_TENANT} characters"
    classes = policies(config.retry_policy)
    for name, tenant in config.tenants.items():
        if tenant.highest_class not in classes:
            hint = suggestion(tenant.highest_class, classes, "request classes")
            yield f"tenants.{name}.highest_class", f"there is no such request class; {hint}"
    yield from name_faults(config)
    for name, endpoint in config.endpoints.items():
        for key, problem in _endpoint_faults(endpoint, need_keys and endpoint.enabled):
            yield place_of(written, name, key), problem
    yield from _price_faults(config)


def _price_faults(config: Config) -> Iterator[tuple[str, str]]:
    budgeted = next((name for name, each in config.tenants.items() if each.budget), None)
    for name, endpoint in config.endpoints.items():
        if isinstance(endpoint.price, str):
            why = f'{endpoint.price!r} is no "PROVIDER/MODEL" that has a listed price'
        elif budgeted and not endpoint.price:
            why = f"the tenant {budgeted!r} has a budget, and {endpoint.model!r} has no known price"
        else:
            continue
        fix = "give price = { input = ..., output = ... } in USD a million tokens"
        extra = "" if has_library() else f", or {install_advice('prices')}"
        yield f"endpoints.{name}.price", f"{why}; {fix}{extra}"


def _url_faults(url: str) -> Iterator[str]:
    if "${" in url:
        yield "cannot name an environment variable; only headers can"
    elif not _is_http_url(url):
        yield "must be an http:// or https:// URL, such as https://api.openai.com/v1"


def _endpoint_faults(endpoint: EndpointConfig, need_keys: bool) -> Iterator[tuple[str, str]]:
    if fault := next(_url_faults(endpoint.base_url), None) or address_fault(endpoint):
        yield "base_url", fault
    for name, value in endpoint.headers.items():
        yield from ((f"headers.{name}", fault) for fault in _header_faults(value, need_keys))
    for name in filter(is_secret, endpoint.params):
        yield f"params.{name}", "would be a field of the body; use api_key_env or headers"
    if endpoint.api_key_header is not None and not _HEADER_NAME.fullmatch(endpoint.api_key_header):
        yield "api_key_header", 'must be the name of a header, such as "api-key"'
    if endpoint.api_key_env is not None and need_keys:
        yield from (("api_key_env", fault) for fault in key_faults(endpoint.api_key_env))


def key_faults(variable: str) -> Iterator[str]:
    key = os.environ.get(variable, "").strip()
    if not key and not _VARIABLE.fullmatch(variable):  # perhaps the key itself, so never repeat it
        yield "names no environment variable; give the variable's name, not the key"
    elif not key:
        yield f"the environment variable {variable} is not set; export the key in it"
    elif not _HEADER_VALUE.fullmatch(key):
        yield f"the key in {variable} must be one line of ASCII text"


def _header_faults(value: str, need_keys: bool) -> Iterator[str]:
    if not is_well_formed(value):
        yield "write a variable as ${NAME}, and a plain ${ as $${"
    if need_keys:
        for variable in variables_in([value]):
            if not os.environ.get(variable, "").strip():
                yield f"the environment variable {variable} is not set"
        value = expand(value)
    if not _HEADER_VALUE.fullmatch(value.strip()):
        yield "must be one line of ASCII text"


def _is_http_url(text: str) -> bool:
    try:
        url = httpx.URL(text)
        is_plain = bool(url.host) and "%" not in url.host and 0 < (url.port or 80) < 65536
    except (httpx.InvalidURL, ValueError):
        return False
    return url.scheme in ("http", "https") and is_plain
