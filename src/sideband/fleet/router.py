"""The choice of a replica. No I/O and no clock."""

from collections.abc import Sequence

from msgspec import Struct

from sideband.codec.ids import Ids
from sideband.fleet.prefixes import Prefixes
from sideband.fleet.replica import Replica

# A conversation leaves its replica, and so its cache, only for a load well past what chance gives.
_STAY_FACTOR, _STAY_SLACK = 1.25, 8
# A new conversation has little to lose.
_JOIN_FACTOR, _JOIN_SLACK = 1.1, 1
_STARVED_FACTOR = 0.5
# About how many of each replica's latest new conversations count.
_MEMORY = 32


class Route(Struct):
    """Where one turn runs."""

    replica: str | None = None  # a label: first the one that the conversation's last record names
    settled: bool = False  # a leg has run there, so load no longer moves the turn


class Router:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._numbers = {replica.label: number for number, replica in enumerate(replicas)}
        self._prefixes = Prefixes()
        # Conversations come back, so even an idle replica can have had more than its share of them.
        self._joined = [0.0] * len(replicas)

    def choose(self, prompt: Ids, route: Route, candidates: Sequence[Replica]) -> Replica:
        """Pick one of the candidates, and note it in the route."""
        if len(self._replicas) == 1:
            number = 0
        else:
            loads = {self._numbers[replica.label]: replica.load for replica in candidates}
            number = self._place(prompt.text, route, loads)
        replica = self._replicas[number]
        route.replica, route.settled = replica.label, True
        return replica

    def _place(self, text: bytes, route: Route, loads: dict[int, int]) -> int:
        number = self._numbers.get(route.replica or "")
        if route.settled and number in loads:
            return number
        keys = self._prefixes.keys(text)
        if number not in loads:
            number = self._prefixes.continued(text, keys)
        if number not in _within(loads, _STAY_FACTOR, _STAY_SLACK):
            number = self._join(keys, loads)
        self._prefixes.record(text, keys, number)
        return number

    def _join(self, keys: list[int], loads: dict[int, int]) -> int:
        joined = {number: self._joined[number] for number in _within(loads, _JOIN_FACTOR, _JOIN_SLACK)}
        # A ceiling alone would let the holders of a common prefix keep a large fleet's last replicas idle.
        floor = _STARVED_FACTOR * sum(joined.values()) / len(joined) - _JOIN_SLACK
        starved = [number for number, count in joined.items() if count < floor]
        roomy = starved or _within(joined, _JOIN_FACTOR, _JOIN_SLACK)
        holders = self._prefixes.longest(keys, sum(1 << number for number in roomy))
        number = min((n for n in roomy if holders >> n & 1), key=lambda n: (loads[n], joined[n]))
        decay = 1 - 1 / (_MEMORY * len(self._joined))
        self._joined = [count * decay for count in self._joined]
        self._joined[number] += 1
        return number


def _within(amounts: dict[int, int] | dict[int, float], factor: float, slack: int) -> list[int]:
    """The replicas whose amount is not too far above the mean; never none."""
    limit = factor * sum(amounts.values()) / len(amounts) + slack
    return [number for number, amount in amounts.items() if amount <= limit]
