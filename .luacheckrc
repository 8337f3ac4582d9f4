-- Redis runs Lua 5.1, and adds these globals.
std = 'lua51'
read_globals = { 'ARGV', 'KEYS', 'cjson', 'redis' }
max_line_length = 120
