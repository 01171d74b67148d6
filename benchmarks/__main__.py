"""Sideband as shipped beside smg at its best, on the same scripted replies."""

import argparse
import contextlib
import statistics
from collections import defaultdict
from pathlib import Path

import uvloop

from benchmarks import report, workloads
from benchmarks.gateways import SMG_PARSERS, SMG_VERSION, Sideband, Smg
from benchmarks.material import WrongReply
from benchmarks.workloads import SMALL, Shape

WORKLOADS = {
    "warm": Shape(),
    "cold": Shape(),
    "unpaced": Shape(),
    "paced": Shape(reply_tokens=500),
    "argument": Shape(),
    "small": SMALL,
    "start": SMALL,
}
# Each line's workload and figure, label, unit, and target for our figure over smg's best.
LINES = [
    ("warm", "cpu", "Warm 100k-token turn, CPU", "ms", 0.33),
    ("warm", "first", "Warm turn, time to first delta", "ms", 0.33),
    ("cold", "cpu", "Cold 100k-token request, CPU", "ms", 0.5),
    ("unpaced", "cpu", "64 streams unpaced, CPU per token", "µs", 0.5),
    ("paced", "cpu", "64 streams at 50/s, CPU per token", "µs", 0.67),
    ("argument", "cpu", "640 KB argument, CPU", "ms", 0.5),
    ("small", "cpu", "Small request, CPU", "µs", 0.5),
    ("start", "memory", "Resident after the first reply", "MB", None),
    ("start", "ready", "Time to ready", "s", None),
]
LIMITS = {"memory": 300, "ready": 2.5}


def contenders(name, with_smg):
    """smg's other parser is quadratic in an argument's length: it takes half a minute for 64 KB."""
    ours = Sideband(options=["--hold-calls", "0"] if name == "argument" else [])
    return [ours, *map(Smg, (["Symphony"] if name == "argument" else SMG_PARSERS) if with_smg else [])]


async def start(gateway, shape, seed):
    async with gateway:
        await workloads.small(gateway, shape, seed, requests=1)
        return {"memory": gateway.megabytes(), "ready": gateway.ready_seconds}


async def compare(name, options):
    """Returns each round's figures, by gateway and figure."""
    gateways, figures = contenders(name, options.smg), defaultdict(list)
    work, shape = getattr(workloads, name, start), WORKLOADS[name]
    async with contextlib.AsyncExitStack() as stack:
        if work is not start:
            for gateway in gateways:
                await stack.enter_async_context(gateway)
                await (workloads.unpaced if name == "paced" else work)(gateway, shape, "warm-up")
                report.progress(f"{name}: {gateway.name} is process {gateway.process.pid}")
            if options.profile:
                stack.enter_context(gateways[0].profiled(options.profile))
        for round in range(options.rounds):
            for gateway in gateways[:: -1 if round % 2 else 1]:
                for key, value in (await work(gateway, shape, round)).items():
                    figures[gateway.name, key].append(value)
            if name in ("warm", "cold", "argument", "small"):  # these have one last request
                check_prompts(gateways)
    for (gateway, key), values in figures.items():
        report.progress(f"  {name} {key}, {gateway}: {' '.join(map(report.figure, values))}")
    return figures


def check_prompts(gateways):
    ours, *others = [gateway.last_prompt() for gateway in gateways]
    for gateway, theirs in zip(gateways[1:], others, strict=True):
        if theirs != ours:
            raise WrongReply(
                f"{gateway.name} sent other ids than Sideband: {len(theirs)} against {len(ours)}"
            )


def show(results, options):
    names = ["Sideband", *[f"smg {parser}" for parser in SMG_PARSERS]]
    rows, bars = [], []
    for name, key, label, unit, target in LINES:
        if name not in results:
            continue
        ours, *peers = [statistics.median(results[name].get((n, key), [None])) for n in names]
        best = min(filter(None, peers), default=None)
        ratio = best and ours / best
        value, bound = (ratio, target) if target else (ours, LIMITS[key])
        met = "-" if value is None else "yes" if value <= bound else "no"
        goal = str(target or f"{bound} {unit}")
        rows.append([f"{label}, {unit}", ours, *peers, ratio and f"{ratio:.2f}", goal, met])
        if best and target:
            bars.append((label, unit, ours, best, target))
    report.table(["Workload", *names, "Ratio", "Target", "Met"], rows)
    print(f"Medians of {options.rounds} rounds; smg {SMG_VERSION}; {report.machine()}.")
    if options.chart and bars:
        options.chart.write_text(report.chart(f"smg {SMG_VERSION}", bars), encoding="utf-8")


async def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-smg", dest="smg", action="store_false", help="measure Sideband alone")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the ratios")
    parser.add_argument("--profile", type=Path, metavar="FILE", help=Sideband.profiled.__doc__)
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if options.profile and len(options.names) != 1:
        parser.error("--profile takes one workload")
    show({name: await compare(name, options) for name in options.names or WORKLOADS}, options)


if __name__ == "__main__":
    uvloop.run(main())
