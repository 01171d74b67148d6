"""The work that is measured. Each takes a running gateway, a shape and a seed, and returns its figures."""

import asyncio
import json
import statistics
from dataclasses import dataclass

from benchmarks import agents, material
from benchmarks.material import Texts, Turn, WrongReply, prose
from tests import families, rig

STREAMS = 64
PACE = 0.02
MEASURED_TURNS = 10
COMMAND = "sed -n 1,200p src/storage/buffer.py"


@dataclass(frozen=True)
class Shape:
    family: str = "deepseek-v4"
    agent: type = agents.Chat
    stream: bool = True
    counts: bool = False  # whether the measured requests go to `count_tokens`
    captured: str | None = None  # a real client's request, which the conversation goes on from
    language: str = "source"
    tools: int = 20
    turns: int = 50
    result_bytes: int = 7900
    reply_tokens: int = 1000
    argument_bytes: int = 640_000

    def start(self, texts):
        path = self.captured and families.DATA / "requests" / self.captured
        captured = path and json.loads(path.read_bytes())["body"]
        agent = self.agent(material.tools(self.tools) if self.tools else [], self.stream, captured)
        agent.user(f"Why does this fail?\n{texts.take(60)}")
        return agent

    def turn(self, thought=0, text=0, command=None):
        """`thought` and `text` are in tokens."""
        thought *= rig.thinks(self.family)
        return Turn(prose(thought, self.language), prose(text, self.language), command)

    def call(self):
        return self.turn(thought=10, command=COMMAND)

    def answer(self):
        thought = self.reply_tokens * 3 // 10
        return self.turn(thought, self.reply_tokens - thought)

    def long_call(self):
        return self.turn(thought=10, command=Texts(self.language, 0).take(self.argument_bytes))

    def conversation(self, seed):
        """A whole conversation that no gateway has seen."""
        texts, call = Texts(self.language, seed), self.call()
        agent = self.start(texts)
        for number in range(self.turns):
            agent.add(call, f"call_{seed}_{number}")
            agent.result(texts.take(self.result_bytes))
        return agent


async def step(gateway, agent, turn):
    """Returns the seconds to the first delta."""
    return agent.take(await gateway.post(agent.path, agent.body()), turn)[0]


async def count(gateway, agent):
    answer = await gateway.post(agent.path + "/count_tokens", agent.body())
    ((seconds, event),) = answer.events()
    return seconds, event["input_tokens"]


async def measured_step(gateway, shape, agent, turn):
    """Returns the gateway's CPU and the time to the first delta, in milliseconds."""
    before = await gateway.cpu_seconds()
    first, counted = await count(gateway, agent) if shape.counts else (await step(gateway, agent, turn), None)
    cpu = await gateway.cpu_seconds() - before
    if shape.counts:
        await step(gateway, agent, turn)
        if counted != (sent := len(gateway.last_prompt())):
            raise WrongReply(f"{counted} tokens were counted, but {sent} sent")
    return cpu * 1e3, first * 1e3


def summary(steps):
    """The mean of CPU, so that work done only now and then still counts."""
    cpus, firsts = zip(*steps, strict=True)
    return {"cpu": statistics.mean(cpus), "first": statistics.median(firsts)}


async def warm(gateway, shape, seed):
    texts, call, steps = Texts(shape.language, seed), shape.call(), []
    agent = shape.start(texts)
    gateway.will_say(call)
    for left in range(shape.turns, -1, -1):
        if left < MEASURED_TURNS:
            steps.append(await measured_step(gateway, shape, agent, call))
        else:
            await step(gateway, agent, call)
        agent.result(texts.take(shape.result_bytes))
    return summary(steps)


async def cold(gateway, shape, seed):
    gateway.will_say(call := shape.call())
    conversations = (shape.conversation(f"{seed}{letter}") for letter in "abc")
    return summary([await measured_step(gateway, shape, agent, call) for agent in conversations])


async def together(gateway, shape, seed, turn, streams, interval=0):
    """Returns the CPU seconds for so many replies at once, their tokens, and the times of their deltas."""
    tokens, texts = gateway.will_say(turn, interval), Texts(shape.language, seed)
    crowd = [shape.start(texts) for _ in range(streams)]
    requests = [gateway.post(agent.path, agent.body()) for agent in crowd]
    before = await gateway.cpu_seconds()
    answers = await asyncio.gather(*requests)
    cpu = await gateway.cpu_seconds() - before
    times = [agent.take(answer, turn) for agent, answer in zip(crowd, answers, strict=True)]
    return cpu, tokens * streams, times


async def unpaced(gateway, shape, seed, interval=0):
    cpu, tokens, _ = await together(gateway, shape, seed, shape.answer(), STREAMS, interval)
    return {"cpu": cpu / tokens * 1e6}


async def paced(gateway, shape, seed):
    return await unpaced(gateway, shape, seed, PACE)


async def argument(gateway, shape, seed):
    cpu, _, _ = await together(gateway, shape, seed, shape.long_call(), 1)
    return {"cpu": cpu * 1e3}


async def small(gateway, shape, seed, requests=300):
    gateway.will_say(turn := shape.answer())
    texts = Texts(shape.language, seed)
    crowd = [shape.start(texts) for _ in range(requests)]
    before = await gateway.cpu_seconds()
    answers = [await gateway.post(agent.path, agent.body()) for agent in crowd]
    cpu = await gateway.cpu_seconds() - before
    for agent, answer in zip(crowd, answers, strict=True):
        agent.take(answer, turn)
    return {"cpu": cpu / requests * 1e6}


SMALL = Shape(tools=0, reply_tokens=18)
