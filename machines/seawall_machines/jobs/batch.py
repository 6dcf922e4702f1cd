"""The decisions of a batch: what a line's outcome is, which answers stand, and when to give up."""

from collections.abc import Iterator, Mapping, Set
from enum import StrEnum, auto
from hashlib import blake2b

import msgspec
from msgspec import Struct

from ..config import Config
from ..failures.errors import BudgetError
from ..money.labels import SETTINGS as SETTINGS
from .job import Job, JobResult

REFUSALS = ("invalid_request", "model_not_found", "forbidden")
MISFIT = "INVALID_ANSWER"  # the code of an answer that is not of the form asked for
_MANY_REFUSALS = 50
_FEW = 10  # a model that answers less than one line in this many refuses nearly all


class Status(StrEnum):
    WHOLE = auto()
    CUT = auto()  # at the output limit
    REFUSED = auto()  # by the model or its filter
    FAILED = auto()
    UNANSWERED = auto()


class Grade(Struct, frozen=True):
    """How well a line was answered."""

    status: Status
    code: str = ""  # set for a line that has no usable answer
    message: str = ""


def grade_of(job: Job) -> Grade:
    if job.result is None:
        if job.errors and job.errors[-1].code != BudgetError.code:  # that only stops the run
            return Grade(Status.FAILED, job.errors[-1].code, job.errors[-1].message)
        return Grade(Status.UNANSWERED, "UNANSWERED", "the run stopped before this line")
    api, params, status = job.request.api, job.request.params, Status.WHOLE
    if job.result.problem:
        return _misfit(job.result)
    # A hosted tool's output, such as an image, is an answer too.
    needs_text = not (api == "embeddings" or (api == "responses" and params.get("tools")))
    for text, reason, calls_tools in answers_of(job.result):
        if needs_text and not (calls_tools or reason in _ENDINGS or str(text or "").strip()):
            return Grade(Status.FAILED, "EMPTY", "the answer is empty")
        status = _ENDINGS.get(reason, status)
    return Grade(status)


_ENDINGS = {"length": Status.CUT, "content_filter": Status.REFUSED}
_FLAWS = {"length": "was cut at the output limit", "content_filter": "is a refusal"}


def _misfit(result: JobResult) -> Grade:
    flaw = f"does not fit: {result.problem}"
    for text, reason, calls_tools in answers_of(result):
        if not (calls_tools or is_json(text)):
            message = f"JSON was asked for, and the answer {_FLAWS.get(reason, flaw)}"
            return Grade(_ENDINGS.get(reason, Status.FAILED), "NOT_JSON", message)
    return Grade(Status.FAILED, MISFIT, f"the answer {flaw}")


def answers_of(result: JobResult) -> Iterator[tuple[object, str, bool]]:
    """The text, finish reason and use of tools of each choice."""
    yield result.text, result.finish_reason, bool(result.tool_calls)
    for choice in result.choices[1:]:
        message = choice.get("message") or {}
        reason = "content_filter" if message.get("refusal") else str(choice.get("finish_reason"))
        yield message.get("content"), reason, bool(message.get("tool_calls"))


def is_json(text: object) -> bool:
    try:
        return isinstance(text, str) and bool(msgspec.json.decode(text, type=msgspec.Raw))
    except (ValueError, RecursionError):
        return False


def upstreams_of(config: Config) -> dict[str, set[str]]:
    upstreams: dict[str, set[str]] = {}
    for endpoint in config.endpoints.values():
        upstreams.setdefault(endpoint.model, set()).add(endpoint.upstream_model)
    return upstreams


def settings_of(config: Config, model: str) -> str:
    """Digests of the ways in which a model's endpoints change a request, for a job's tag."""
    changes = (
        msgspec.json.encode((each.params, sorted(each.drop_params)), order="sorted")
        for each in config.endpoints.values()
        if each.model == model
    )
    return " ".join(sorted({blake2b(each, digest_size=4).hexdigest() for each in changes}))


class Setup:
    """What this run would send a line to.

    An answer that does not name its upstream model is taken for the work of `first_upstreams`,
    those that its model had when the folder first recorded them.
    """

    def __init__(
        self, config: Config, first_upstreams: Mapping[str, Set[str]], allows_fallback: bool
    ) -> None:
        self._upstreams = upstreams_of(config)
        self._settings = {name: {*settings_of(config, name).split()} for name in self._upstreams}
        self._first_upstreams = first_upstreams
        self._allows_fallback = allows_fallback

    def accepts(self, job: Job) -> bool:
        """Whether a stored answer serves this run, so that its line need not be sent again."""
        result, asked = job.result, job.request.model or ""
        if result is None or grade_of(job).code:
            return False
        if result.model != asked and not self._allows_fallback:
            return False
        if not self._has_settings(job):
            return False
        if result.model not in self._upstreams:  # a fallback that has left the config
            return True
        if result.upstream_model:
            return result.upstream_model in self._upstreams[result.model]
        return not self._upstreams[result.model].isdisjoint(self._first_upstreams[result.model])

    def awaits(self, job: Job, upstream_model: str) -> bool:
        """Whether the answer that a provider's batch will bring is still worth having."""
        upstreams = self._upstreams.get(job.request.model or "", ())
        return upstream_model in upstreams and self._has_settings(job)

    def _has_settings(self, job: Job) -> bool:
        settings, known = (
            job.request.tags.get(SETTINGS),
            self._settings.get(job.request.model or ""),
        )
        return not settings or not (known or set()).isdisjoint(settings.split())


def proof(lines: int) -> int:
    """The answers by which a model shows that what it refuses is not in nearly all its lines."""
    return min(20, 1 + (lines - 1) // _FEW)


def refuses_all(refused: int, in_flight: int, answered: int = 0) -> bool:
    """Whether to give up on a model that has yet to give that proof.

    Refusals come back sooner than answers, so most of the calls sent must have been refused.
    """
    return refused >= max(_MANY_REFUSALS, 4 * in_flight, _FEW * answered)
