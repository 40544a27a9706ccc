"""Puts a real Redis on virtual time, by wrapping redis-py's public calls in this process.

Each script is told the virtual time in place of Redis's own, and each call from a thread takes a
virtual round trip. Keys still expire by the wall clock, so tests read their TTL instead of waiting.
"""

from dataclasses import dataclass
from itertools import count

import redis

# The time comes as a last argument, and the script's own ``redis`` answers TIME with it.
_PRELUDE = """
local microseconds, server = tonumber(table.remove(ARGV)), redis
local function with_virtual_time(call)
  return function(command, ...)
    local reply = call(command, ...)
    if command ~= 'TIME' or reply.err then return reply end
    return {tostring(math.floor(microseconds / 1e6)), tostring(microseconds % 1e6)}
  end
end
local redis = setmetatable(
  {call = with_virtual_time(server.call), pcall = with_virtual_time(server.pcall)},
  {__index = server})
"""


@dataclass
class Cable:
    """The way from some workers to Redis. Give them its URL, and change it as they run."""

    url: str = ""
    round_trip: float = 0.0002
    is_cut: bool = False  # calls time out, and never reach Redis
    key_calls: int = 0  # those that are about a key's state


class VirtualRedis:
    def __init__(self, clock, monkeypatch):
        self._clock, self._cables, self._numbers = clock, {None: Cable()}, count()
        self._scripts = set()
        execute, register = redis.Redis.execute_command, redis.Redis.register_script

        def register_script(client, source):
            script = register(client, _PRELUDE + source)
            self._scripts.add(script.sha)
            return script

        def execute_command(client, *args, **options):
            return self._call(client, args, lambda args: execute(client, *args, **options))

        monkeypatch.setattr(redis.Redis, "register_script", register_script)
        monkeypatch.setattr(redis.Redis, "execute_command", execute_command)

    def cable(self, url, **fields):
        name = f"cable-{next(self._numbers)}"
        self._cables[name] = Cable(f"{url}?client_name={name}", **fields)
        return self._cables[name]

    def _call(self, client, args, execute):
        clock, options = self._clock, client.connection_pool.connection_kwargs
        cable = self._cables.get(options.get("client_name"), self._cables[None])
        half_trip = cable.round_trip / 2 * clock.threads.is_in_one()
        clock.sleep(half_trip)
        if cable.is_cut:
            clock.sleep(options.get("socket_timeout") or 0)
            raise redis.TimeoutError("Timeout reading from socket")
        cable.key_calls += any(str(arg).startswith("polite:key:") for arg in args)
        if args[0] == "EVALSHA" and args[1] in self._scripts:
            # Redis is another machine, so an error of this one's clock does not reach it.
            args = (*args, round((clock.time() - clock.clock_error) * 1e6))
        try:
            return execute(args)
        finally:
            clock.sleep(half_trip)
