"""The store in Redis or Valkey, for gateways on several machines. Each operation is one atomic script."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from time import time
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from sideband.errors import SetupError, StoreError
from sideband.store.store import Retention, StoredResponse
from sideband.store.upkeep import (
    ORPHANED,
    RECORD_WAIT,
    RESPONSE_WAIT,
    SWEEP_ROWS,
    VALUES_PER_NAME,
    SweptStore,
)

# Every key starts with this; the number is the version of the layout.
_PREFIX = "local P = 'sideband:1:'\n"

# A name's values are a list that expires. `log` ranks names by the count of bytes written when each was last
# written or renewed, so the bound is a range of scores. The arguments start with a lifetime and that bound.
_RECORDS = """
local lifetime, bound = ARGV[1], tonumber(ARGV[2])
local function renew(name)
    local size = 250
    for _, value in ipairs(redis.call('LRANGE', P..'record:'..name, 0, -1)) do size = size + #value end
    local last = redis.call('INCRBY', P..'written', size)
    redis.call('ZADD', P..'log', last - size, name)
    for _, old in ipairs(redis.call('ZRANGEBYSCORE', P..'log', '-inf', last - bound - 1)) do
        redis.call('DEL', P..'record:'..old)
        redis.call('ZREM', P..'log', old)
    end
end
"""
_REMEMBER = f"""{_RECORDS}
for i = 3, #ARGV, 2 do
    local key, value = P..'record:'..ARGV[i], ARGV[i + 1]
    if #value < bound / 2 then
        redis.call('LPUSH', key, value)
        redis.call('LTRIM', key, 0, {VALUES_PER_NAME - 1})
        redis.call('PEXPIRE', key, lifetime)
        renew(ARGV[i])
    end
end
"""
_RECALL = f"""{_RECORDS}
local found, recent = {{}}, (redis.call('GET', P..'written') or 0) - bound / 4
for i = 3, #ARGV do found[i - 2] = redis.call('LRANGE', P..'record:'..ARGV[i], 0, -1) end
for i = 3, #ARGV do
    if redis.call('PEXPIRE', P..'record:'..ARGV[i], lifetime) == 1
        and tonumber(redis.call('ZSCORE', P..'log', ARGV[i]) or 0) < recent then renew(ARGV[i]) end
end
return found
"""

# A response is a hash that counts its children. It is kept while it is in `expiry`; its key has no lifetime,
# so that a `volatile-*` policy never evicts it. The arguments start with the time.
_RESPONSES = """
local now = tonumber(ARGV[1])
local function kept(key) return tonumber(redis.call('ZSCORE', P..'expiry', key) or 0) > now end
local function drop(key)
    redis.call('ZREM', P..'expiry', key)
    for _, item in ipairs(cmsgpack.unpack(redis.call('HGET', key, 'items') or cmsgpack.pack({}))) do
        redis.call('ZREM', item, key)
    end
    while redis.call('HGET', key, 'children') == '0' and not redis.call('ZSCORE', P..'expiry', key) do
        local parent = redis.call('HGET', key, 'parent')
        redis.call('DEL', key)
        if redis.call('EXISTS', parent) == 1 then redis.call('HINCRBY', parent, 'children', -1) end
        key = parent
    end
end
local key = P..(ARGV[2] or '')
"""
_SAVE = f"""{_RESPONSES}
local parent, expires, items = P..ARGV[3], ARGV[4], {{}}
if redis.call('EXISTS', key) == 1 then return 1 end
if parent ~= P and redis.call('EXISTS', parent) == 0 then return 0 end
for i = 6, #ARGV do items[i - 5] = P..ARGV[i] end
redis.call('HSET', key, 'body', ARGV[5], 'parent', parent, 'children', 0, 'items', cmsgpack.pack(items))
redis.call('ZADD', P..'expiry', expires, key)
for _, item in ipairs(items) do redis.call('ZADD', item, expires, key) end
if parent ~= P then redis.call('HINCRBY', parent, 'children', 1) end
return 1
"""
_LOAD = f"{_RESPONSES} if kept(key) then return redis.call('HGET', key, 'body') end"
_HOLDER = f"""{_RESPONSES}
local holder = redis.call('ZRANGE', key, -1, -1)[1]
if holder and kept(holder) then return redis.call('HGET', holder, 'body') end
"""
_CHAIN = f"""{_RESPONSES}
local bodies = {{}}
if not kept(key) then return bodies end
while key ~= P do
    local fields = redis.call('HMGET', key, 'body', 'parent')
    if not fields[1] then return {{}} end  -- evicted, and part of a history is worse than none
    bodies[#bodies + 1], key = fields[1], fields[2]
end
return bodies
"""
_DELETE = f"{_RESPONSES} if kept(key) then drop(key) return 1 end"
_SWEEP = f"""{_RESPONSES}
local keys = redis.call('ZRANGEBYSCORE', P..'expiry', '-inf', ARGV[1], 'LIMIT', 0, {SWEEP_ROWS})
for _, expired in ipairs(keys) do drop(expired) end
return #keys
"""


class RedisStore(SweptStore):
    def __init__(self, url: str, retention: Retention) -> None:
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError  # an unescaped password has spilled out of its place
            # One more try replaces a connection that a restart has closed. The client's own timeout is off
            # because on Python 3.11 it can swallow the cancellation by which ours works.
            pool = BlockingConnectionPool.from_url(
                url, max_connections=32, socket_timeout=None, retry=Retry(NoBackoff(), 1)
            )
            pool.make_connection()  # type: ignore[no-untyped-call]  # tries the URL's options
        except (ValueError, TypeError, RedisError):
            raise SetupError("--store is not a valid Redis URL; percent-encode its password") from None
        self.label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._redis = Redis.from_pool(pool)
        self._bounds = max(1, int(retention.record_seconds * 1000)), retention.record_bytes
        self._response_seconds = retention.response_seconds
        self._scripts = {
            script: self._redis.register_script(_PREFIX + script)
            for script in (_REMEMBER, _RECALL, _SAVE, _LOAD, _HOLDER, _CHAIN, _DELETE, _SWEEP)
        }

    async def _connect(self) -> list[str]:
        try:
            await self._sweep_some()  # shows that the server is there and runs our scripts
            async with asyncio.timeout(RESPONSE_WAIT):
                return [f"{self.label} {risk}" for risk in await self._risks()]
        except (StoreError, RedisError, OSError) as error:
            await self._disconnect()
            cause = error.cause if isinstance(error, StoreError) else self._failure(error)
            raise SetupError(f"{cause}; check --store") from None

    async def _risks(self) -> list[str]:
        try:
            info = await self._redis.info()
        except ResponseError:
            return ["does not show its settings, so it may evict or forget stored responses"]
        risks = []
        if info.get("maxmemory") and str(info.get("maxmemory_policy")).startswith("allkeys"):
            risks.append("may evict stored responses; set maxmemory-policy to volatile-lru or noeviction")
        if not info.get("aof_enabled"):
            return [*risks, "may forget stored responses when it restarts; set appendonly yes"]
        with suppress(ResponseError):  # hosted servers hide CONFIG
            if (await self._redis.config_get("appendfsync")).get("appendfsync") != "always":
                risks.append("may forget the newest stored responses in a power loss; set appendfsync always")
        return risks

    async def remember(self, records: Sequence[tuple[bytes, bytes]]) -> None:
        await self._run(_REMEMBER, RECORD_WAIT, *self._bounds, *[field for row in records for field in row])

    async def recall(self, names: Sequence[bytes]) -> list[list[bytes]]:
        found = await self._run(_RECALL, RECORD_WAIT, *self._bounds, *names)
        return [list(dict.fromkeys(values)) for values in found]  # a second try may have added a value twice

    async def save(self, owner: str, response: StoredResponse) -> None:
        parent = "" if response.parent is None else _key("response", owner, response.parent)
        items = [_key("item", owner, id) for id in response.item_ids]
        key, expires = _key("response", owner, response.id), time() + self._response_seconds
        if not await self._ask(_SAVE, key, parent, expires, response.body, *items):
            raise StoreError(ORPHANED)

    async def load(self, owner: str, id: str) -> bytes | None:
        body: bytes | None = await self._ask(_LOAD, _key("response", owner, id))
        return body

    async def chain(self, owner: str, id: str) -> list[bytes] | None:
        return (await self._ask(_CHAIN, _key("response", owner, id)))[::-1] or None

    async def holder(self, owner: str, item_id: str) -> bytes | None:
        body: bytes | None = await self._ask(_HOLDER, _key("item", owner, item_id))
        return body

    async def delete(self, owner: str, id: str) -> bool:
        return bool(await self._ask(_DELETE, _key("response", owner, id)))

    async def _sweep_some(self) -> bool:
        return bool(await self._ask(_SWEEP) == SWEEP_ROWS)

    async def _disconnect(self) -> None:
        await self._redis.aclose()

    async def _ask(self, script: str, *arguments: bytes | str | float) -> Any:
        return await self._run(script, RESPONSE_WAIT, time(), *arguments)

    async def _run(self, script: str, seconds: float, *arguments: bytes | str | float) -> Any:
        try:
            async with asyncio.timeout(seconds):
                return await self._scripts[script](args=arguments)
        except (RedisError, OSError) as error:
            raise StoreError(self._failure(error)) from None

    def _failure(self, error: Exception) -> str:
        # An unknown command's error repeats its arguments, and one of those may be the password.
        cause = str(error).partition(", with args")[0].rstrip(".") or "no answer"
        return f"the store at {self.label} failed: {cause}"


def _key(kind: str, owner: str, id: str) -> str:
    return f"{kind}:{len(owner)}:{owner}:{id}"
