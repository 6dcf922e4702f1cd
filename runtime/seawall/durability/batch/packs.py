"""Texts to embed go many to a job. Its vectors are then stored a row each, as other answers are.

So a rerun pays only for the texts that are new, however they were packed before.
"""

import sqlite3
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from seawall_machines.jobs.job import Job, JobFailure, JobState
from seawall_machines.records import Usage
from seawall_machines.routing.splitting import MOST_TOKENS

from ...providers.apis.embeddings.inputs import sizes_of
from ...providers.apis.embeddings.reading import stored_vectors
from ...providers.apis.embeddings.vectors import Embeddings
from ...providers.apis.embeddings.writing import whole
from ...stores.jobs import body_of, decode_job, new_token

MOST_OPEN = 16  # packs under way, each with megabytes of vectors
TEXTS = 512
_ENDED = """
    SELECT id FROM store.jobs WHERE id IN (SELECT pack FROM store.packed)
    AND (state = 'succeeded' OR (:failed AND state != 'waiting'))
"""


def rows_in(job: Job) -> int:
    return len(job.request.params["input"]) if job.request.is_pack else 1


def packed(db: sqlite3.Connection, rows: Iterable[tuple[str, str]]) -> Iterator[tuple[str, Job]]:
    """Each row has a name and a job's body. Each pack's rows are noted before it is given."""
    names, jobs, tokens = list[str](), list[Job](), 0

    def pack() -> tuple[str, Job]:
        id, first = f"pack-{new_token()}", jobs[0].request
        places = ((id, place, name) for place, name in enumerate(names))
        db.executemany("INSERT INTO store.packed VALUES (?, ?, ?)", places)
        params = first.params | {"input": [each.request.params["input"] for each in jobs]}
        return id, Job(request=replace(first, params=params, is_pack=True))

    for name, body in rows:
        job = decode_job(body)
        [size] = sizes_of([job.request.params["input"]])
        if len(jobs) == TEXTS or (jobs and tokens + size > MOST_TOKENS):
            yield pack()
            names, jobs, tokens = [], [], 0
        names.append(name)
        jobs.append(job)
        tokens += size
    if jobs:
        yield pack()


def unpack(db: sqlite3.Connection, failed: bool) -> None:
    """Of the packs that have succeeded, and with `failed`, of the others that no batch holds."""
    for (id,) in db.execute(_ENDED, {"failed": failed}).fetchall():
        with db:
            db.execute("BEGIN")
            [(body,)] = db.execute("DELETE FROM store.jobs WHERE id = ? RETURNING body", (id,))
            names = db.execute(
                "DELETE FROM store.packed WHERE pack = ? RETURNING place, job", (id,)
            )
            try:
                jobs = zip(sorted(names), _rows_of(decode_job(body)), strict=True)
                rows = [(name, job.state, body_of(job)) for (_, name), job in jobs]
            except ValueError:  # damaged, so its texts are sent again
                continue
            db.executemany("REPLACE INTO store.jobs VALUES (?, ?, 'unpacked', 0, '', ?)", rows)


def _rows_of(pack: Job) -> Iterator[Job]:
    texts, result = pack.request.params["input"], pack.result
    refusals = {at: why for at, *why in (result and result.output) or ()}
    vectors = iter(stored_vectors(result.body) if result else ())
    sizes = [size * (at not in refusals) for at, size in enumerate(sizes_of(texts))]
    total, usage, before = sum(sizes) or 1, pack.usage, 0
    for at, text in enumerate(texts):
        request = replace(pack.request, params=pack.request.params | {"input": text}, is_pack=False)
        start, before = before, before + sizes[at]
        tokens = usage.input_tokens * before // total - usage.input_tokens * start // total
        cost = None if usage.cost is None else usage.cost * sizes[at] / total
        own = Usage(tokens, estimated=usage.estimated, cost=cost)
        if result and at not in refusals:
            vector = Embeddings([next(vectors)], own, result.model, result.upstream_model)
            answer = replace(result, usage=own, output=None, body=whole(vector, "base64").decode())
            yield Job(request=request, state=JobState.SUCCEEDED, result=answer, usage=own)
        else:
            errors = pack.errors
            if why := refusals.get(at):
                errors = (JobFailure(why[0], "invalid_request", why[1], 0.0),)
            yield Job(request=request, state=JobState.DEAD, errors=errors, usage=own)
