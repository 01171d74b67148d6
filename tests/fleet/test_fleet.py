"""Start-up, health checks and failover, over scripted engines."""

import asyncio
import contextlib

import pytest

from sideband.engines.engine import EngineInfo
from sideband.errors import BadRequest, EngineError, Overloaded, SetupError
from sideband.fleet import Fleet, Route
from tests.engines.harness import EOS, Collector, adapter, job, scripted
from tests.scripted.engine import Cut, End, Fail, Refuse, until

OFTEN, NEVER = 0.2, 3600  # seconds between health checks


@pytest.fixture
async def servers():
    async with scripted("sglang") as first, scripted("vllm") as second:
        yield first, second


def fleet_of(servers, check_seconds=NEVER):
    return Fleet([adapter(server.spec) for server in servers], check_seconds=check_seconds)


@contextlib.asynccontextmanager
async def running_fleet(servers, check_seconds=NEVER):
    fleet = fleet_of(servers, check_seconds)
    await fleet.start()
    try:
        yield fleet
    finally:
        await fleet.close()


async def ask(fleet, listener=None):
    """Run a turn whose record names the first replica. Returns its ids, and the number of its replica."""
    labels = [replica.label for replica in fleet.replicas]
    listener, route = listener or Collector(), Route(labels[0])
    await fleet.generate(job(), listener, route)
    return listener.ids, labels.index(route.replica)


async def test_replicas_with_different_models_are_refused_by_name(servers):
    servers[1].model = "other"
    with pytest.raises(
        SetupError, match=f"{servers[0].spec} serves scripted, {servers[1].spec} serves other"
    ):
        await fleet_of(servers).start()


async def test_an_unreachable_replica_ends_start_up_even_while_another_loads(servers):
    servers[0].loading = True
    await servers[1].stop()
    with pytest.raises(SetupError, match=f"{servers[1].spec}: cannot connect"):
        await fleet_of(servers).start()


async def test_a_fleet_can_do_what_all_its_replicas_can(servers):
    servers[0].vision, servers[1].context_length = True, 500
    fleet = fleet_of(servers)
    assert await fleet.start() == EngineInfo("scripted", 500, vision=False, incremental=False)
    await fleet.close()


@pytest.mark.parametrize("fault", [Refuse(500), Refuse(429), Fail(), Cut(), End()])
async def test_a_fault_before_the_first_token_is_unseen(servers, fault):
    servers[0].reply(fault)
    servers[1].reply(500)
    async with running_fleet(servers) as fleet:
        assert await ask(fleet) == ([500, EOS], 1)
        assert await ask(fleet) == ([EOS], 0)  # one request's failure does not condemn a replica
        assert [replica.load for replica in fleet.replicas] == [0, 0]


async def test_a_later_leg_fails_over_if_it_has_given_nothing_itself(servers):
    async with running_fleet(servers) as fleet:
        await ask(fleet, listener := Collector())
        await servers[0].stop()
        assert await ask(fleet, listener) == ([EOS, EOS], 1)


async def test_a_fault_after_the_first_token_is_not_tried_elsewhere(servers):
    servers[0].reply(500, gate := asyncio.Event(), Cut())
    async with running_fleet(servers) as fleet:
        task = asyncio.create_task(ask(fleet, listener := Collector()))
        await until(lambda: listener.ids)
        gate.set()
        with pytest.raises(EngineError):
            await task
    assert (listener.ids, servers[1].requests) == ([500], [])


@pytest.mark.parametrize(
    ("status", "error", "tries"),
    [(400, BadRequest, [1, 0]), (429, Overloaded, [1, 1]), (500, EngineError, [1, 1])],
)
async def test_a_request_that_all_would_refuse_goes_to_each_at_most_once(servers, status, error, tries):
    for server in servers:
        server.script = lambda request: [Refuse(status)]
    async with running_fleet(servers) as fleet:
        with pytest.raises(error):
            await ask(fleet)
    assert [len(server.requests) for server in servers] == tries


async def test_a_failed_request_brings_the_health_check_forward(servers):
    async with running_fleet(servers, NEVER) as fleet:
        await servers[0].stop()
        assert await ask(fleet) == ([EOS], 1)
        await until(lambda: not fleet.replicas[0].healthy)


async def test_a_replica_is_left_while_it_fails_its_checks_and_used_again_after(servers, caplog):
    async with running_fleet(servers, OFTEN) as fleet:
        servers[0].loading = True
        await until(lambda: not fleet.replicas[0].healthy and fleet.replicas[1].healthy)
        assert (await ask(fleet), servers[0].requests) == (([EOS], 1), [])
        await servers[0].stop()
        servers[0].loading = False
        await servers[0].start()
        await until(lambda: fleet.replicas[0].healthy)
        assert await ask(fleet) == ([EOS], 0)
    assert f"{servers[0].spec} is down" in caplog.text and f"{servers[0].spec} is back" in caplog.text


async def test_with_every_replica_down_one_is_still_tried(servers):
    async with running_fleet(servers, OFTEN) as fleet:
        for server in servers:
            server.loading = True
        await until(lambda: not any(replica.healthy for replica in fleet.replicas))
        servers[0].loading = False
        assert await ask(fleet) == ([EOS], 0)


async def test_a_replica_that_returns_with_another_model_is_never_used(servers):
    server = servers[0]
    async with running_fleet([server], OFTEN) as fleet:
        await server.stop()
        await until(lambda: not fleet.replicas[0].healthy)
        server.model = "other"
        await server.start()
        await until(lambda: fleet.replicas[0].foreign)
        with pytest.raises(EngineError, match="another model"):
            await ask(fleet)
        assert server.requests == []
        server.model = "scripted"
        await until(lambda: fleet.replicas[0].healthy)
        assert await ask(fleet) == ([EOS], 0)


async def test_failed_checks_move_a_prefill_but_leave_a_reply_that_has_begun(servers):
    servers[0].reply(500, gate := asyncio.Event())
    servers[0].reply(asyncio.Event())
    async with running_fleet(servers, OFTEN) as fleet:
        begun = asyncio.create_task(ask(fleet, listener := Collector()))
        await until(lambda: listener.ids and fleet.replicas[0].healthy)
        prefill = asyncio.create_task(ask(fleet))
        await until(lambda: servers[0].running == 2)
        servers[0].loading = True
        assert await prefill == ([EOS], 1)
        await until(lambda: servers[0].running == 1)
        gate.set()
        assert await begun == ([500, EOS], 0)


async def test_a_slow_check_costs_a_replica_new_work_but_not_its_prefill(servers):
    servers[0].reply(gate := asyncio.Event(), 500)
    async with running_fleet(servers, OFTEN) as fleet:
        prefill = asyncio.create_task(ask(fleet))
        await until(lambda: servers[0].running)
        servers[0].health_gate = gate
        await until(lambda: not fleet.replicas[0].healthy and fleet.replicas[1].healthy)
        assert await ask(fleet) == ([EOS], 1)
        gate.set()
        assert await prefill == ([500, EOS], 0)
        await until(lambda: fleet.replicas[0].healthy)
