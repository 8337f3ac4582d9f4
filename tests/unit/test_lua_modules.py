"""The bundler of the Lua scripts, and the checks that luacheck cannot make across modules."""

import re
from pathlib import Path

import pytest

from celery_singleton_lock.store import clients, scripts

LUA_DIRECTORY = Path(scripts.__file__).parent / "lua"


@pytest.fixture
def sources(monkeypatch):
    """The Lua files that the bundler reads, by name."""
    sources = {}
    monkeypatch.setattr(scripts, "read_lua", lambda name: sources[name].encode())
    yield sources
    scripts.load_script.cache_clear()
    clients.clear_memory()


def test_a_module_runs_once_and_only_if_it_is_required(sources):
    sources["lib/counted"] = "return { count = redis.call('INCR', 'load_count') }"
    sources["lib/unused"] = "error('loaded')"
    sources["main"] = """
        -- A comment does not require('absent').
        if ARGV[1] then require('unused') end
        return { require('counted').count, require('counted').count }
    """
    assert clients.get_memory_client().eval(scripts.load_script("main", 0).source, 0) == [1, 1]


def test_a_cycle_is_rejected(sources):
    sources |= {"main": "require('a')", "lib/a": "require('b')", "lib/b": "require('a')"}
    with pytest.raises(ImportError, match="lib/a -> lib/b -> lib/a"):
        scripts.load_script("main", 0)


def test_an_error_is_mapped_in_the_script_that_it_names_or_else_in_each(sources):
    sources |= {"first": "return 1", "second": "return 2"}
    first, second = (scripts.load_script(name, 0) for name in sources)
    location = f"@user_script:{first.source.splitlines().index(b'return 1') + 1}"
    sha = second.sha.decode()
    assert scripts.map_error(f"{sha} {location}", [first, second]) == f"{sha} lua/second.lua:1"
    assert scripts.map_error(location, [first, second]) == "lua/first.lua:1 or lua/second.lua:1"


def test_every_name_that_is_read_from_a_module_is_exported():
    exports = {"settings": {*scripts._SETTINGS, "MIN_QUIET_PERIOD"}}
    for path in LUA_DIRECTORY.glob("lib/*.lua"):
        source = path.read_text()
        pattern = r"function M\.(\w+)|\bM\.(\w+)(?=(?:, M\.\w+)* = )|^  (\w+) = .*,"
        exports[path.stem] = {"".join(names) for names in re.findall(pattern, source, re.MULTILINE)}

    undefined = []
    for path in LUA_DIRECTORY.rglob("*.lua"):
        source = re.sub(r"-- .*", "", path.read_text())
        required = set(re.findall(r"require\('(\w+)'\)", source))
        for module, name in re.findall(r"(?<![\w.])(\w+)(?:'\))?\.(\w+)", source):
            is_own = module == "M"
            if (is_own or module in required) and name not in exports[
                path.stem if is_own else module
            ]:
                undefined.append(f"{path.name}: {module}.{name}")
    assert undefined == []
