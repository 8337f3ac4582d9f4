"""The contents of pydantic models, dataclasses and secrets. It does not import pydantic."""

import dataclasses
import inspect
import typing
from annotationlib import Format
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

SECRET_MASK = "*" * 10  # what pydantic prints for a secret
_HIDDEN = "(hidden)"  # the name under which a key includes attributes that it must not show

generated_id_finder: ContextVar[Callable[[], Set[int]]] = ContextVar("id_finder", default=frozenset)
"""Returns the ids of the models that the caller did not create, as by validation of a dict."""


class Secret:
    """Marks `value` as one that counts in a key, and must not be shown in it."""

    def __init__(self, value: object) -> None:
        self._value = value

    def get_secret_value(self) -> object:
        return self._value


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def has_fields(value: object) -> bool:
    return hasattr(type(value), "model_fields_set") or dataclasses.is_dataclass(type(value))


def get_fields(value: Any) -> dict[str, object]:
    """Return the values that identify the model or dataclass `value`, by name."""
    is_model = hasattr(type(value), "model_fields_set")
    fields, hidden = _split_model(value) if is_model else _split_dataclass(value)
    return {**fields, _HIDDEN: Secret(hidden)} if hidden else fields


def _split_dataclass(value: Any) -> tuple[dict[str, object], dict[str, object]]:
    """Return the fields of `value`, and the other attributes, in which an InitVar may be stored."""
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if value.__dataclass_fields__.keys() == fields.keys():
        return fields, {}
    parameters = inspect.signature(type(value), annotation_format=Format.FORWARDREF).parameters
    attributes = getattr(value, "__dict__", {}) if parameters.keys() - fields.keys() else {}
    return fields, {name: item for name, item in attributes.items() if name not in fields}


def _split_model(model: Any) -> tuple[dict[str, object], dict[str, object]]:
    """Return the fields and extras of `model`, and the attributes that its repr may not show."""
    declared = type(model).model_fields
    fields = {name: item for name, item in vars(model).items() if name in declared}
    hidden = _get_assigned_private_attributes(model, fields)
    for name in fields.keys() - model.model_fields_set:
        field = declared[name]
        if not (field.default_factory and fields[name]):
            continue
        # A new UUID or timestamp would give equal arguments different keys.
        if id(model) in generated_id_finder.get()():
            del fields[name]
        elif field.exclude or not field.repr:
            fields[name] = Secret(fields[name])
    allows_extras = model.model_config.get("extra") == "allow"
    for name, item in (model.model_extra or {}).items():
        (fields if allows_extras and name not in declared else hidden)[name] = item
    return fields, hidden


def _get_assigned_private_attributes(model: Any, fields: dict[str, object]) -> dict[str, object]:
    """Return the private attributes of `model` that identify it.

    Omit those that follow from `fields`, or that differ in every instance, as a mutex does.
    """
    if not (attributes := model.__pydantic_private__):
        return {}
    first, second = (_rebuild_model(model, fields).__pydantic_private__ for _ in range(2))
    return {
        name: item
        for name, item in attributes.items()
        if name not in first
        or (_is_equal(first[name], second.get(name)) and not _is_equal(first[name], item))
    }


def _rebuild_model(model: Any, fields: dict[str, object]) -> Any:
    data = fields["root"] if model.__pydantic_root_model__ else dict(fields)
    try:
        return model.__pydantic_validator__.validate_python(data, by_alias=False, by_name=True)
    except Exception:  # its validators accept only their own input
        return model.model_construct(**fields)


def _is_equal(first: object, second: object) -> bool:
    try:
        return first is second or bool(first == second)
    except Exception:  # an array has no truth value
        return False


def find_model_ids(value: object) -> set[int]:
    """Return the id of each model or dataclass in `value`, at any depth."""
    model_ids, visited_ids, pending = set(), set(), [value]
    while pending:
        if id(value := pending.pop()) in visited_ids:
            continue
        visited_ids.add(id(value))
        if has_fields(value):
            model_ids.add(id(value))
            pending += getattr(value, "__dict__", {}).values()
        elif isinstance(value, Mapping | list | tuple | Set):
            pending += value.values() if isinstance(value, Mapping) else value
    return model_ids


def _flatten_annotation(annotation: object) -> list[Any]:
    """Return `annotation`, its arguments and what its aliases stand for, at any depth."""
    parts: list[Any] = [annotation]
    for part in parts:  # which grows
        children = [*typing.get_args(part)]
        if isinstance(part, typing.NewType):
            children.append(part.__supertype__)
        elif isinstance(alias := typing.get_origin(part) or part, typing.TypeAliasType):
            with suppress(NameError):  # it names a type that only type checkers import
                children.append(alias.__value__)
        parts += [child for child in children if child not in parts]
    return parts


def may_declare_secrets(annotation: object) -> bool:
    return any(
        hasattr(part, "get_secret_value") or hasattr(part, "model_validate")
        for part in _flatten_annotation(annotation)
    )


def mark_secrets(value: object, annotation: object) -> object:
    """Wrap the parts of `value` that `annotation` declares secret and validation has not wrapped.

    A message carries a secret as plain text, and a dict that is invalid is never a model.
    """
    if value is None or is_secret(value) or has_fields(value):
        return value
    if isinstance(value, list | tuple):
        return [mark_secrets(item, annotation) for item in value]
    parts = _flatten_annotation(annotation)
    if not isinstance(value, Mapping):
        return Secret(value) if any(hasattr(part, "get_secret_value") for part in parts) else value
    annotations = {
        alias: field.annotation
        for part in parts
        if isinstance(part, type)
        for name, field in getattr(part, "model_fields", {}).items()
        for alias in (name, field.validation_alias)
        if isinstance(alias, str)
    }
    return {
        name: mark_secrets(item, annotations.get(name, annotation)) for name, item in value.items()
    }
