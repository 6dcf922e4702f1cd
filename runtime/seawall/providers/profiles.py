"""What is known of each provider, as data. A new provider is one row of `PROFILES`."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import httpx
from msgspec import Struct
from msgspec.structs import replace

from seawall_machines.config import CheaperTier, Dialect, EndpointConfig, PrefillName
from seawall_machines.failures.billing import CHARACTERS_A_TOKEN


class Profile(Struct, frozen=True, kw_only=True):
    # A base URL has this profile if it meets all of these conditions.
    hosts: Sequence[str] = ("*",)  # shell-style patterns
    port: int | None = None
    path: str = ""  # how its path starts
    query: str = ""  # a parameter that it has
    min_api_version: str = ""  # its `api-version`, if it gives one, is this or later

    key_headers: Mapping[Dialect, str] = {}  # where the key goes, if not where the API puts it
    output_limit_field: str | None = None  # by default, the caller's name for it is kept
    characters_a_token: float = CHARACTERS_A_TOKEN  # estimates output that was never counted
    thinks_in_tags: bool = False  # a chat answer may open with its reasoning, in <think> tags
    embedding_format: str = "base64"  # the `encoding_format` of its packed vectors
    caches_when_asked: Sequence[str] = ()  # the models that take `cache_control` in its own API
    prefill: PrefillName | None = None  # how it goes on with an answer that has begun
    prefill_path: str = ""  # where it does so, if not at the usual one
    cheaper_tiers: Sequence[CheaperTier] = ()  # that it sells at half the price
    # What it refuses whatever the model, by the names in `FIXES`. The rest is learned.
    fixes: Sequence[str] = ()
    # The same for limits that its own API's callers know of, and so only translated requests break.
    translation_fixes: Sequence[str] = ()

    # With no config, the model "name/MODEL" is served at `base_url`. The environment variables
    # NAME_BASE_URL and NAME_API_KEY give another address and the key.
    name: str = ""
    base_url: str = ""
    dialect: Dialect = "openai"
    key_variables: Sequence[str] = ()  # the provider's own, where that is not NAME_API_KEY
    is_self_hosted: bool = False  # it may need no key, and is the same server at any address

    def matches(self, url: httpx.URL) -> bool:
        return (
            any(fnmatchcase(url.host, pattern) for pattern in self.hosts)
            and self.port in (None, url.port)
            and url.path.startswith(self.path)
            and (not self.query or self.query in url.params)
            and url.params.get("api-version", self.min_api_version) >= self.min_api_version
        )


_AZURE = ("*.azure.com", "*.azure.us", "*.azure.cn", "*.azure-api.net")
_AZURE_OPENAI_HOSTS = [
    host.replace("*", start) for host in _AZURE for start in ("*.openai", "*.openai.*")
]
_AZURE_KEY = {"openai": "api-key", "responses": "api-key"}
# OpenAI's reasoning models refuse `max_tokens`, and some other servers know nothing else.
_NEW_LIMIT = "max_completion_tokens"
_OPENAI_LIMITS = ("least_output_limit", "complete_schemas")
_AZURE_OPENAI = Profile(
    min_api_version="2024-09",
    key_headers=_AZURE_KEY,
    output_limit_field=_NEW_LIMIT,
    translation_fixes=_OPENAI_LIMITS,
)

# The first row that matches is the one that counts.
PROFILES = [
    Profile(
        hosts=("api.openai.com", "*.api.openai.com"),
        output_limit_field=_NEW_LIMIT,
        translation_fixes=_OPENAI_LIMITS,
        cheaper_tiers=("batch", "flex"),
        name="openai",
        base_url="https://api.openai.com/v1",
    ),
    Profile(
        hosts=("api.anthropic.com",),
        cheaper_tiers=("batch",),
        name="anthropic",
        base_url="https://api.anthropic.com",
        dialect="anthropic",
        fixes=("schema_without_limits",),
        translation_fixes=("fewer_strict_tools",),
    ),
    Profile(
        hosts=("generativelanguage.googleapis.com",),
        fixes=("chat_api", "placeholder_signature", "no_store", "no_metadata"),
        name="gemini",
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ),
    Profile(
        hosts=("api.deepseek.com",),
        output_limit_field="max_tokens",
        fixes=("system_role", "placeholder_reasoning", "schema_in_prompt"),
        prefill="prefix",
        prefill_path="/beta/chat/completions",
        name="deepseek",
        base_url="https://api.deepseek.com/v1",
    ),
    Profile(
        hosts=("*.mistral.ai",),
        output_limit_field="max_tokens",
        fixes=("system_role", "nine_character_ids", "turn_after_tool", "random_seed"),
        prefill="prefix",
        name="mistral",
        base_url="https://api.mistral.ai/v1",
    ),
    Profile(hosts=("api.x.ai", "*.api.x.ai"), name="xai", base_url="https://api.x.ai/v1"),
    Profile(
        hosts=("api.groq.com",),
        thinks_in_tags=True,
        name="groq",
        base_url="https://api.groq.com/openai/v1",
    ),
    Profile(
        hosts=("openrouter.ai",),
        caches_when_asked=("anthropic/*",),
        name="openrouter",
        base_url="https://openrouter.ai/api/v1",
    ),
    Profile(hosts=("api.perplexity.ai",), embedding_format="base64_int8"),
    Profile(
        hosts=("dashscope*.aliyuncs.com",),
        fixes=("system_role",),
        name="qwen",
        base_url="https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        key_variables=("DASHSCOPE_API_KEY",),
    ),
    Profile(
        hosts=("api.moonshot.ai", "api.moonshot.cn", "api.kimi.com"),
        fixes=("system_role", "placeholder_reasoning"),
        name="kimi",
        base_url="https://api.moonshot.ai/v1",
        key_variables=("MOONSHOT_API_KEY",),
    ),
    Profile(
        hosts=("api.minimax.io", "api.minimaxi.com"),
        fixes=("system_role", "system_first"),
        thinks_in_tags=True,
        name="minimax",
        base_url="https://api.minimax.io/v1",
    ),
    # Ollama ignores `max_completion_tokens` and `tool_choice`, so no refusal would tell of them.
    Profile(
        port=11434,
        output_limit_field="max_tokens",
        fixes=("unforced_tool",),
        name="ollama",
        base_url="http://localhost:11434/v1",
        is_self_hosted=True,
    ),
    # The usual ports of these two say nothing of who listens there.
    Profile(
        hosts=(),
        prefill="continue_final_message",
        name="vllm",
        base_url="http://localhost:8000/v1",
        is_self_hosted=True,
    ),
    Profile(
        hosts=(),
        fixes=("only_the_named_tool",),  # it takes a named `tool_choice` for "auto"
        prefill="continue_final_message",
        name="llamacpp",
        base_url="http://localhost:8080/v1",
        key_variables=("LLAMA_API_KEY",),
        is_self_hosted=True,
    ),
    replace(_AZURE_OPENAI, hosts=_AZURE_OPENAI_HOSTS),
    replace(_AZURE_OPENAI, hosts=_AZURE, path="/openai"),
    Profile(hosts=_AZURE, key_headers=_AZURE_KEY),
    Profile(query="api-version", key_headers=_AZURE_KEY),  # Azure, behind a host of one's own
]


def is_hosted(config: EndpointConfig) -> bool:
    """Whether its address is a known provider's."""
    profile = profile_for(config)
    return not profile.is_self_hosted and profile != Profile()


def needs_cache_marks(config: EndpointConfig) -> bool:
    models = profile_for(config).caches_when_asked
    return any(fnmatchcase(config.upstream_model, pattern) for pattern in models)


def profile_for(config: EndpointConfig) -> Profile:
    for profile in PROFILES:
        if profile.is_self_hosted and config.model == f"{profile.name}/{config.upstream_model}":
            return profile
    url = httpx.URL(config.base_url)
    return next((profile for profile in PROFILES if profile.matches(url)), Profile())
