"""The gateway's own refusals, and what its clients are told of a provider's."""

from seawall_machines.failures.errors import AgentError, ClosedError, OverloadedError, StoreError

from ..providers.apis.api import Api
from .calls import Response, error_response


class Refusal(AgentError):
    """A request that the gateway turns away, with the status that it is to get."""

    code = "REFUSED"

    def __init__(self, status: int, message: str) -> None:
        retry_after = 1 if status in (429, 503) else None
        subtype = _SUBTYPES.get(status, "invalid_request")
        super().__init__(message, subtype=subtype, status=status, retry_after=retry_after)


_SUBTYPES = {
    401: "invalid_auth",
    403: "forbidden",
    404: "model_not_found",
    413: "request_too_large",
    429: "rate_limit",
    500: "server_error",
    503: "model_unavailable",
}


def response_for(error: AgentError, api: Api | None) -> Response:
    response = error_response(reworded(error), api)
    if isinstance(error, Refusal):
        response.status = error.status or response.status
        if error.status == 401:
            response.headers["www-authenticate"] = "Bearer"
    is_at_limit = isinstance(error, OverloadedError) and error.subtype == "rate_limit"
    if (
        isinstance(error, ClosedError)
        or is_at_limit
        or error.code == StoreError.code
        or (isinstance(error, Refusal) and error.retryable)
    ):
        response.headers["x-should-retry"] = "true"  # Seawall has not used up its retries
    return response


def reworded(error: AgentError) -> AgentError:
    """The words of a 401 may quote part of the operator's key, and would blame the client's."""
    if isinstance(error, Refusal):
        return error.replace(attempts=())
    if error.subtype == "invalid_auth":
        message = "the provider refused the gateway's own key; tell its operator"
        return AgentError(message, subtype="model_unavailable")
    if error.failure.type == "transport":  # its words may give the endpoint's address
        message = "the gateway lost or could not make its connection to the provider"
        return error.replace(message=message, attempts=())
    return error.replace(attempts=())


def reworded_for_codex(error: AgentError) -> AgentError:
    """Codex reads a rate limit's wait from the message alone."""
    error = reworded(error)
    if error.subtype == "rate_limit" and "try again in" not in error.message:
        return error.replace(message=f"{error.message}; try again in {error.retry_after:.1f}s")
    return error
