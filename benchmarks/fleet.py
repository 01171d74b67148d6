"""Agents on a simulated fleet, placed by the real router, by perfect affinity and by round-robin.

Time is simulated and every choice is seeded, so the figures are the same on any machine.
"""

import argparse
import heapq
import itertools
import random
from collections import OrderedDict
from dataclasses import dataclass

from benchmarks import report
from sideband.codec.ids import Ids
from sideband.fleet.router import Route, Router

REPLICAS, AGENTS = 8, 200
TASKS = 3  # conversations that each agent has, one after another
SYSTEM_TOKENS = 8_000
# Each is drawn evenly from its range.
TURNS, INPUT_TOKENS, REPLY_TOKENS = (5, 45), (100, 2_000), (30, 500)
TOOL_SECONDS = 3  # the mean of an exponential
PREFILL_RATE, DECODE_RATE = 10_000, 50  # tokens a second, for each request
CACHE_TOKENS = 800_000  # about half as much again as a replica's share of the live conversations


class Replica:
    """What the router sees of a replica, and a cache that evicts from its oldest conversation's end."""

    def __init__(self, label, cache_tokens):
        self.label, self.load, self.busy_seconds = label, 0, 0
        self._held = OrderedDict()  # by conversation, its tokens after the system prompt
        self._room = cache_tokens - SYSTEM_TOKENS

    def run(self, conversation, length):
        """Returns how many tokens were cached, and holds the conversation up to this length."""
        has_system = bool(self._held)
        held = self._held.pop(conversation, 0)
        self._held[conversation] = length - SYSTEM_TOKENS
        self._room -= length - SYSTEM_TOKENS - held
        while self._room < 0:
            oldest = next(iter(self._held))
            evicted = min(self._held[oldest], -self._room)
            self._room += evicted
            self._held[oldest] -= evicted
            if not self._held[oldest]:
                del self._held[oldest]
        return SYSTEM_TOKENS * has_system + held


def perfect_affinity(replicas):
    """It knows which agent asks, and gives each replica as many agents for good."""
    return lambda agent, prompt, last: replicas[agent % len(replicas)]


def sideband(replicas):
    router = Router(replicas)
    return lambda agent, prompt, last: router.choose(prompt, Route(last), replicas)


def sideband_without_records(replicas):
    router = Router(replicas)
    return lambda agent, prompt, last: router.choose(prompt, Route(), replicas)


def round_robin(replicas):
    turns = itertools.cycle(replicas)
    return lambda agent, prompt, last: next(turns)


POLICIES = {
    "Perfect affinity": perfect_affinity,
    "Sideband": sideband,
    "Sideband, every record lost": sideband_without_records,
    "Round-robin": round_robin,
}


@dataclass
class Outcome:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    imbalance: float = 0  # the busiest replica's requests in flight over the mean, through the whole run


def tokens(chance, count):
    """Only the first ids are drawn, which is enough to make the run unlike any other."""
    pattern = Ids.of([chance.randrange(10_000, 100_000) for _ in range(10)]).text
    return Ids((pattern * (count // 10 + 1))[: count * len(pattern) // 10], count)


def live(agent, seed, system, place, outcome):
    """One agent's turns, which are the same under every policy. Yields the seconds to wait."""
    chance = random.Random(f"{seed} {agent}")
    for task in range(TASKS):
        prompt, last = system, None
        for _ in range(chance.randint(*TURNS)):
            yield chance.expovariate(1 / TOOL_SECONDS)
            prompt = Ids.join([prompt, tokens(chance, chance.randint(*INPUT_TOKENS))])
            reply = tokens(chance, chance.randint(*REPLY_TOKENS))
            replica = place(agent, prompt, last)
            cached = replica.run((agent, task), prompt.count + reply.count)
            outcome.prompt_tokens += prompt.count
            outcome.cached_tokens += cached
            seconds = (prompt.count - cached) / PREFILL_RATE + reply.count / DECODE_RATE
            replica.busy_seconds += seconds
            replica.load += 1
            yield seconds
            replica.load -= 1
            prompt, last = Ids.join([prompt, reply]), replica.label


def simulate(policy, seed, cache_tokens=CACHE_TOKENS):
    replicas = [Replica(str(number), cache_tokens) for number in range(REPLICAS)]
    system, place, outcome = tokens(random.Random(seed), SYSTEM_TOKENS), policy(replicas), Outcome()
    queue = [(0, agent, live(agent, seed, system, place, outcome)) for agent in range(AGENTS)]
    while queue:
        now, agent, life = heapq.heappop(queue)
        if (seconds := next(life, None)) is not None:
            heapq.heappush(queue, (now + seconds, agent, life))
    busy = [replica.busy_seconds for replica in replicas]
    outcome.imbalance = max(busy) / (sum(busy) / len(busy))
    return outcome


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cache-tokens", type=int, default=CACHE_TOKENS, help="of each replica")
    options = parser.parse_args()
    outcomes = {
        name: [simulate(policy, seed, options.cache_tokens) for seed in range(options.seeds)]
        for name, policy in POLICIES.items()
    }
    rows = []
    for name, runs in outcomes.items():
        pairs = zip(runs, outcomes["Perfect affinity"], strict=True)
        share = min(run.cached_tokens / run.prompt_tokens for run in runs)
        reuse = min(run.cached_tokens / perfect.cached_tokens for run, perfect in pairs)
        rows.append([name, f"{share:.1%}", f"{reuse:.1%}", f"{max(run.imbalance for run in runs):.2f}"])
    report.table(["Policy", "Prompt tokens cached", "Of perfect affinity's", "Highest load over mean"], rows)
    print(f"The worst of {options.seeds} seeds in each cell.")


if __name__ == "__main__":
    main()
