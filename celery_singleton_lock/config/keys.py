"""Resolving a task's arguments to the keys that it locks."""

import enum
import inspect
import re
import string
import typing
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from ..celery_compat.task_options import validates_models
from ..errors import LockConfigError
from .models import (
    SECRET_MASK,
    find_model_ids,
    generated_id_finder,
    is_secret,
    mark_secrets,
    may_declare_secrets,
)
from .rates import Rates, read_limit_and_rates
from .readers import SHARED
from .values import as_text, contains_secret, encode_canonical
from .values import digest as digest

MAX_KEYS = 100
_MAX_KEY_LENGTH = 200  # bytes

_TOO_MANY_KEYS = f"one lock takes at most {MAX_KEYS} keys. Use a coarser key."
_STEP = re.compile(r"\.([^.\[]+)|\[([^\]]+)\]")
_FOREIGN_PLACEHOLDER = re.compile(
    r"""
    %\((?P<percent>[^)]*)\) | %(0\d)?[sdir](?![^\W_])   # %(id)s, %s
    | \$(?P<dollar>[^\W\d]\w*) | \$\x00                 # $id, ${id} with NUL for its field
    | [{<]\s*(?P<bracketed>\w+)\s*[}>]                  # {{id}}, <id>
    """,
    re.VERBOSE,
)
_CONVERSIONS: dict[str | None, Callable[[Any], Any]] = {"r": repr, "s": as_text, "a": ascii}

Arguments = dict[str, Any]
Part = Callable[[Arguments], object]
LimitedKeys = tuple[dict[str, int], dict[str, Rates]]  # by key: its limit; any rates of its Limit


class _Rule(enum.Enum):
    BY_ARGUMENTS = "by_arguments"


by_arguments: typing.Final = _Rule.BY_ARGUMENTS
"""A `lock_key`: the task's name, and a digest of all its arguments."""


def clean_keys(keys: object) -> tuple[str, ...]:
    """Return `keys`, one key or several, in stored form: sorted and without duplicates."""
    if isinstance(keys, str):
        return (_shorten_key(keys),)
    found: set[str] = set()
    for key in _flatten_keys(keys):
        if key is None or isinstance(key, bool | Mapping):
            raise LockConfigError(f"a key is text, not {type(key).__name__}. Build it as a string.")
        found.add(_shorten_key(as_text(key)))
        if len(found) > MAX_KEYS:
            raise LockConfigError(_TOO_MANY_KEYS)
    return tuple(sorted(found))


def _resolve_limits(given: list[object], default: int) -> LimitedKeys:
    """Return the limit and rates of each key in `given`. A repeated key gets its lowest limit.

    A key that is not in a dict has the limit `default`.
    """
    limits: dict[str, int] = {}
    rates: dict[str, Rates] = {}
    for item in _flatten_keys(given):
        for key, limit in item.items() if isinstance(item, Mapping) else [(item, default)]:
            for cleaned in clean_keys(key):
                count, key_rates = read_limit_and_rates(f"the limit of {cleaned!r}", limit)
                limits[cleaned] = min(count, limits.get(cleaned, SHARED))
                if key_rates:
                    rates[cleaned] = rates.get(cleaned, ()) + key_rates
            if len(limits) > MAX_KEYS:
                raise LockConfigError(_TOO_MANY_KEYS)
    return dict(sorted(limits.items())), rates


def _flatten_keys(keys: object) -> Iterable[object]:
    if isinstance(keys, Iterable) and not isinstance(keys, str | bytes | Mapping):
        for key in keys:
            yield from _flatten_keys(key)
    else:
        yield keys


def _shorten_key(key: str) -> str:
    """Return `key`, or a prefix and a digest if it is too long or is not valid Unicode."""
    if not key:
        raise LockConfigError("a key is empty. Give it a prefix, as in 'account:{account_id}'.")
    if key.isascii() and len(key) <= _MAX_KEY_LENGTH:
        return key
    encoded = key.encode(errors="surrogatepass")
    start = encoded[:_MAX_KEY_LENGTH].decode(errors="ignore")
    if start == key:
        return key
    return f"{encoded[:120].decode(errors='ignore')}…{digest(encoded)}"


class KeyRule:
    """A task's `lock_key` or `lock_fair_by`, checked against the task's signature."""

    def __init__(
        self,
        spec: object,
        task_name: str,
        run: Callable[..., Any],
        limit: int = 1,
        option: str = "lock_key",
    ) -> None:
        self._option = option
        self.constant_keys: set[str] = set()  # those that are the same for every call
        self._task_name = task_name
        self._limit = limit
        self._signature = _get_signature(run)
        self.parameters = self._signature.parameters
        self._extras = next((n for n, p in self.parameters.items() if p.kind is p.VAR_KEYWORD), "")
        parameters = self.parameters.values()
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._is_plain = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        self._annotations = _get_annotations(run)
        self._needs_arguments = False
        specs = spec if isinstance(spec, list | tuple | set | frozenset) else [spec]
        if not 0 < len(specs) <= MAX_KEYS:
            raise LockConfigError(f"lock_key must list from 1 to {MAX_KEYS} keys.")
        # Only with pydantic=True does the body not receive the items that a model ignores.
        keeps_extras = by_arguments in specs and not validates_models(run)
        self._validators = {
            name: validate
            for name, annotation in self._annotations.items()
            if name != self._extras and (validate := _find_validator(annotation, keeps_extras))
        }
        self.runs_user_code = bool(self._validators)
        self._parts = [self._compile(spec) for spec in specs]
        self._fixed = None if self._needs_arguments else self._build_keys({})

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, int]:
        """Return the keys in order, each with its limit. With none, the call needs no lock."""
        return self.resolve_keys(args, kwargs)[0]

    def resolve_keys(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LimitedKeys:
        if self._fixed:
            return self._fixed
        arguments = self._bind(args, kwargs)
        try:
            if not self._validators:
                return self._build_keys(arguments)
            with generated_id_finder.set(self._validate_models(arguments)):
                return self._build_keys(arguments)
        except LockConfigError as error:
            raise LockConfigError(f"Task {self._task_name}: in {self._option}, {error}") from None

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        if self._is_plain:  # a fast path for Signature.bind
            given = dict(zip(self.parameters, args, strict=False), **kwargs)
            arguments = self._defaults | given
            each_once = len(given) == len(args) + len(kwargs)
            if each_once and arguments.keys() == self.parameters.keys():
                return arguments
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def _validate_models(self, arguments: Arguments) -> Callable[[], set[int]]:
        """Replace the dicts that stand for models. Return a value for `generated_id_finder`.

        A model arrives as a dict through delay(), and as itself in a direct call.
        """
        generated, supplied = [], []
        for name, validate in self._validators.items():
            given = arguments[name]
            if isinstance(given, dict):
                with suppress(ValueError):  # the task reports the validation error
                    arguments[name] = validate(given)
                generated.append(arguments[name])
                supplied.append(given)
            elif given is self._defaults.get(name):
                generated.append(given)
        # The search costs many times more than validation, and few keys need it.
        return cache(lambda: find_model_ids(generated) - find_model_ids(supplied))

    def _build_keys(self, arguments: Arguments) -> LimitedKeys:
        keys = []
        rates: dict[str, Rates] = {}
        for part in self._parts:
            keys.append(part(arguments))
        if len(keys) == 1 and type(keys[0]) is str:
            limits = {_shorten_key(keys[0]): self._limit}
        else:
            limits, rates = _resolve_limits(keys, self._limit)
        for key in limits:
            if SECRET_MASK in key and contains_secret(arguments):
                raise LockConfigError(
                    f"a secret is printed as {SECRET_MASK}, which is the same for every secret. "
                    "Use by_arguments or a template field such as {login.token}: both digest it."
                )
        return limits, rates

    def _compile(self, spec: object) -> Part:
        if spec is None:
            return lambda _: self._task_name
        if isinstance(spec, Mapping) and spec:
            for key, limit in spec.items():
                read_limit_and_rates(f"the limit of {key!r}", limit)
            parts = [(self._compile(key), limit) for key, limit in spec.items()]
            return lambda arguments: (
                {key: n} for part, n in parts for key in _flatten_keys(part(arguments))
            )
        if isinstance(spec, str) and spec in (*self.parameters, "by_arguments"):
            fix = f'"{{{spec}}}"' if spec in self.parameters else "by_arguments, with no quotes"
            raise LockConfigError(
                f"lock_key {spec!r} would be one key for every call. Write {fix}."
            )
        if isinstance(spec, str):
            return self._compile_template(spec)
        self._needs_arguments = True
        if spec is by_arguments:
            return lambda arguments: f"{self._task_name}:{digest(encode_canonical(arguments))}"
        if callable(spec):
            self.runs_user_code = True
            return self._compile_function(spec)
        raise LockConfigError(
            f"lock_key cannot be a {type(spec).__name__}. "
            "Give a template, a function, by_arguments, a list of these, "
            "or a dict from these to limits."
        )

    def _compile_template(self, template: str) -> Part:
        try:
            parsed = list(string.Formatter().parse(template))
        except ValueError as error:
            raise LockConfigError(
                f"lock_key {template!r} is not a template: {error}. Double a literal brace."
            ) from None
        self._reject_foreign_placeholders(template, parsed)
        if all(field is None for _, field, _, _ in parsed):
            self.constant_keys.add(template)
        pieces = [
            (literal, field is not None and self._compile_field(field, spec or "", conversion))
            for literal, field, spec, conversion in parsed
        ]

        def fill(arguments: Arguments) -> str:
            key = ""
            for literal, field in pieces:
                key += literal + field(arguments) if field else literal
            return key

        return fill

    def _reject_foreign_placeholders(self, template: str, parsed: list[tuple[Any, ...]]) -> None:
        """Reject another template language's placeholder, which `str.format` treats as text."""
        names = [*self.parameters, "task_name"]
        fields = [re.split(r"[.\[]", field)[0] for _, field, _, _ in parsed if field]
        text = "".join(literal + ("\0" if field else "") for literal, field, _, _ in parsed)
        for match in _FOREIGN_PLACEHOLDER.finditer(text):
            name = match["percent"] or match["dollar"] or match["bracketed"]
            if match["bracketed"] and (name not in names or name in fields):
                continue  # literal text, such as a Redis hash tag
            is_word_start = not text[: match.start()][-1:].isalnum()
            if match["dollar"] and not (name in names or (is_word_start and self.parameters)):
                continue
            if match[0] == "$\0":
                name = fields[text.count("\0", 0, match.start())]
            raise LockConfigError(
                f"lock_key {template!r} has a placeholder that is not filled in as written: "
                f'templates use str.format. Write "{{{name if name in names else names[0]}}}" '
                "instead, or use a function if the text is meant literally."
            )

    def _compile_field(
        self, field: str, spec: str, conversion: str | None
    ) -> Callable[[Arguments], str]:
        name = re.split(r"[.\[]", field)[0]
        steps = [dotted or item for dotted, item in _STEP.findall(field, len(name))]
        if _STEP.sub("", field) != name or "{" in spec or conversion not in (None, *_CONVERSIONS):
            raise LockConfigError(f"lock_key has a malformed field, {{{field}}}. Use a function.")
        if name == "task_name" and name not in self.parameters:
            return lambda _: format(self._task_name, spec)
        if name not in self.parameters:
            if not (self._extras and name.isidentifier()):
                names = ", ".join(f"{{{name}}}" for name in [*self.parameters, "task_name"])
                raise LockConfigError(
                    f"lock_key has the field {{{field}}}, which is not an argument. "
                    f"Use one of {names}."
                )
            name, steps = self._extras, [name, *steps]
        self._needs_arguments = True
        annotation = self._annotations[name]
        may_be_secret = may_declare_secrets(annotation)

        def render(arguments: Arguments) -> str:
            try:
                value = arguments[name]
                if may_be_secret:
                    value = mark_secrets(value, annotation)
                for step in steps:
                    value = _get_field(value, step)
                text = as_text(value)  # which also rejects a memory address
                if (conversion or spec) and is_secret(value):
                    value = text
                if conversion:
                    value = text = _CONVERSIONS[conversion](value)
                return format(value, spec) if spec else text
            except (LookupError, AttributeError, TypeError, ValueError) as error:
                raise LockConfigError(
                    f"{{{field}}} cannot be filled from this call's arguments "
                    f"({type(error).__name__}). Pass it, or use a function as lock_key."
                ) from None

        return render

    def _compile_function(self, function: Callable[..., object]) -> Part:
        function_signature = _get_signature(function)
        kinds = {name: parameter.kind for name, parameter in function_signature.parameters.items()}
        names = [name for name, kind in kinds.items() if kind != inspect.Parameter.VAR_KEYWORD]
        by_name = all(name in self.parameters and kinds[name] in _NAMED for name in names)

        def call(function: Callable[..., object], arguments: Arguments) -> object:
            if not by_name:
                bound = inspect.BoundArguments(self._signature, arguments)
                return function(*bound.args, **bound.kwargs)
            if len(names) == len(kinds):
                return function(**{name: arguments[name] for name in names})
            named = {name: value for name, value in arguments.items() if name != self._extras}
            return function(**named, **arguments.get(self._extras, {}))

        if all(parameter.kind in _NAMED for parameter in self.parameters.values()):
            try:
                call(function_signature.bind, dict.fromkeys(self.parameters))
            except TypeError as error:
                raise LockConfigError(
                    f"the lock_key function cannot take the task's arguments ({error}). "
                    f"Give it parameters from ({', '.join(self.parameters)}), with no self."
                ) from None
        return lambda arguments: call(function, arguments)


_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, whose annotations may be for type checkers only."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _get_field(value: Any, step: str) -> Any:
    if isinstance(value, Mapping):
        return value[step] if step in value or not step.isdigit() else value[int(step)]
    return value[int(step)] if step.isdigit() else getattr(value, step)


def _get_annotations(run: Callable[..., Any]) -> dict[str, Any]:
    parameters = _get_signature(run).parameters
    hints = {}
    with suppress(NameError, AttributeError, TypeError):  # names imported only for type checkers
        hints = typing.get_type_hints(run)
    return {name: hints.get(name, parameter.annotation) for name, parameter in parameters.items()}


def _find_validator(annotation: Any, keeps_extras: bool) -> Callable[[object], object] | None:
    """Return `model_validate` if `annotation` is a pydantic model, or an optional one."""
    choices = [annotation]
    if type(None) in typing.get_args(annotation):
        choices = [choice for choice in typing.get_args(annotation) if choice is not type(None)]
    validate = getattr(choices[0], "model_validate", None) if len(choices) == 1 else None
    if validate and keeps_extras and "extra" in _get_signature(validate).parameters:
        return partial(validate, extra="allow")
    return validate
