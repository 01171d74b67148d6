"""What every kind of store does."""

import asyncio
import random
import time

import pytest

from sideband.errors import StoreError
from sideband.store.store import DAY, StoredResponse


@pytest.fixture(params=["memory", "sqlite", "redis"])
def spec(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return "memory" if request.param == "memory" else f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
async def store(opened, spec):
    return await opened(spec)


@pytest.fixture
def skip_days(monkeypatch):
    def skip(days):
        for module in ("tables", "redis"):
            monkeypatch.setattr(f"sideband.store.{module}.time", lambda: time.time() + days * DAY)

    return skip


def name(number):
    return number.to_bytes(16)


def response(id, parent=None, items=()):
    return StoredResponse(id, parent, f"body of {id}".encode(), items)


def bodies(*ids):
    return [response(id).body for id in ids]


async def is_erased(store, id):
    try:
        await store.save("me", response(f"child of {id}", id))
    except StoreError:
        return True
    await store.delete("me", f"child of {id}")
    return False


async def test_records_come_back_under_their_names(store):
    await store.remember([(name(1), b"\0one\xff"), (name(2), b"two" * 100_000)])
    await store.remember([])
    assert await store.recall([name(2), name(3), name(1)]) == [[b"two" * 100_000], [], [b"\0one\xff"]]
    assert await store.recall([]) == []


async def test_a_name_keeps_its_newest_eight_values_newest_first(store):
    for number in range(12):
        await store.remember([(name(1), b"%d" % number)])
    assert await store.recall([name(1)]) == [[b"%d" % number for number in range(11, 3, -1)]]


async def test_records_written_together_all_arrive(store):
    await asyncio.gather(*[store.remember([(name(n), b"x" * (300 - n))]) for n in range(300)])
    assert await store.recall([name(n) for n in range(300)]) == [[b"x" * (300 - n)] for n in range(300)]


async def test_records_expire_unless_they_are_read(opened, spec, skip_days):
    store = await opened(spec, record_seconds=DAY)
    await store.remember([(name(1), b"old"), (name(1), b"new"), (name(2), b"unread")])

    async def age(days, total):
        skip_days(total)
        if spec.startswith("redis"):  # the server keeps its own time
            for key in await store._redis.keys("*:record:*"):
                await store._redis.pexpire(key, await store._redis.pttl(key) - int(days * DAY * 1000))

    await age(0.7, 0.7)
    await store.recall([name(1)])
    await age(0.7, 1.4)
    assert await store.recall([name(1), name(2)]) == [[b"new", b"old"], []]


async def test_the_byte_bound_pushes_out_records_that_are_not_read(opened, spec):
    store = await opened(spec, record_bytes=100_000)
    for number in range(300):
        await store.remember([(name(number), b"x" * 1000)])
        assert await store.recall([name(0)]) == [[b"x" * 1000]]
    await store.remember([(name(999), b"x" * 200_000)])
    found = await store.recall([name(number) for number in [*range(300), 999]])
    assert found[299] and not found[1] and not found[300]
    assert 25 < sum(map(len, found)) <= 100


async def test_a_response_is_visible_to_its_owner_alone(store):
    await store.save("me", response("a:b", items=("item", "item")))
    assert await store.load("me", "a:b") == await store.holder("me", "item") == b"body of a:b"
    for owner, id in [("you", "a:b"), ("me:a", "b"), ("me", "a")]:
        assert await store.load(owner, id) is await store.chain(owner, id) is None
        assert not await store.delete(owner, id)
    assert await store.holder("you", "item") is None
    with pytest.raises(StoreError):
        await store.save("you", response("c", "a:b"))


async def test_a_deleted_response_is_hidden_but_stays_in_its_descendants_chains(store):
    for saved in [response("a", items=("i",)), response("b", "a"), response("c", "a")]:
        await store.save("me", saved)
    assert [await store.delete("me", "a"), await store.delete("me", "a")] == [True, False]
    assert await store.load("me", "a") is await store.chain("me", "a") is None
    assert await store.holder("me", "i") is None
    await store.delete("me", "b")
    assert await store.chain("me", "c") == bodies("a", "c")
    await store.delete("me", "c")
    assert [await is_erased(store, id) for id in "abc"] == [True] * 3


async def test_an_item_is_found_while_any_response_that_holds_it_is_kept(store):
    await store.save("me", response("a", items=("i",)))
    await store.save("me", response("b", items=("i",)))
    await store.delete("me", "b")
    assert await store.holder("me", "i") == b"body of a"


async def test_an_expired_response_is_erased_with_its_last_descendant(store, skip_days):
    await asyncio.gather(*[store.save("me", response(str(number))) for number in range(450)])
    await store.save("me", response("a", items=("i",)))
    skip_days(20)
    await store.save("me", response("b", "a"))
    skip_days(40)
    assert await store.load("me", "a") is await store.holder("me", "i") is None
    await store.sweep()
    assert await is_erased(store, "449")
    assert await store.chain("me", "b") == bodies("a", "b")
    skip_days(60)
    await store.sweep()
    assert await is_erased(store, "a") and await is_erased(store, "b")


async def test_a_chain_of_thousands_is_read_in_order(store):
    ids = [str(number) for number in range(2000)]
    for parent, id in zip([None, *ids], ids, strict=False):
        await store.save("me", response(id, parent))
    assert await store.chain("me", ids[-1]) == bodies(*ids)


async def test_random_saves_and_deletes_keep_exactly_what_is_needed(store):
    chance, lines, kept = random.Random(0), {None: []}, set()
    for id in map(str, range(150)):
        parent = chance.choice([None, *sorted(kept)])
        await store.save("me", response(id, parent))
        lines[id] = [*lines[parent], id]
        kept.add(id)
        if chance.random() < 0.8:
            kept.remove(gone := chance.choice(sorted(kept)))
            assert await store.delete("me", gone)
    needed = {ancestor for id in kept for ancestor in lines[id]}
    for id in map(str, range(150)):
        assert await store.chain("me", id) == (bodies(*lines[id]) if id in kept else None)
        assert await is_erased(store, id) == (id not in needed)


@pytest.mark.parametrize("spec", ["sqlite", "redis"], indirect=True)
async def test_two_gateways_see_each_others_writes(opened, spec):
    first, second = await asyncio.gather(opened(spec), opened(spec))
    await asyncio.gather(first.remember([(name(1), b"one")]), second.remember([(name(2), b"two")]))
    await first.save("me", response("a"))
    await second.save("me", response("b", "a"))
    assert await first.chain("me", "b") == bodies("a", "b")
    assert await second.recall([name(1), name(2)]) == [[b"one"], [b"two"]]
