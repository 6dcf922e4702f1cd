"""Many endpoints state their provider's address and key once."""

import pickle
import tomllib

import pytest
from rich.pretty import pretty_repr

import seawall
from seawall import Config, EndpointConfig, ProviderConfig, load_config
from seawall.lab import Provider, SimulatedTransport

SHARED = """
[providers.acme]
base_url = "https://acme.test/v1"
dialect = "responses"
api_key_env = "ACME_KEY"
headers = { X-Team = "search", x-region = "eu" }
params = { store = false, seed = 1 }
drop_params = ["user"]
attempt_timeout = 30
limit_group = "acme"
models = ["small", "v1.5"]

[endpoints.large]
provider = "acme"
"""


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("ACME_KEY", "acme-secret")
    monkeypatch.setenv("OTHER_KEY", "other-secret")


def loaded(more="", text=SHARED):
    return load_config(tomllib.loads(text + more))


async def test_each_model_is_sent_with_its_providers_address_key_and_headers():
    host = Provider()
    transport = SimulatedTransport({"acme.test": host})
    async with seawall.open_runtime(tomllib.loads(SHARED), transport=transport) as runtime:
        replies = [await runtime.generate("Hi", model=m) for m in ("small", "v1.5", "large")]
    assert [reply.endpoint for reply in replies] == ["acme/small", "acme/v1.5", "large"]
    assert [request.body["model"] for request in host.requests] == ["small", "v1.5", "large"]
    assert {(r.path, r.headers["authorization"], r.headers["x-team"]) for r in host.requests} == {
        ("/v1/responses", "Bearer acme-secret", "search")
    }


OWN = {
    "dialect": "openai",
    "attempt_timeout": 3600.0,
    "headers": {"x-TEAM": "ads"},
    "params": {"seed": 2},
    "drop_params": ["top_p"],
}


@pytest.mark.parametrize("form", ["dict", "object", "pickled"])
def test_an_endpoint_overrides_even_with_a_default_and_its_tables_add(form):
    source = tomllib.loads(SHARED)
    source["endpoints"]["large"] |= OWN
    if form != "dict":
        source = Config(
            providers={"acme": ProviderConfig(**source["providers"]["acme"])},
            endpoints={
                "large": EndpointConfig(provider="acme", **OWN),
                "acme/small": EndpointConfig(),
            },
        )
    config = load_config(pickle.loads(pickle.dumps(source)) if form == "pickled" else source)
    large, small = config.endpoints["large"], config.endpoints["acme/small"]
    assert (large.dialect, large.attempt_timeout, large.limit_group) == ("openai", 3600, "acme")
    assert large.headers == {"x-region": "eu", "x-TEAM": "ads"}
    assert (large.params, large.drop_params) == ({"store": False, "seed": 2}, ["user", "top_p"])
    assert (small.dialect, small.attempt_timeout) == ("responses", 30)
    assert load_config(config) == config


def test_a_table_of_a_listed_models_name_adds_to_it():
    endpoints = loaded('[endpoints."acme/v1.5"]\nmodel = "smart"\nenabled = false').endpoints
    assert [(name, e.model, e.upstream_model, e.enabled) for name, e in endpoints.items()] == [
        ("acme/small", "small", "small", True),
        ("acme/v1.5", "smart", "v1.5", False),
        ("large", "large", "large", True),
    ]


def test_a_disabled_provider_disables_all_its_endpoints_and_needs_no_key(monkeypatch):
    monkeypatch.delenv("ACME_KEY")
    config = loaded("enabled = true", SHARED.replace("models =", "enabled = false\nmodels ="))
    assert [each.enabled for each in config.endpoints.values()] == [False] * 3


@pytest.mark.parametrize(
    "url",
    ["https://other.test/v1", "http://acme.test/v1", "https://acme.test:8443/v1",
     "https://acme.test@other.test/v1", "https://eu.acme.test/v1"],
)  # fmt: skip
def test_a_providers_key_and_headers_never_follow_an_endpoint_to_another_host(url):
    moved = f'base_url = "{url}"\n'
    with pytest.raises(seawall.ValidationError, match=r"large\.base_url: .* api_key_env, headers"):
        loaded(moved)
    moved += 'api_key_env = "OTHER_KEY"\nheaders.x-team = "a"\n'
    with pytest.raises(seawall.ValidationError, match=r"whose headers\.x-region would be sent"):
        loaded(moved)
    large = loaded(moved + 'headers.x-region = "us"').endpoints["large"]
    assert (large.api_key_env, large.headers) == ("OTHER_KEY", {"x-team": "a", "x-region": "us"})


def test_nor_does_a_clouds_login():
    providers = {"p": {"base_url": "https://proxy.test/v1", "cloud": "azure"}}
    endpoints = {"a": {"provider": "p", "base_url": "https://other.test/v1"}}
    with pytest.raises(seawall.ValidationError, match="whose cloud would be sent"):
        load_config({"providers": providers, "endpoints": endpoints})


def test_another_path_at_the_same_host_keeps_the_key():
    large = loaded('base_url = "https://ACME.test:443/beta"').endpoints["large"]
    assert large.api_key_env == "ACME_KEY"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"ACME_KEY"', '"UNSET_KEY"', "providers.acme.api_key_env: the environment variable UNSET"),
        ('"eu"', '"${UNSET}"', "providers.acme.headers.x-region: the environment variable UNSET"),
        ("X-Team", '"X Team"', "providers.acme.headers: a header's name"),
        ("seed", "api_key", "providers.acme.params.api_key: would be a field"),
        ('"responses"', '"response"', "providers.acme.dialect: must be one of"),
        ("https://", "", "providers.acme.base_url: must be an http"),
        ('base_url = "https://acme.test/v1"', "", "providers.acme.base_url: missing"),
        ("= 30", "= 0", "providers.acme.attempt_timeout: expected float > 0"),
        ("attempt_timeout", "requests_per_minute", "providers.acme.requests_per_minute: unknown"),
        ('"small"', '""', "providers.acme.models[0]: expected str of length"),
        ('provider = "acme"', 'provider = "acne"', "large.provider: there is no such provider"),
        ('provider = "acme"', "", "endpoints.large.base_url: missing; add it, or name a"),
        ("large]", 'large]\napi_key_env = "UNSET"', "endpoints.large.api_key_env: the environ"),
        ("large]", 'large]\nheaders.a = "${UNSET}"', "endpoints.large.headers.a: the environ"),
        ("large]", 'large]\nbase_url = "acme"', "endpoints.large.base_url: must be an http"),
        ("[endp", '[providers.idle]\nbase_url = "http://b"\n[endp', "providers.idle: no endpoint"),
    ],
)  # fmt: skip
def test_an_error_names_the_table_that_has_the_mistake(old, new, said):
    with pytest.raises(seawall.ValidationError) as raised:
        loaded(text=SHARED.replace(old, new))
    assert said in str(raised.value)


def test_a_provider_shows_no_header_or_address():
    provider = ProviderConfig(base_url="https://u:hunter2@a.test", headers={"key": "hunter2"})
    assert "hunter2" not in repr(Config(providers={"p": provider})) + pretty_repr(provider)
