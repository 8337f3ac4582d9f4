"""From arguments to keys."""

import enum
import subprocess
import sys
import uuid
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kombu.utils import json

from celery_singleton_lock import (
    LockConfigError,
    LockedTask,
    Locks,
    by_arguments,
    current_lock,
)
from celery_singleton_lock.config.keys import KeyRule, clean_keys
from harness.process import ROOT

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


class Order(pydantic.BaseModel):
    id: int
    placed: datetime = datetime(2020, 1, 1, tzinfo=UTC)


class Colour(enum.StrEnum):
    RED = "red"


@dataclass
class Point:
    x: int


def compute_keys(app, lock_key, *args, **kwargs):
    @app.task(base=LockedTask, lock_key=lock_key, name=uuid.uuid4().hex, shared=False)
    def task(value, other=7, *rest, **more):
        return current_lock().keys

    held = task(*args, **kwargs)
    assert task.lock_status(*args, **kwargs).keys == held
    return [key.replace(task.name, "NAME") for key in held]


@pytest.mark.parametrize(
    ("rule", "value", "keys"),
    [
        (None, 1, ["NAME"]),
        ("{task_name}:{value}:{other}", 1, ["NAME:1:7"]),
        ("{value.x}", Point(3), ["3"]),
        ("{value.items}", {"items": 3}, ["3"]),
        ("{value[a][0]}", {"a": [5]}, ["5"]),
        ("{value:%Y-%m}", date(2020, 3, 4), ["2020-03"]),
        ("{value:04}{{}}", 5, ["0005{}"]),
        ("{value}", "{other}", ["{other}"]),
        ("{value}", Colour.RED, ["red"]),
        ("{value}", Decimal("100.0"), ["100"]),
        ("{value}", (1, 2), ["[1,2]"]),
        (["b:{value}", "a:{other}", "b:1"], 1, ["a:7", "b:1"]),
        (lambda other: f"o{other}", 1, ["o7"]),
        (lambda a, b: [a, b, a], 1, ["1", "7"]),
        (lambda *args, **kwargs: str(args), 1, ["(1, 7)"]),
    ],
)
def test_rules(app, rule, value, keys):
    assert compute_keys(app, rule, value) == keys


@pytest.mark.parametrize(
    "run",
    [
        lambda a: None,
        lambda a, b=2: None,
        lambda a, **more: None,
        lambda a, *rest: None,
        lambda a, *, b=2: None,
    ],
)
def test_any_signature_gives_one_key_by_position_and_by_keyword(run):
    assert KeyRule("k:{a}", "task", run)((1,), {}) == {"k:1": 1}
    rule = KeyRule(by_arguments, "task", run)
    assert rule((1,), {}) == rule((), {"a": 1})


def test_a_field_may_come_from_extra_keywords(app):
    assert compute_keys(app, "{tenant}", 1, tenant="acme") == ["acme"]
    with pytest.raises(LockConfigError, match=r"\{tenant\} cannot be filled"):
        compute_keys(app, "{tenant}", 1)


@pytest.mark.parametrize("rule", ["{value}", "{value!r}", "{value[0]}", by_arguments])
def test_a_memory_address_is_rejected(app, rule):
    with pytest.raises(LockConfigError, match=r"prints as a memory address.*one of its fields"):
        compute_keys(app, rule, [object()])


@pytest.mark.parametrize(
    ("keys", "fix"),
    [(None, "not NoneType"), ("", "empty"), (range(10**12), "at most 100")],
)
def test_a_function_that_returns_no_usable_key_is_rejected(app, keys, fix):
    with pytest.raises(LockConfigError, match=fix):
        compute_keys(app, lambda: keys, 1)


def digest(value):
    [key] = KeyRule(by_arguments, "task", lambda value: None)((value,), {})
    return key


def test_by_arguments_rejects_what_may_print_the_same():
    class Table:
        def __repr__(self):
            return "[1, 2, ...]"

    with pytest.raises(LockConfigError, match="may print the same"):
        digest(Table())


@pytest.mark.parametrize("spec", [by_arguments, "{event}", "{batch.events}"])
def test_a_value_that_validation_generates_is_no_part_of_the_key(spec):
    class Event(pydantic.BaseModel):
        id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)
        tags: list = pydantic.Field(default_factory=list)

    class Batch(pydantic.BaseModel):
        events: list[Event]

    def run(event: Event, batch: Batch): ...

    def get_keys(event):
        return KeyRule(spec, "task", run)((event, {"events": [event]}), {})

    event = Event()
    assert get_keys({}) == get_keys({"tags": []}) != get_keys({"id": event.id})
    assert get_keys(event) == get_keys(event.model_dump(mode="json"))


def test_the_keys_of_models_and_dataclasses_are_those_of_earlier_versions():
    def run(order: Order, point): ...

    rule = KeyRule([by_arguments, "{order}:{point}"], "task", run)
    expected = {
        '{"id":1,"placed":"2020-01-01T00:00:00+00:00"}:{"x":2}': 1,
        "task:653e3221157203f88cb86d73ec564671": 1,
    }
    assert rule((Order(id=1), Point(2)), {}) == rule(({"id": "1"}, {"x": 2}), {}) == expected


def test_by_arguments_is_stable_across_processes_and_versions():
    value = {
        "id": uuid.UUID(int=5),
        "at": datetime(2020, 1, 1, 1, tzinfo=timezone(timedelta(hours=1))),
        "price": Decimal("1.50"),
        "tags": {"a", "b", "c"},
    }
    program = (
        "from tests.unit.test_keys import *\n"
        "print(digest({'tags': {'c', 'b', 'a'}, 'price': Decimal('1.5'), 'id': uuid.UUID(int=5),"
        " 'at': datetime(2020, 1, 1, tzinfo=timezone.utc)}))"
    )
    subprocess_output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=ROOT, text=True
    )
    assert digest(value) == subprocess_output.strip() == "task:e3cea9fa52ab0010c79807450f96a326"


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.uuids(),
    st.decimals(allow_nan=False),
    st.dates(),
    st.datetimes(datetime(1900, 1, 1), timezones=st.sampled_from([None, UTC])),
)
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.one_of(st.text("abc"), st.integers(), st.none()), inner, max_size=3),
    ),
)


@quick
@given(values)
def test_a_key_survives_the_trip_through_a_message(value):
    sent = json.loads(json.dumps(value))
    template = KeyRule("k:{value}", "task", lambda value: None)
    assert digest(sent) == digest(value)
    assert template((sent,), {}) == template((value,), {})


@quick
@given(st.sets(st.text(st.characters(), min_size=1), min_size=2, max_size=2), st.integers(0, 300))
def test_different_texts_are_different_keys(texts, padding):
    keys = clean_keys("é" * padding + text for text in texts)
    assert len(keys) == 2
    assert all(len(key.encode()) <= 200 for key in keys)
    assert clean_keys(keys) == keys  # so a key that was shown can be typed back


class Text(str):
    """As Django's SafeString, or NumPy's str_."""


@pytest.mark.parametrize("text", [Text("a"), Text("\udc80")])
def test_a_subclass_of_str_is_text_wherever_it_is_given(app, text):
    @app.task(
        base=LockedTask, name=Text("n"), lock_key=lambda key: key, lock_unique=True, shared=False
    )
    def job(key):
        return Locks(app).status(key).holders[0].task_name

    assert job(text) == "n"
    assert job.apply([text], task_id=text).get() == "n"


def test_a_function_of_any_arguments_gets_them_in_one_order(app):
    @app.task(base=LockedTask, lock_key=lambda **all: ":".join(all.values()), shared=False)
    def job(a, b): ...

    assert job.lock_status("1", "2").keys == job.lock_status("1", b="2").keys == ("1:2",)
