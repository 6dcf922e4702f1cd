"""A call's typed answer: asking for it, reading it, and sending back one that does not fit."""

from ..apis.formats import MAX_ANSWER_ATTEMPTS
from .form import Answer, OutputForm
from .requests import with_correction, with_format

__all__ = ["MAX_ANSWER_ATTEMPTS", "Answer", "OutputForm", "with_correction", "with_format"]
