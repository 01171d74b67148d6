"""A bounded soak on loopback: many streams at once, while replicas die, clients leave and Redis restarts.

Exits non-zero unless every reply is right or an explicit error, and no engine request is left running.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.material import corpus
from tests import families
from tests.agents import AGENTS
from tests.command import serving
from tests.rig import Rig, encode, model, says, scripted
from tests.scripted.engine import until
from tests.store.redis_server import RedisServer

FAMILY = "deepseek-v4"
REPLICAS = 4
TURNS = 3  # in each conversation
PAUSE = 0.6  # between an engine's events, so that a stream lasts some seconds
ENDINGS = {"chat": "[DONE]", "responses": "response.completed", "messages": "message_stop"}


def script(request):
    """Calls a tool with the prompt's last ticket, so that a reply to another's request would show."""
    ticket = re.findall(r"ticket-\d+", model(FAMILY).vocabulary.decode(request.prompt[-30:]))[-1]
    ids = encode(FAMILY, TURN.replace("TICKET", ticket))
    for start in range(0, len(ids), 5):
        yield from (ids[start : start + 5], PAUSE)


async def converse(rig, rng, tickets, text, outcomes):
    agent = rng.choice(AGENTS)(rig, store=False)

    def say(speak):
        ticket, start = f"ticket-{next(tickets)}", rng.randrange(len(text) - 8000)
        speak(f"{text[start : start + 8000]} {ticket} .")
        return ticket

    ticket = say(agent.user)
    for _ in range(TURNS):
        try:
            async with asyncio.timeout(rng.uniform(0, 5) if rng.random() < 0.1 else None):
                answer = await rig.post(agent.api, agent.body() | {"stream": True})
        except TimeoutError:
            outcomes["left by the client"] += 1
            return
        if answer.status != 200 or "Internal server error" in answer.text:
            explicit = answer.status in (200, 502) and "echo" not in answer.text  # and no call got out
            outcomes["explicit error" if explicit else "wrong"] += 1
            return
        before = len(agent.history)
        agent.absorb(answer)
        turn = json.dumps(agent.history[before:])
        right = ENDINGS[agent.api] in answer.text and len(agent.pending) == 1
        right = (
            right and turn.count(f"echo {ticket};") == 1 and set(re.findall(r"ticket-\d+", turn)) == {ticket}
        )
        outcomes["right" if right else "wrong"] += 1
        ticket = say(agent.results)


async def trouble(engines, redis, rng, outcomes):
    for number in itertools.count():
        await asyncio.sleep(12)
        if number % 3 == 2:
            await asyncio.to_thread(redis.stop)
            await asyncio.sleep(3)
            await asyncio.to_thread(redis.start)
            outcomes["Redis restarts"] += 1
        else:
            await (engine := rng.choice(engines)).stop()
            await asyncio.sleep(3)
            await engine.start()
            outcomes["replicas killed"] += 1


def resident_mb(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


async def soak(streams, seconds):
    rng, outcomes, tickets, memory, peak = random.Random(0), Counter(), itertools.count(), [], 0
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        redis = stack.enter_context(RedisServer(folder))
        engines = [
            await stack.enter_async_context(scripted(FAMILY, incremental=True)) for _ in range(REPLICAS)
        ]
        options = [word for engine in engines for word in ("--engine", engine.spec)]
        gateway = serving(families.folder(FAMILY), *options, "--store", redis.url, stderr=subprocess.DEVNULL)
        process = await asyncio.to_thread(stack.enter_context, gateway)
        session = await stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        )
        rig, end, text = (
            Rig(FAMILY, engines, process, session),
            time.monotonic() + seconds,
            corpus("source").decode(),
        )
        for engine in engines:
            engine.script = script

        async def client():
            await asyncio.sleep(rng.uniform(0, 8))
            while time.monotonic() < end:
                await converse(rig, rng, tickets, text, outcomes)

        clients = asyncio.gather(*[client() for _ in range(streams)])
        troubles = asyncio.create_task(trouble(engines, redis, rng, outcomes))
        while time.monotonic() < end:
            await asyncio.sleep(1)
            memory.append(resident_mb(process.pid))
            peak = max(peak, sum(engine.running for engine in engines))
            for engine in engines:
                engine.requests.clear()
        troubles.cancel()
        await clients
        await until(lambda: not any(engine.running for engine in engines))
    print(f"{streams} streams for {seconds} s; at most {peak} engine requests at once, and none left running")
    print(*[f"{name}: {count}" for name, count in sorted(outcomes.items())], sep="\n")
    print("resident MB, by tenths of the run:", *[memory[len(memory) * n // 10 - 1] for n in range(1, 11)])
    return outcomes["wrong"] or not outcomes["right"]


TURN = says(FAMILY, "On it: TICKET.", ("shell", {"cmd": "echo TICKET;"}))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=300)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.exit(bool(uvloop.run(soak(arguments.streams, arguments.seconds))))
