"""Holding a job's answer to the format that its request asks for."""

from typing import Any

from msgspec.structs import replace

from seawall_machines.jobs.batch import answers_of, is_json
from seawall_machines.jobs.job import JobRequest, JobResult

from ...providers.apis.codec import decode, replaced, unfenced
from ...providers.output import OutputForm
from ...stores.jobs import to_json


def checked(request: JobRequest, result: JobResult, form: OutputForm | None) -> JobResult:
    """With its `output` or its `problem`, and with no code fence around its JSON."""
    if (form := form or OutputForm.asked_by(request.params)) is None:
        return result
    outputs: list[Any] = []
    problem = ""
    for text, _, calls_tools in answers_of(result):
        answer = None if calls_tools else form.read(text if isinstance(text, str) else "")
        outputs.append(None if answer is None or isinstance(answer, str) else answer.data)
        problem = problem or (answer if isinstance(answer, str) else "")
        if isinstance(text, str) and "```" in text and not is_json(text):
            result = _with_text(result, text, bare) if is_json(bare := unfenced(text)) else result
    return replace(result, output=None if problem else outputs[0], problem=problem)


def _with_text(result: JobResult, old: str, new: str) -> JobResult:
    body = result.body and to_json(replaced(decode(result.body.encode()), old, new))
    text, choices = replaced([result.text, result.choices], old, new)
    return replace(result, text=text, choices=choices, body=body)
