"""Keeping a fallback from answering a whole file that its own model refuses."""

from collections import Counter, defaultdict

from seawall_machines.failures.errors import Attempt
from seawall_machines.jobs.batch import REFUSALS


class Trial:
    """A model that refuses a line before it has answered a few loses its fallbacks until it has.

    Until then the fault may be in every line, as a schema's is, and not in that one.
    """

    def __init__(self, unproven: Counter[str]) -> None:
        self.unproven = unproven  # the answers that each model has yet to give
        self.withheld: set[str] = set()  # the models whose fallbacks the run's calls may not use
        self._refused = defaultdict[str, set[str]](set)  # jobs, by model
        self._refusals: dict[str, str] = {}

    def hear(self, attempt: Attempt) -> None:
        """A failure at a model that has fallbacks, before its call goes to them."""
        model, error = attempt.model, attempt.error
        if error and error.subtype in REFUSALS and model in self.unproven and "job" in attempt.tags:
            self._refused[model].add(attempt.tags["job"])
            self._refusals.setdefault(model, error.message)
            self.withheld.add(model)

    def answered(self, model: str) -> None:
        if self.unproven:
            self.unproven -= Counter([model])
            self.withheld.intersection_update(self.unproven)

    def take(self, job: str) -> str | None:
        """The model whose fallbacks a job that died was denied, if any. It is told only once."""
        for model, jobs in self._refused.items():
            if job in jobs:
                jobs.remove(job)
                return model
        return None

    def complaint(self, model: str) -> str:
        return (
            f"the model {model!r} refuses all or nearly all lines, so no fallback was asked "
            f"(with no fallbacks, it is tried on every line): {self._refusals[model]}"
        )
