"""Ten times the size, through the server, the library and `sideband render`; and other streams meanwhile."""

import argparse
import asyncio
import json
import resource
import statistics
import subprocess
import time
from dataclasses import replace
from itertools import pairwise

import uvloop

from benchmarks import material, report, workloads
from benchmarks.gateways import Sideband
from benchmarks.workloads import PACE, Shape
from sideband import Codec
from tests import command, families

LARGE_TURNS = 500  # a million tokens
NEIGHBOURS = 16
LIMIT = 123_456  # the token limit by which the engine knows the large requests


async def served(shape):
    async with Sideband(shape.family) as gateway:
        await workloads.small(gateway, shape, "warm-up", requests=3)
        gateway.will_say(call := shape.call())
        before, agent = gateway.megabytes(), shape.conversation("first")
        gateway.forget_peak()
        await workloads.step(gateway, agent, call)
        peak = gateway.megabytes("VmHWM") - before
        cold = await workloads.cold(gateway, shape, "cold")
        texts, steps = material.Texts(shape.language, "tail"), []
        for _ in range(workloads.MEASURED_TURNS):
            agent.result(texts.take(shape.result_bytes))
            steps.append(await workloads.measured_step(gateway, shape, agent, call))
        argument = await workloads.argument(gateway, shape, "argument")
    return {
        "Cold request, ms": cold["cpu"],
        "Its peak memory, MB": peak,
        "Warm turn, ms": workloads.summary(steps)["cpu"],
        "Long argument, ms": argument["cpu"],
    }


def milliseconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return (time.process_time() - start) * 1e3


def library(shape):
    codec = Codec.load(families.folder(shape.family))
    first, request = (json.loads(shape.conversation(seed).body()) for seed in ("warm-up", "library"))
    parser = codec.parser(codec.render(first))
    ids, _ = material.script(shape.family, shape.long_call())
    return {
        "Codec.render, ms": milliseconds(codec.render, request),
        "Codec.render again, ms": milliseconds(codec.render, request),
        "Parsing the argument, ms": milliseconds(parser.feed, ids),
    }


def cli(shape):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    line = [*command.COMMAND, "render", families.folder(shape.family)]
    subprocess.run(line, input=shape.conversation("cli").body(), capture_output=True, check=True)
    return {"sideband render, s": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before}


async def gaps(shape):
    """The p99 gap between the tokens of paced streams in milliseconds, alone and beside cold requests."""
    turn = replace(shape, reply_tokens=300).answer()
    crowd = [replace(shape, turns=LARGE_TURNS).conversation(f"large{n}") for n in range(12)]
    for agent in crowd:
        agent.fields["max_tokens"] = LIMIT
    bodies = [agent.body() for agent in crowd]

    async def p99(seed):
        *_, times = await workloads.together(gateway, shape, seed, turn, NEIGHBOURS, PACE)
        between = [later - earlier for stream in times for earlier, later in pairwise(stream)]
        return statistics.quantiles(between, n=100)[98] * 1e3

    async def press():
        for agent, body in zip(crowd, bodies, strict=True):
            agent.take(await gateway.post(agent.path, body), shape.call())

    async with Sideband(shape.family) as gateway:
        gateway.will_say(shape.call(), limit=LIMIT)
        alone = await p99("alone")
        beside, _ = await asyncio.gather(p99("beside"), press())
    return alone, beside


async def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("families", nargs="*", default=[Shape.family], metavar="FAMILY")
    for family in parser.parse_args().families:
        shapes = Shape(family, argument_bytes=64_000), Shape(family, turns=LARGE_TURNS)
        small, large = [await served(shape) | library(shape) | cli(shape) for shape in shapes]
        rows = [[name, small[name], large[name], large[name] / small[name]] for name in small]
        report.table([family, "100k tokens; 64 KB", "1M tokens; 640 KB", "Ratio"], rows)
        alone, beside = await gaps(Shape(family))
        print(
            f"p99 gap between tokens: {alone:.1f} ms alone, {beside:.1f} ms beside cold 1M-token requests\n"
        )
    print(report.machine())


if __name__ == "__main__":
    uvloop.run(main())
