import asyncio
import signal
import sys

import pytest

from sideband.errors import SetupError, StoreError
from sideband.store import make_store
from sideband.store.store import Retention, StoredResponse
from tests.store.redis_server import DURABLE, RedisServer

NAME = bytes(16)
RESPONSE = StoredResponse("a", None, b"body", ("item",))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (DURABLE, []),
        ((), ["appendonly yes"]),
        (("--appendonly", "yes"), ["appendfsync always"]),
        ((*DURABLE, "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"), ["noeviction"]),
        ((*DURABLE, "--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru"), []),
        (("--rename-command", "INFO", ""), ["stored responses"]),
    ],
)
async def test_start_up_warns_if_the_server_could_lose_responses(tmp_path, options, advice):
    with RedisServer(tmp_path, options) as server:
        store = make_store(server.url, Retention())
        warnings = await store.open()
        await store.close()
    assert all(warning.endswith(end) for warning, end in zip(warnings, advice, strict=True))


async def test_it_carries_on_after_a_restart(opened, redis_server):
    store = await opened(redis_server.url)
    await asyncio.gather(*[store.save("me", RESPONSE) for _ in range(10)])
    redis_server.restart()
    assert await asyncio.gather(*[store.load("me", "a") for _ in range(10)]) == [b"body"] * 10
    redis_server.stop()
    with pytest.raises(StoreError):
        await store.remember([(NAME, b"lost")])
    redis_server.start()
    await store.remember([(NAME, b"kept")])
    assert await store.recall([NAME]) == [[b"kept"]]


async def test_a_frozen_server_fails_every_waiting_call(opened, redis_server):
    store = await opened(redis_server.url)
    await store.save("me", RESPONSE)
    redis_server.process.send_signal(signal.SIGSTOP)
    errors = await asyncio.gather(*[store.recall([NAME]) for _ in range(200)], return_exceptions=True)
    assert {error.cause.rpartition(": ")[2] for error in errors} == {"no answer"}
    redis_server.process.send_signal(signal.SIGCONT)
    assert await asyncio.gather(*[store.load("me", "a") for _ in range(50)]) == [b"body"] * 50


async def test_a_full_server_refuses_writes_but_reads_and_deletes(opened, redis_server):
    store = await opened(redis_server.url)
    await store.save("me", RESPONSE)
    await store.remember([(NAME, b"before")])
    await store._redis.config_set("maxmemory", 1)
    with pytest.raises(StoreError, match="maxmemory"):
        await store.save("me", StoredResponse("b", "a", b"body", ()))
    assert await store.recall([NAME]) == [[b"before"]]
    assert await store.delete("me", "a")


async def test_erased_responses_leave_no_keys(opened, redis_server):
    store = await opened(redis_server.url)
    await store.save("me", RESPONSE)
    await store.save("me", StoredResponse("b", "a", b"body", ("item", "other")))
    await store.delete("me", "a")
    await store.delete("me", "b")
    assert await store._redis.keys() == []


async def test_the_password_is_used_and_never_shown(opened, tmp_path):
    with RedisServer(tmp_path, ("--requirepass", "se/cret")) as server:
        store = await opened(f"redis://:se%2Fcret@127.0.0.1:{server.port}/1")
        assert store.label == f"{server.url}/1"
        for password in ("wrong-cret", "se/cret", "12/cret", "12#cret"):
            with pytest.raises(SetupError) as caught:
                await opened(f"redis://:{password}@127.0.0.1:{server.port}")
            assert "cret" not in str(caught.value)
        with pytest.raises(SetupError, match="not a valid Redis URL"):
            await opened(f"{server.url}?colour=red")
    with pytest.raises(SetupError, match="check --store") as caught:
        await opened(f"{server.url}?password=se%2Fcret")
    assert "cret" not in str(caught.value)


def test_a_missing_client_library_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "sideband.store.redis", raising=False)
    monkeypatch.setitem(sys.modules, "redis.asyncio", None)
    with pytest.raises(SetupError, match="pip install redis"):
        make_store("redis://127.0.0.1", Retention())
