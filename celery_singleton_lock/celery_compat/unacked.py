"""Moving a Redis broker's unacknowledged messages to their queues, in bulk and inside Redis.

kombu stores each as the JSON `[message, exchange, routing key]`, in a hash by delivery tag.
"""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

from kombu.utils.encoding import bytes_to_str
from redis import ResponseError

from .channels import list_bound_queues

# The message is edited as text, because cjson would change its empty arrays and large numbers.
# KEYS: the hash, its index, the queues. ARGV: LPUSH or RPUSH, a header's name, and for each
# message its tag, the indexes of its queues in KEYS, and that header's value or ''.
_MOVE = r"""
local function find_value_end(text, first)
  if text:sub(first, first) ~= '"' then return select(2, text:find('^%a*', first)) end
  local last = first
  repeat
    last = text:find('[\\"]', last + 1)
    local is_escape = text:byte(last) == 92
    if is_escape then last = last + 1 end
  until not is_escape
  return last
end
local function set_field(text, object, name, value, is_optional)
  local _, opening = text:find('"' .. object .. '": {', 1, true)
  if not opening then return text end
  local _, colon = text:find('"' .. name .. '": ', opening, true)
  local last = colon and find_value_end(text, colon + 1)
  if last and last > colon then return text:sub(1, colon) .. value .. text:sub(last + 1) end
  if is_optional then return text end
  local comma = text:byte(opening + 1) == 125 and '' or ', '
  return text:sub(1, opening) .. '"' .. name .. '": ' .. value .. comma .. text:sub(opening + 1)
end
-- The last "}" outside the two strings at the end of `entry`.
local function find_message_end(entry)
  local is_in_string = false
  for index = #entry, 1, -1 do
    local byte = entry:byte(index)
    if byte == 125 and not is_in_string then return index end
    if byte == 34 and not (is_in_string and entry:byte(index - 1) == 92) then
      is_in_string = not is_in_string
    end
  end
end
local missing = {}
for i = 3, #ARGV, 3 do
  local tag, header = ARGV[i], ARGV[i + 2]
  local entry = redis.call('HGET', KEYS[1], tag)
  if entry then
    local message, is_returned = entry:sub(2, find_message_end(entry)), header ~= ''
    if is_returned then message = set_field(message, 'headers', ARGV[2], header) end
    message = set_field(message, 'delivery_info', 'redelivered', tostring(not is_returned), is_returned)
    redis.call('ZREM', KEYS[2], tag) -- first: a full Redis allows a script's later writes
    for index in ARGV[i + 1]:gmatch('%d+') do redis.call(ARGV[1], KEYS[tonumber(index)], message) end
    redis.call('HDEL', KEYS[1], tag)
  else
    table.insert(missing, tag)
  end
end
return missing
"""  # noqa: E501
_READ_ROUTES = """
local routes = {}
for i, tag in ipairs(ARGV) do
  local entry = redis.call('HGET', KEYS[1], tag)
  entry = entry and cjson.decode(entry)
  routes[i] = entry and cjson.encode({ entry[2], entry[3], entry[1].properties.priority or 0 })
end
return routes
"""
_HAS_TAG_AT_FRONT = """
for _, key in ipairs(KEYS) do
  local message = redis.call('LINDEX', key, -1)
  local tag = message and message:match('"delivery_tag": "(.-)"')
  for _, expected in ipairs(ARGV) do
    if tag == expected then return 1 end
  end
end
return 0
"""


def _run_script(channel: Any, script: str, keys: Sequence[str], arguments: Sequence[str]) -> Any:
    keys = [f"{channel.global_keyprefix or ''}{key}" for key in keys]  # kombu does not, for EVAL
    with channel.conn_or_acquire() as client:
        return client.eval(script, len(keys), *keys, *arguments)


def _get_queue_key(channel: Any, queue: str, priority: object) -> str:
    message = {"properties": {"priority": priority}}
    return str(channel._q_for_pri(queue, channel._get_message_priority(message)))


def _run_move(
    channel: Any, moves: Sequence[tuple[str, Sequence[str], str]], command: str, header_name: str
) -> set[str]:
    """`moves` has each message's tag, the keys of its queues, and its header as JSON or ""."""
    indexes: dict[str, str] = {}
    arguments = [command, header_name]
    for tag, keys, header in moves:
        key_indexes = [indexes.setdefault(key, str(len(indexes) + 3)) for key in keys]
        arguments += tag, " ".join(key_indexes), header
    all_keys = [channel.unacked_key, channel.unacked_index_key, *indexes]
    return set(map(bytes_to_str, _run_script(channel, _MOVE, all_keys, arguments)))


def move_unacked(
    channel: Any, moves: Sequence[tuple[str, str, int | None, str]], header_name: str
) -> set[str]:
    """Append messages to their queues as first deliveries. Return the tags that were not moved.

    `moves` has each message's tag, queue and priority, and its new value of `header_name`.
    """
    get_keys = cache(lambda queue, priority: [_get_queue_key(channel, queue, priority)])
    keyed_moves = [
        (tag, get_keys(queue, priority), json.dumps(header))
        for tag, queue, priority, header in moves
    ]
    try:
        return _run_move(channel, keyed_moves, "LPUSH", header_name)
    except ResponseError as error:
        if not _is_script_denied(error):
            raise
    return {tag for tag, *_ in moves}


def restore_unacked(channel: Any, tags: Sequence[str], *, at_front: bool) -> list[str]:
    """Redeliver those of `tags` that are unacknowledged, in order. Return their queues' keys."""
    tags = tags[::-1] if at_front else tags
    try:
        routes = _run_script(channel, _READ_ROUTES, [channel.unacked_key], tags)
    except ResponseError:  # scripts are denied, or cjson cannot read a message
        for tag in tags:
            channel.qos.restore_by_tag(tag, leftmost=not at_front)
        return []

    @cache
    def get_keys(route: bytes) -> list[str]:
        exchange, routing_key, priority = json.loads(route)
        queues = list_bound_queues(channel, exchange, routing_key)
        return [_get_queue_key(channel, queue, priority) for queue in queues]

    moves = [(tag, get_keys(route), "") for tag, route in zip(tags, routes, strict=True) if route]
    _run_move(channel, moves, "RPUSH" if at_front else "LPUSH", "")
    return list({key for _, keys, _ in moves for key in keys})


def has_tag_at_front(channel: Any, queue_keys: Sequence[str], tags: Sequence[str]) -> bool:
    """Return True if the next message of one of `queue_keys` has one of `tags`."""
    return bool(queue_keys and _run_script(channel, _HAS_TAG_AT_FRONT, queue_keys, tags))


def _is_script_denied(error: ResponseError) -> bool:
    return any(text in str(error) for text in ("no permissions", "unknown command"))
