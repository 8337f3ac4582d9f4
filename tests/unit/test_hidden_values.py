"""Values that differ only in what their repr or dump hides have different keys."""

import threading
import uuid
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Annotated, NewType

import pytest
from pydantic import (
    AnyUrl,
    BaseModel,
    ConfigDict,
    Field,
    PostgresDsn,
    PrivateAttr,
    RootModel,
    Secret,
    SecretBytes,
    SecretStr,
    model_validator,
)

from celery_singleton_lock import LockConfigError, LockedTask, by_arguments


def define_task(app, lock_key, annotation=object, **options):
    @app.task(base=LockedTask, lock_key=lock_key, name=uuid.uuid4().hex, shared=False, **options)
    def task(value: annotation): ...

    return task


class Login(BaseModel):
    user: str = "ann"
    token: SecretStr = Field(validation_alias="Token")


class Account(BaseModel):
    id: int
    logins: list[Login]


class Password(SecretStr): ...


class Excluded(BaseModel):
    token: str = Field(exclude=True, repr=False)


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str = Field("", alias="Name")


class Tagged(BaseModel):
    tags: list[str] = Field(default_factory=list)


class Stashing(BaseModel):
    _token: str = ""

    @model_validator(mode="wrap")
    @classmethod
    def stash_token(cls, data, validate):
        data = dict(data)
        token = data.pop("token", "")
        model = validate(data)
        model._token = token
        return model


@dataclass
class Credentials:
    token: object = field(repr=False, compare=False)


@dataclass
class Session:
    token: InitVar[str]

    def __post_init__(self, token):
        self._token = token


def build_tagged(text):
    model = Tagged()
    model.tags.append(text)
    return model


def build_with_default_factory(text, **options):
    class Tenant(BaseModel):
        name: str = Field(default_factory=lambda: text, **options)

    return Tenant()


SECRET_BUILDERS = {
    "SecretStr": SecretStr,
    "SecretBytes": lambda text: SecretBytes(text.encode()),
    "Secret[T]": lambda text: Secret[list[str]]([text]),
    "subclass": Password,
    "field": lambda text: Login(Token=text),
    "root": lambda text: RootModel[SecretStr](text),
    "set": lambda text: {SecretStr(text)},
    "dict key": lambda text: {SecretStr(text): 1},
    "dataclass field": lambda text: Credentials(SecretStr(text)),
    "private attribute": lambda text: Stashing(token=text),
    "InitVar": Session,
    "hidden default_factory": lambda text: build_with_default_factory(text, repr=False),
}
OTHER_BUILDERS = {
    "excluded field": lambda text: Excluded(token=text),
    "extra": lambda text: Open(token=text),
    "field with the name of an extra": lambda text: Open(Name=text, name="same"),
    "mutated default": build_tagged,
    "default_factory": build_with_default_factory,
    "URL": lambda text: AnyUrl(f"https://ann:{text}@example.com"),
    "DSN": lambda text: PostgresDsn(f"postgresql://ann:{text}@example.com/shop"),
    "dataclass": Credentials,
}


@pytest.mark.parametrize("lock_key", [by_arguments, "k:{value}"])
@pytest.mark.parametrize("kind", SECRET_BUILDERS | OTHER_BUILDERS)
def test_different_values_have_different_keys(app, lock_key, kind):
    task, build = define_task(app, lock_key), (SECRET_BUILDERS | OTHER_BUILDERS)[kind]
    [first], [same], [second] = (
        task.get_lock_keys(build(text)) for text in ("hunter2", "hunter2", "hunter3")
    )
    assert first == same != second
    if kind in SECRET_BUILDERS or lock_key is by_arguments:
        assert "hunter" not in first


@pytest.mark.parametrize(
    ("annotation", "lock_key", "build"),
    [
        (Login, by_arguments, lambda text: {"Token": text}),
        (Login, "{value}", lambda text: {"Token": text}),
        (Login, "{value.token}", lambda text: {"Token": text}),
        (Login, "{value.token!r:.40}", lambda text: {"Token": text}),
        (Login, lambda value: value.token, lambda text: {"Token": text}),
        (Stashing, "{value}", lambda text: {"token": text}),
        (Tagged, by_arguments, lambda text: {"ignored by the model": text}),
        (Account, "{value}", lambda text: {"id": "invalid", "logins": [{"Token": text}]}),
        (SecretStr, "{value}", str),
        (Annotated[SecretStr, "doc"] | None, "{value}", str),
        (list[SecretStr], "{value[0]}", lambda text: [text]),
    ],
)
def test_a_secret_in_a_message_is_compared_and_not_shown(app, annotation, lock_key, build):
    task = define_task(app, lock_key, annotation)
    [first], [second] = (task.get_lock_keys(build(text)) for text in ("hunter2", "hunter3"))
    assert first != second
    assert "hunter" not in first


@pytest.mark.parametrize("lock_key", [by_arguments, "{value}"])
def test_a_direct_call_and_a_message_have_the_same_key(app, lock_key):
    for annotation, instance, data in [
        (SecretStr, SecretStr("hunter2"), "hunter2"),
        (Login, Login(Token="hunter2"), {"Token": "hunter2"}),
        (Stashing, Stashing(token="hunter2"), {"token": "hunter2"}),
    ]:
        task = define_task(app, lock_key, annotation)
        assert task.get_lock_keys(instance) == task.get_lock_keys(data)


def test_items_that_the_body_never_receives_are_no_part_of_the_key(app):
    task = define_task(app, by_arguments, Tagged, pydantic=True)
    assert task.get_lock_keys({"ignored": 1}) == task.get_lock_keys({"ignored": 2})


@pytest.mark.parametrize("lock_key", [lambda value: f"k:{value.token}", "k:{value!r}"])
def test_a_key_that_is_built_from_the_mask_of_a_secret_is_rejected(app, lock_key):
    with pytest.raises(LockConfigError, match=r"same for every secret.*by_arguments") as raised:
        define_task(app, lock_key).get_lock_keys(Login(Token="hunter2"))
    assert "hunter2" not in str(raised.value)


def test_asterisks_in_an_argument_are_ordinary_text(app):
    assert define_task(app, "k:{value}").get_lock_keys("*" * 10) == ("k:**********",)


def test_an_iterator_field_is_rejected(app):
    class Batch(BaseModel):
        ids: Iterable[int]

    with pytest.raises(LockConfigError, match="may print the same"):
        define_task(app, by_arguments).get_lock_keys(Batch(ids=[1]))


def test_attributes_that_a_model_derives_are_no_part_of_the_key(app):
    class Article(BaseModel):
        title: str
        _mutex: object = PrivateAttr(default_factory=threading.Lock)
        _trace_id: uuid.UUID = PrivateAttr(default_factory=uuid.uuid4)

        _slug: str

        def model_post_init(self, context):
            self._slug = self.title.lower()

        @cached_property
        def length(self):
            return len(self.title)

    article, task = Article(title="Tea"), define_task(app, "{value}", Article)
    assert article.length == 3
    assert task.get_lock_keys(article) == task.get_lock_keys({"title": "Tea"})
    assert task.get_lock_keys(article) == ('{"title":"Tea"}',)


def test_a_model_within_a_validated_dict_keeps_its_generated_values(app):
    class Post(BaseModel):
        body: Tagged

    task = define_task(app, by_arguments, Post)
    first, second = (task.get_lock_keys({"body": build_tagged(text)}) for text in "ab")
    assert first != second


def test_a_field_of_a_model_with_a_reference_cycle_is_a_key(app):
    class Line(BaseModel):
        order: object = None

    class Order(BaseModel):
        id: int
        lines: list[Line]

        def model_post_init(self, context):
            for line in self.lines:
                line.order = self

    task = define_task(app, "order:{value.id}", Order)
    assert task.get_lock_keys({"id": 7, "lines": [{}]}) == ("order:7",)


type Token = SecretStr
type Tree = Token | list[Tree]


@pytest.mark.parametrize("annotation", [Token, Tree, NewType("ApiKey", SecretStr)])
def test_an_alias_of_a_secret_type_is_a_secret(app, annotation):
    task = define_task(app, "{value}", annotation)
    assert task.get_lock_keys("hunter2") == task.get_lock_keys(SecretStr("hunter2"))
