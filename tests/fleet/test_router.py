"""Where a prompt goes, by the real router with loads that the test sets."""

from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks.fleet import perfect_affinity, round_robin, sideband, simulate
from sideband.codec.ids import Ids
from sideband.fleet.router import Route, Router

SYSTEM = list(range(10_000, 13_000))


class Rack:
    def __init__(self, labels="abcd"):
        self.replicas = {label: SimpleNamespace(label=label, load=0) for label in labels}
        self._router = Router(list(self.replicas.values()))

    def place(self, ids, route=None, down=""):
        candidates = [replica for label, replica in self.replicas.items() if label not in down]
        return self._router.choose(Ids.of(ids), route or Route(), candidates).label


@pytest.fixture
def rack():
    return Rack()


@pytest.mark.parametrize("size", [2, 8, 24])
def test_conversations_that_share_a_system_prompt_are_spread_over_every_replica(size):
    rack = Rack([str(number) for number in range(size)])
    counts = Counter(rack.place([*SYSTEM, number]) for number in range(20 * size))
    assert len(counts) == size and max(counts.values()) <= 1.25 * 20


def test_a_record_outranks_what_this_gateway_has_seen(rack):
    assert rack.place(SYSTEM) == "a"
    assert rack.place([*SYSTEM, 1], Route("c")) == "c"


@pytest.mark.parametrize("record", [None, "a replica that is gone"])
def test_without_a_usable_record_a_conversation_is_known_by_its_prompt(rack, record):
    openings = [[*SYSTEM, number] for number in range(20)]
    homes = [rack.place(opening) for opening in openings]
    assert len(set(homes)) == 4
    assert [rack.place(opening + opening[-1:] * 500, Route(record)) for opening in openings[::-1]] == homes[
        ::-1
    ]


def test_a_new_conversation_prefers_the_replica_with_its_longest_prefix(rack):
    document = list(range(20_000, 25_000))
    for label in "abcd":
        rack.place([*SYSTEM, *(document if label == "c" else []), 1], Route(label))
    assert rack.place([*SYSTEM, *document, 2]) == "c"
    rack.replicas["c"].load = 4
    assert rack.place([*SYSTEM, *document, 3]) != "c"


@pytest.mark.parametrize(("load", "stays"), [(25, True), (60, False)])
def test_a_conversation_leaves_only_a_replica_that_is_well_above_the_mean(rack, load, stays):
    for replica in rack.replicas.values():
        replica.load = load if replica.label == "b" else 15
    assert (rack.place(SYSTEM, Route("b")) == "b") == stays


def test_a_turns_later_legs_stay_whatever_the_load_unless_the_replica_is_down(rack):
    route = Route()
    home = rack.place(SYSTEM, route)
    rack.replicas[home].load = 1000
    assert rack.place([*SYSTEM, 1], route) == home
    assert rack.place([*SYSTEM, 2], route, down=home) == route.replica != home


def test_the_conversations_of_a_replica_that_is_down_are_spread_over_the_rest(rack):
    counts = Counter(rack.place([*SYSTEM, number], Route("a"), down="a") for number in range(60))
    assert set(counts) == set("bcd") and max(counts.values()) <= 1.25 * 60 / 3


def test_a_simulated_fleet_has_the_reuse_of_perfect_affinity_and_an_even_load():
    ours, perfect, blind = (simulate(policy, seed=0) for policy in (sideband, perfect_affinity, round_robin))
    assert ours.cached_tokens >= 0.99 * perfect.cached_tokens > 2 * blind.cached_tokens
    assert ours.imbalance <= 1.25
