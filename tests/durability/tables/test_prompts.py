"""A row's prompt, from a template or a function."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from seawall import ValidationError
from seawall.durability.tables.prompts import prompter


def fault_of(prompt_of, row):
    with pytest.raises(ValueError) as caught:
        prompt_of(row)
    assert not isinstance(caught.value, ValidationError)
    return str(caught.value)


@pytest.mark.parametrize(
    ("template", "row", "prompt"),
    [
        ("{Review text} {a.b} {2024}", {"Review text": "{x}", "a.b": 0, "2024": "%s"}, "{x} 0 %s"),
        ('5% {{"a": { a }}}', {"a": False, "unused": None}, '5% {"a": False}'),
        ("{Q1: Why?} {w [kg]}", {"Q1: Why?": "So", "w [kg]": "3"}, "So 3"),
        ("{p:.2f} {n:03} {n:,} {n!r} {p:.1}", {"p": "1.5", "n": "7"}, "1.50 007 7 '7' 1"),
        ("{u[name]} {d.year} {d:%d}", {"u": {"name": "Al"}, "d": date(2024, 1, 2)}, "Al 2024 02"),
    ],
)
def test_a_template_is_filled(template, row, prompt):
    assert prompter(template)(row) == prompt


async def fetched(row):
    return "Hi"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("Label {}", "put a heading in it"),
        ("Label {0}", "put a heading in it"),
        ("Label {{review}}", "names no column.*single braces"),
        ("Label {review", "write {{ and }}"),
        ('{review} as {"label": "good"}', "looks like JSON.*write {{ and }}"),
        ("{review!x}", "only !r"),
        (fetched, "must not be async"),
        (None, "a template or a function"),
    ],
)
def test_a_mistaken_prompt_is_refused_at_once(prompt, message):
    with pytest.raises(ValidationError, match=message):
        prompter(prompt)


@pytest.mark.parametrize("prompt", ["{review}", lambda row: row["review"]])
def test_a_missing_column_stops_the_run_but_a_missing_key_is_one_rows_fault(prompt):
    with pytest.raises(ValidationError, match=r"did you mean 'Review'.*columns are Review, id"):
        prompter(prompt)({"id": 1, "Review": "Good"})
    prompt_of = prompter(prompt)
    assert prompt_of({"review": "Good"}) == "Good"
    assert "has no 'review'" in fault_of(prompt_of, {"id": 2})


@pytest.mark.parametrize(
    "empty", [None, "", " \xa0\n", np.nan, np.float32("nan"), pd.NA, pd.NaT, Decimal("NaN")]
)
def test_an_empty_cell_is_a_fault(empty):
    assert fault_of(prompter("{a}"), {"a": empty}) == "the column 'a' is empty"


def test_a_cell_that_cannot_be_shown_is_a_fault():
    assert "'1,5': it is not a number" in fault_of(prompter("{p:.2f}"), {"p": "1,5"})
    assert "written {u[key]}" in fault_of(prompter("{u.name}"), {"u": {"name": "Al"}})
    assert "half of a character" in fault_of(prompter("{a}"), {"a": "\ud83d"})


def test_a_function_gets_a_row_of_its_own_and_may_return_messages():
    row = {"0": "Hi"}
    prompt_of = prompter(lambda row: [{"role": "user", "content": row[0] + row.pop("0")}])
    assert (prompt_of(row), row) == ([{"role": "user", "content": "HiHi"}], {"0": "Hi"})


@pytest.mark.parametrize("made", [None, " ", [], ["Hi"], [{"role": "user", "content": np.nan}], 5])
def test_a_wrong_result_is_a_fault(made):
    assert "must return some text" in fault_of(prompter(lambda row: made), {})


def test_a_functions_own_mistakes_are_not_taken_for_the_tables():
    with pytest.raises(KeyError):
        prompter(lambda row: {}[row["a"]])({"a": "x"})
    with pytest.raises(ValidationError, match="must not be async"):
        prompter(lambda row: fetched(row))({})


def test_a_heading_in_capitals_or_under_a_title_is_pointed_out():
    with pytest.raises(ValidationError, match="did you mean 'ID'"):
        prompter("{id}")({"ID": "1", "REVIEW": "Good"})
    with pytest.raises(ValidationError, match="remove the rows above the headings"):
        prompter("{id}")({"Sales report": "id,review"})
