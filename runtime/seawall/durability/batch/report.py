"""A batch's output rows, and the summary, which is counted from the same grades."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from seawall_machines.jobs.batch import Grade, Status, grade_of
from seawall_machines.jobs.job import Job, JobResult
from seawall_machines.records import Usage

from ...providers.apis import embeddings
from ...providers.apis.embeddings.reading import stored_vectors


def row_of(id: str, data: str, job: Job, grade: Grade) -> bytes:
    row: dict[str, Any] = {"id": msgspec.Raw(id), "status": grade.status}
    if grade.code:
        row["error"] = {"code": grade.code, "message": grade.message}
    if result := job.result:
        row |= {
            **_answer(job.request.api, result),
            **({} if result.output is None else {"output": result.output}),
            **({"tool_calls": result.tool_calls} if result.tool_calls else {}),
            "model": result.model,
            "upstream_model": result.upstream_model or None,
            "endpoint": result.endpoint,
            **({"tier": result.tier} if result.tier else {}),
            "usage": result.usage,
            "finish_reason": result.finish_reason,
            **({"choices": result.choices} if result.choices else {}),
        }
    elif job.usage.total_tokens:  # its failures were billed
        row["usage"] = job.usage
    if data:
        row["data"] = msgspec.Raw(data)
    return msgspec.json.encode(row) + b"\n"


def _answer(api: str, result: JobResult) -> dict[str, Any]:
    if api == embeddings.NAME:
        return {"vectors": [vector.tolist() for vector in stored_vectors(result.body)]}
    return {"text": result.text}


class Tally:
    def __init__(self) -> None:
        self.statuses = Counter[Status]()
        self.first_error = ""
        self.usage = Usage()
        self._writers = Counter[tuple[str, str, bool]]()
        self._codes, self._tiers = Counter[str](), Counter[str]()
        self._refusals: dict[str | None, str] = {}  # the first of each model

    @property
    def answered(self) -> int:
        return self._writers.total()

    def add(self, job: Job) -> Grade:
        grade = grade_of(job)
        self.usage += job.usage
        self.statuses[grade.status] += 1
        if grade.code and grade.status is not Status.UNANSWERED:
            self._codes[grade.code] += 1
            self.first_error = self.first_error or grade.message
        elif result := job.result:
            is_fallback = result.model != job.request.model
            self._writers[result.model, result.upstream_model, is_fallback] += 1
            self._tiers[result.tier] += 1
            if result.refusal:
                self._refusals.setdefault(job.request.model, result.refusal)
        return grade

    def details(self) -> Iterator[str]:
        yield ", ".join(f"{self.statuses[status]:,} {status}" for status in Status)
        for (model, upstream, is_fallback), count in self._writers.most_common():
            named = model if upstream == model else f"{model} ({upstream or 'upstream unknown'})"
            yield f"{count:,} answered by {named}{', as a fallback' if is_fallback else ''}"
        for tier, count in self._tiers.most_common():
            if tier:
                yield f"{count:,} answered in the {tier} tier"
        for asked, refusal in self._refusals.items():
            yield f"{asked} refused lines that a fallback answered, the first with: {refusal:.300}"
        for code, count in self._codes.most_common():
            yield f"{count:,} failed with {code}"
