"""The providers' batch APIs, behind one interface."""

from seawall_machines.config import EndpointConfig

from ..apis.registry import APIS
from ..auth.credentials import Credentials
from ..draft import MESSAGES
from ..upstream import Upstream
from .anthropic import AnthropicBatches
from .api import BatchApi
from .openai import OpenAIBatches


def batch_api(config: EndpointConfig, upstream: Upstream, credentials: Credentials) -> BatchApi:
    path, mark, query = upstream.url.raw_path.decode().partition("?")
    kind: type[BatchApi] = OpenAIBatches
    if config.dialect == MESSAGES:
        kind, path = AnthropicBatches, f"{path}/batches"
    else:
        path = path.removesuffix(APIS[config.dialect].path)
    usual = upstream.client_for(config.dialect).usual_headers
    root = upstream.url.copy_with(raw_path=f"{path or '/'}{mark}{query}".encode())
    return kind(root, upstream.send, lambda: {**usual, **credentials.headers}, credentials.redact)
