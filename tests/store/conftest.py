import pytest

from sideband.store import make_store
from sideband.store.store import Retention
from tests.store.redis_server import RedisServer


@pytest.fixture
async def opened():
    """Opens stores, and closes them after the test."""
    stores = []

    async def open_store(spec, **retention):
        stores.append(make_store(spec, Retention(**retention)))
        await stores[-1].open()
        return stores[-1]

    yield open_store
    for store in stores:
        await store.close()


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server
