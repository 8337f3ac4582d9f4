"""Finding settings and environment variables that look like lock settings, and are not read."""

import difflib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from celery.utils.text import match_case

from ..errors import LockConfigError
from . import options

ADDRESS_SETTINGS = ("lock_url", "lock_client_factory", "lock_namespace")
_SETTINGS = (*ADDRESS_SETTINGS, *(f"lock_{name}" for name in options.APP_DEFAULTS))
_QUALIFIERS = ("celery", "celeryd", "singleton", "redis", "task", "default")
_SYNONYMS = {
    "lock_url": re.compile(r"locks?(_(backend|broker|store|server))?(_(url|uri|dsn|host|db))?"),
    "lock_namespace": re.compile(r"locks?(_key)?_prefix"),
}


def find_similar_name(name: str, known_names: Iterable[str]) -> str | None:
    if not name.lower().startswith("l"):  # block_key is no typo
        return None
    return next(iter(difflib.get_close_matches(name.lower(), known_names, 1, cutoff=0.85)), None)


def reject_unread_settings(conf: Any) -> None:
    """Raise LockConfigError, which shows no value, if a value meant for the locks is ignored."""
    namespace = conf.finalize().prefix or ""
    prefixes = ("celery_", "celeryd_", namespace.lower() or "celery_")
    for key in [*conf]:
        if not isinstance(key, str):
            continue
        is_foreign = key.isupper() and (namespace or not _is_old_style_setting(conf, key))
        if key.lower().startswith(prefixes) or not is_foreign:
            _check_setting(conf, key)
    for key, value in [*os.environ.items()]:
        name = key.lower().startswith(prefixes) and _find_intended_setting(key, namespace)
        if not name or _is_in_effect(conf, name, value):
            continue
        if name == "lock_url" and str(conf.get(name)).strip().lower().startswith("memory:"):
            continue  # a test overrides it
        raise LockConfigError(
            f"The environment variable {key} has no effect: locks read only the app's settings. "
            f'Set {_add_namespace(name, namespace)} = os.environ["{key}"] there, '
            "or rename the variable if it is not for the locks."
        )


def _is_old_style_setting(conf: Any, key: str) -> bool:
    """Return False if the uppercase `key` may be Django's or Flask's, as LOCK_BACKEND may."""
    if find_similar_name(key, _SETTINGS) or key.lower() in options.NAMES:
        return True
    return key.startswith("LOCK") and "redis" in f"{key} {conf[key]}".lower()


def _check_setting(conf: Any, key: str) -> None:
    namespace = conf.prefix or ""
    name = _find_intended_setting(key, namespace)
    if name and key not in (name, spelling := _add_namespace(name, namespace)):
        if not _is_in_effect(conf, name, conf[key]):
            raise LockConfigError(f"The setting {key} has no effect. Did you mean {spelling}?")
    elif not name:
        option = key.lower().removeprefix(namespace.lower() or "celery_")
        if option in options.NAMES:
            raise LockConfigError(f"{key} is not an app setting. Set {option} on each task.")


def _add_namespace(name: str, namespace: str) -> str:
    return str(match_case(namespace + name, namespace))


def _find_intended_setting(key: str, namespace: str) -> str | None:
    words = key.lower().removeprefix(namespace.lower()).split("_")
    name = "_".join(word for word in words if word not in _QUALIFIERS)
    for setting, pattern in _SYNONYMS.items():
        if pattern.fullmatch(name) and (name not in ("lock", "locks") or "redis" in words):
            return setting
    return find_similar_name(name, _SETTINGS)


def _is_in_effect(conf: Any, name: str, value: object) -> bool:
    """True if `value` is blank, or the application has passed it on to the setting `name`."""
    if options.is_blank(value):
        return True
    actual_values = [conf.get(name), conf.get(_add_namespace(name, conf.prefix or ""))]
    if read := options.READERS.get(name.removeprefix("lock_")):
        with suppress(LockConfigError):
            return any(read(name, value) == read(name, actual) for actual in actual_values)
        return False
    if name == "lock_url" and options.is_blank(actual_values[0]):
        if conf.get("lock_client_factory"):  # which may read it
            return True
        is_redis_broker = str(conf.broker_url).startswith(("redis", "sentinel", "valkey"))
        actual_values = [conf.broker_url if is_redis_broker else conf.result_backend]
    pattern = rf"(?<!\w){re.escape(str(value).strip())}(?!\w)"  # it may be a part, such as the host
    return any(actual and re.search(pattern, str(actual)) for actual in actual_values)
