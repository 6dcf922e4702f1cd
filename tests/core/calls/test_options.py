"""Every interface takes every option of a call, and shows it to `help` and to type checkers."""

from inspect import signature
from typing import Any, get_type_hints

import pytest

import seawall
from seawall.core.calls.options import open_keywords

OPTIONS = get_type_hints(seawall.CallKeywords)


def keywords_of(function):
    parameters = signature(function).parameters.values()
    return {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}


def test_type_checkers_are_shown_each_option():
    assert keywords_of(open_keywords) == OPTIONS


@pytest.mark.parametrize("kind", [seawall.Runtime, seawall.BlockingRuntime])
def test_help_shows_each_option_of_a_call(kind):
    assert keywords_of(kind.stream) == OPTIONS
    assert keywords_of(kind.generate) == OPTIONS | {"output": Any, "max_answer_attempts": int}
    assert keywords_of(kind.embed).keys() == OPTIONS.keys() - {"fallbacks"}
    assert list(signature(kind.generate).parameters)[:2] == ["self", "prompt"]


@pytest.mark.parametrize("kind", [seawall.Agent, seawall.BlockingAgent])
def test_help_shows_each_option_of_an_agent(kind):
    assert keywords_of(seawall.create_agent).keys() >= {*OPTIONS, "tools"}
    own = {"journal", "decisions", "fallback_model", "context", "max_usage"}
    assert keywords_of(kind.generate).keys() == own | OPTIONS.keys() - {"hooks"}


def test_every_public_name_loads():
    assert all(getattr(seawall, name) is not None for name in seawall.__all__)
