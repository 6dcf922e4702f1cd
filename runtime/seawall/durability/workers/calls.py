"""A job that is one model call: what it asks, and what its answer does to it, in any tier."""

import time
from typing import Any

from msgspec.structs import replace

from seawall_machines.failures.errors import AgentError
from seawall_machines.jobs import job as life
from seawall_machines.jobs.batch import MISFIT, REFUSALS
from seawall_machines.jobs.job import Job, JobFailure, JobRequest, JobResult, Move

from ...core.calls.options import CallKeywords, chat_request, pop_options
from ...core.calls.runtime import Runtime
from ...core.config.keywords import body_of
from ...providers.apis import embeddings
from ...providers.apis.conversation import ChatRequest, Reply
from ...providers.apis.embeddings.inputs import parts_of
from ...providers.apis.embeddings.vectors import Embeddings, Vector
from ...providers.apis.embeddings.writing import whole
from ...providers.apis.registry import APIS
from ...providers.output import MAX_ANSWER_ATTEMPTS, OutputForm, with_correction
from .checking import checked
from .events.feed import Feed
from .held import Held


class Calls:
    def __init__(self, runtime: Runtime) -> None:
        # A bulk run sets these for all its rows, as a store cannot hold them.
        self.options: dict[str, Any] = {}
        self.form: OutputForm | None = None
        self.max_answer_attempts = MAX_ANSWER_ATTEMPTS
        self.keeps_misfits = False  # the last is the job's result, with its `problem`
        self._runtime = runtime

    def keywords(self, job: Job) -> dict[str, Any]:
        request = job.request
        keywords = request.params | self.options
        keywords["request_class"] = request.request_class
        keywords["tags"] = {"job": job.id} | request.tags
        if request.tenant:
            keywords["tenant"] = request.tenant
        return keywords

    def request_of(self, job: Job) -> tuple[ChatRequest, CallKeywords]:
        asked, params = job.request, self.keywords(job) | {"model": job.request.model}
        options = pop_options(params)
        if asked.api == embeddings.NAME:
            texts, fields = parts_of(body_of(params))
            fields.pop("encoding_format", None)
            return ChatRequest(fields | {"input": texts}, asked.api), options
        request = chat_request(asked.prompt or ChatRequest({}, asked.api), params)
        for text, problem in job.misfits:
            request = with_correction(request, text, problem)
        return replace(request, is_checked=True) if asked.is_checked else request, options

    async def run(self, held: Held) -> Move:
        """Answer it with an ordinary call."""
        request, options = self.request_of(held.job)
        if request.dialect == embeddings.NAME:
            held.route = held.route[:1]  # no other model may answer
            return await self._embed(held, request, options)
        if held.feed:
            reply = await self._stream(held.feed, request, options)
        else:
            reply = await self._runtime.generate(request, **options)
        return self.answered(held.job, reply, held.route[0])

    def answered(
        self, job: Job, reply: Reply, asked: str, tier: str = "", upstream_model: str = ""
    ) -> Move:
        request = job.request
        if not upstream_model and (endpoint := self._runtime.config.endpoints.get(reply.endpoint)):
            upstream_model = endpoint.upstream_model  # a reload may have dropped it
        own = (each.error for each in reply.attempts if each.model == asked != reply.model)
        is_one = request.params.get("n", 1) == 1
        has_choices = not is_one or request.params.get("logprobs")
        result = JobResult(
            reply.text,
            reply.model,
            reply.endpoint,
            job.usage,
            reply.finish_reason,
            reply.message.get("tool_calls") or [],
            upstream_model=upstream_model,
            choices=(has_choices and reply.raw.get("choices")) or [],
            refusal=next((e.message for e in own if e and e.subtype in REFUSALS), ""),
            body=_body(reply, request),
            tier=tier,
        )
        if request.is_checked and (result := checked(request, result, self.form)).problem:
            may_improve = is_one and reply.finish_reason not in ("length", "content_filter")
            if may_improve and len(job.misfits) + 1 < self.max_answer_attempts:
                return life.send_back(job, reply.text, result.problem)
            if not self.keeps_misfits:
                why = f"the answer does not fit: {result.problem}"
                return life.give_up(job, JobFailure(MISFIT, "unknown", why, time.time()))
        return life.succeed(job, result)

    async def _stream(self, feed: Feed, request: ChatRequest, options: CallKeywords) -> Reply:
        feed.add({"type": "turn_started", "turn": 0})  # an earlier run's text no longer counts
        async with self._runtime.stream(request, **options) as stream:
            async for delta in stream:
                if delta.is_restart:
                    feed.add({"type": "turn_started", "turn": 0})
                feed.stream("reasoning", delta.reasoning)
                feed.stream("text", delta.text)
        return stream.reply

    async def _embed(self, held: Held, request: ChatRequest, options: CallKeywords) -> Move:
        """In a pack, each text is a row of its own, so one that is refused spoils no other."""
        fields: dict[str, Any] = {**request.body, **options, "fallbacks": None}
        texts = fields.pop("input")
        vectors: dict[int, Vector] = {}
        refusals: dict[int, tuple[str, str]] = {}
        while True:
            left = [at for at in range(len(texts)) if at not in vectors and at not in refusals]
            try:
                result = await self._runtime.embed([texts[at] for at in left], **fields)
                break
            except AgentError as error:
                if not (held.job.request.is_pack and "index" in error.metadata):
                    raise
                found = zip(left, error.metadata["vectors"], strict=True)
                vectors |= {at: vector for at, vector in found if vector is not None}
                why = error.message.partition("was refused: ")[2]
                refusals[left[error.metadata["index"]]] = error.code, why
        vectors |= zip(left, result.vectors, strict=True)
        result = replace(result, vectors=[vectors[at] for at in sorted(vectors)])
        output = [(at, *why) for at, why in refusals.items()] or None
        return embedded(held.job, result, result.endpoint, output=output)


def embedded(job: Job, result: Embeddings, endpoint: str, **fields: Any) -> Move:
    fields |= {"upstream_model": result.upstream_model, "body": whole(result, "base64").decode()}
    return life.succeed(job, JobResult("", result.model, endpoint, job.usage, "stop", **fields))


def _body(reply: Reply, request: JobRequest) -> str:
    if not request.api:
        return ""
    if reply.dialect == request.api:
        return reply.body.decode(errors="replace")
    return APIS[request.api].writer(reply.model, request.params).whole(reply).decode()
