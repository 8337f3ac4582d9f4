"""Bundles the Lua scripts. Each file in lua/ is a script, and each in lua/lib/ a module.

Redis has no `require`, so a bundle defines its own. That runs a module at most once in a script
call, when it is first required. Redis runs the whole script for every call, so a module that few
requests need is required where it is used, and costs the others nothing.
"""

import hashlib
import re
from collections.abc import Collection
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.resources import files
from typing import NamedTuple

from .clients import TIMEOUT
from .clock import milliseconds

MAX_HEARTBEAT_TIMEOUT = 3.0  # seconds for which a heartbeat marks its worker as alive

# The module `settings`, in milliseconds. load_script() adds MIN_QUIET_PERIOD.
_SETTINGS = {
    "CALL_TIMEOUT": milliseconds(TIMEOUT),
    "GRACE_PERIOD": 1000,  # for a waiter to acquire once it is notified, or to get a subscriber
    "MAX_HEARTBEAT_TIMEOUT": milliseconds(MAX_HEARTBEAT_TIMEOUT),
    "REMEMBERED_AFTER": 250,  # the age from which other watchdogs remember an external lease
}
_DIRECTORY = files(__package__) / "lua"
SCRIPT_NAMES = [file.name[:-4] for file in _DIRECTORY.iterdir() if file.name.endswith(".lua")]
_REQUIRE = re.compile(rb"\brequire\('(\w+)'\)")
_COMMENT = re.compile(rb"^ *--.*", re.MULTILINE)
_ERROR_LOCATION = re.compile(r'(?:@?user_script|\[string "[^"]*"\]):(\d+)')
# One function has all the modules, so a call creates no closure for one that it does not load.
_LOADER_START = b"""local require
do
  local modules = {}
  local function load_module(name)
"""
_LOADER_END = b"""  end
  function require(name)
    local module = modules[name]
    if not module then
      module = load_module(name)
      modules[name] = module
    end
    return module
  end
end
"""


class Script(NamedTuple):
    source: bytes
    sha: bytes
    line_map: tuple[tuple[str, range], ...]  # each file's path, and its lines in `source`

    def locate_line(self, line: int) -> str | None:
        """Return the file and line that `line` of `source` came from, as "path:line"."""
        for path, lines in self.line_map:
            if line in lines:
                return f"{path}:{lines.index(line) + 1}"
        return None


def map_error(message: str, scripts: Collection[Script]) -> str:
    """Replace each bundle line number in `message`, from one of `scripts`, with a file and line.

    Valkey 9.1 does not name the script. The location in each of `scripts` is then listed.
    """
    candidates = [script for script in scripts if script.sha.decode() in message] or scripts

    def map_location(match: re.Match[str]) -> str:
        locations = {script.locate_line(int(match[1])) for script in candidates}
        return " or ".join(sorted(filter(None, locations))) or match[0]

    return _ERROR_LOCATION.sub(map_location, message)


def read_lua(name: str) -> bytes:
    return (_DIRECTORY / f"{name}.lua").read_bytes()


def _read_sources(script: str, settings: bytes) -> dict[str, bytes]:
    """Return the source of `script`, last, and of each module that it can require, by name."""
    sources = {"lib/settings": settings}
    requirements: dict[str, list[str]] = {}
    pending = [script]
    while pending:
        if (name := pending.pop()) not in requirements:
            sources[name] = sources.get(name) or read_lua(name)
            modules = _REQUIRE.findall(_COMMENT.sub(b"", sources[name]))
            requirements[name] = [f"lib/{module.decode()}" for module in modules]
            pending += requirements[name]
    try:
        return {name: sources[name] for name in TopologicalSorter(requirements).static_order()}
    except CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise ImportError(f"Lua modules require each other: {cycle}") from None


@cache
def load_script(name: str, min_quiet_ms: int) -> Script:
    """Bundle lua/`name`.lua. `min_quiet_ms` is the minimum quiet period."""
    settings = _SETTINGS | {"MIN_QUIET_PERIOD": min_quiet_ms}
    fields = ", ".join(f"{setting} = {value}" for setting, value in settings.items())
    lines, line_map = _LOADER_START.splitlines(), []
    for path, source in _read_sources(name, f"return {{ {fields} }}".encode()).items():
        if path == name:
            before, after = _LOADER_END, b""
        else:
            before, after = f"if name == '{path.removeprefix('lib/')}' then".encode(), b"end"
        lines += before.splitlines()
        first_line = len(lines) + 1
        lines += source.splitlines()
        line_map.append((f"lua/{path}.lua", range(first_line, len(lines) + 1)))
        lines.append(after)
    source = b"\n".join(lines)
    sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
    return Script(source, sha, tuple(line_map))
