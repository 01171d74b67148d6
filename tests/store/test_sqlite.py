import asyncio
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from sideband.errors import SetupError, StoreError
from sideband.store import make_store
from sideband.store.sqlite import SqliteStore
from sideband.store.store import Retention, StoredResponse
from sideband.store.worker import Worker

NAME = bytes(16)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "store.db"


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("a.db", "{here}/a.db"),
        ("./usr/a.db", "{here}/usr/a.db"),
        ("new folder/a.db", "{here}/new folder/a.db"),
        ("/usr/a.db", "/usr/a.db"),
        ("usr/a.db", "/usr/a.db"),
        ("~/a.db", "{here}/home/a.db"),
    ],
)
def test_a_path_means_what_it_looks_like(written, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    label = make_store(f"sqlite:///{written}", Retention()).label
    assert label == f"sqlite:///{meant.format(here=tmp_path)}"


@pytest.mark.parametrize("spec", ["", "sqlite:///", "store.db", "reddis://:secret@host"])
def test_an_unknown_store_is_refused_without_being_quoted(spec):
    with pytest.raises(SetupError, match="--store must be") as caught:
        make_store(spec, Retention())
    assert "secret" not in str(caught.value)


async def test_an_unusable_default_place_gives_advice(opened, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    with pytest.raises(SetupError, match="--store memory"):
        await opened(None)


async def test_the_files_are_private(opened, path):
    store = await opened(f"sqlite:///{path}")
    await store.remember([(NAME, b"value")])
    modes = {file.name: file.stat().st_mode & 0o777 for file in [path.parent, *path.parent.iterdir()]}
    assert modes == {"state": 0o700, "store.db": 0o600, "store.db-wal": 0o600, "store.db-shm": 0o600}


@pytest.mark.parametrize("kind", ["newer", "another program", "not a database"])
async def test_a_file_that_is_not_ours_is_refused_untouched(opened, tmp_path, kind):
    path = tmp_path / "store.db"
    if kind == "newer":
        await (await opened(f"sqlite:///{path}")).close()
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2" if kind == "newer" else "CREATE TABLE notes (text)")
    if kind == "not a database":
        path.write_text("my notes\n" * 100)
    path.chmod(0o644)
    before = path.read_bytes()
    with pytest.raises(SetupError, match=kind):
        await opened(f"sqlite:///{path}")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (before, 0o644)
    assert list(tmp_path.iterdir()) == [path]


_SAVE_AND_DIE = """
import asyncio, os, sys
from sideband.store import make_store
from sideband.store.store import Retention, StoredResponse

async def main(spec, owner):
    store = make_store(spec, Retention())
    await store.open()
    for number in range(20):
        await store.save(owner, StoredResponse(str(number), str(number - 1) if number else None, b"x", ()))
    os.kill(os.getpid(), 9)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_responses_of_processes_that_share_a_new_file_survive_kill_9(opened, path):
    spec = f"sqlite:///{path}"
    children = [subprocess.Popen([sys.executable, "-c", _SAVE_AND_DIE, spec, owner]) for owner in "abc"]
    assert [child.wait() for child in children] == [-9] * 3
    store = await opened(spec)
    assert [await store.chain(owner, "19") for owner in "abc"] == [[b"x"] * 20] * 3


async def test_a_deleted_response_leaves_no_trace_in_any_file(opened, path):
    store = await opened(f"sqlite:///{path}")
    await store.save("me", StoredResponse("a", None, b"SECRET" * 5000, ("SECRET",)))
    await store.save("me", StoredResponse("b", "a", b"SECRET", ()))
    await store.save("me", StoredResponse("c", None, b"harmless", ()))
    await store.delete("me", "a")
    await store.delete("me", "b")
    files = subprocess.check_output(["cat", *path.parent.iterdir()])  # closing them here would drop our locks
    assert b"harmless" in files and b"SECRET" not in files


@pytest.mark.parametrize("size", [30, 700, 1100, 2100, 30_000])
async def test_records_stay_within_their_bound_on_disk(opened, path, size):
    store = await opened(f"sqlite:///{path}", record_bytes=500_000)
    for _ in range(1_500_000 // (size + 100) // 5):
        await store.remember([(os.urandom(16), bytes(size)) for _ in range(5)])
    await store.close()
    assert 150_000 < path.stat().st_size < 530_000


async def test_a_locked_file_fails_writes_serves_reads_and_recovers(opened, path):
    store = await opened(f"sqlite:///{path}")
    await store.remember([(NAME, b"before")])
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert await store.recall([NAME]) == [[b"before"]]
        writes = [store.remember([(NAME, b"during")]) for _ in range(100)]
        assert {type(error) for error in await asyncio.gather(*writes, return_exceptions=True)} == {
            StoreError
        }
    await store.remember([(NAME, b"after")])
    assert (await store.recall([NAME]))[0][0] == b"after"


async def test_nothing_queues_behind_a_disk_that_hangs():
    worker, disk, done = Worker(), threading.Event(), []

    def work(items):
        disk.wait()
        done.extend(items)
        return items

    for item in range(5):
        with pytest.raises(StoreError, match="does not answer"):
            await worker.run(work, item, 0.2)
    assert worker._jobs.qsize() <= 1
    disk.set()
    assert await worker.run(work, "later", 60) == "later"
    assert done == [0, "later"]
    worker.stop()


async def test_memory_forgets_its_oldest_responses_and_refuses_one_that_cannot_fit():
    store = SqliteStore(None, Retention(), memory_bytes=1 << 20)
    await store.open()
    for number in range(100):
        await store.save("me", StoredResponse(str(number), None, bytes(50_000), ()))
    with pytest.raises(StoreError, match="full"):
        await store.save("me", StoredResponse("huge", None, bytes(2 << 20), ()))
    assert [await store.load("me", id) for id in ("0", "95", "99")] == [None, bytes(50_000), bytes(50_000)]
    await store.close()
