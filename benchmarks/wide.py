"""Sideband's CPU in every API, family and adapter, over streamed DeepSeek V4 Chat's for the same work."""

import argparse
import statistics
from dataclasses import dataclass, field, replace

import uvloop

from benchmarks import agents, report, workloads
from benchmarks.gateways import Sideband
from benchmarks.workloads import SMALL, Shape
from tests import rig

COLUMNS = {"warm": "ms", "cold": "ms", "unpaced": "µs", "argument": "ms", "small": "µs"}
PROMPTS = ("warm", "cold")


@dataclass
class Cell:
    name: str
    changes: dict = field(default_factory=dict)  # to the shape
    engine: str = "sglang"
    columns: tuple = tuple(COLUMNS)
    like: dict = field(default_factory=dict)  # the changes that make it other work, and so the base's too


APIS = {"Chat": agents.Chat, "Responses": agents.Responses, "Messages": agents.Messages}
CAPTURED = {
    "opencode": {"agent": agents.Chat, "captured": "opencode-chat/02.json"},
    "Codex": {"agent": agents.Responses, "captured": "codex/01.json"},
    "Claude Code": {"agent": agents.Messages, "captured": "claude-code/01.json"},
}
LOADS = {
    "CJK": {"language": "cjk"},
    "200 tools": {"tools": 200},
    "2,000 messages": {"turns": 1000, "result_bytes": 300},
}
CELLS = [
    *[Cell(name, {"agent": agent}) for name, agent in APIS.items() if name != "Chat"],
    *[Cell(f"{name}, whole", {"agent": agent, "stream": False}) for name, agent in APIS.items()],
    Cell("Responses, stored chain", {"agent": agents.Chain}, columns=("warm", "unpaced", "small")),
    Cell("count_tokens", {"agent": agents.Messages, "counts": True}, columns=PROMPTS),
    *[Cell(f"From {name}'s request", changes, columns=PROMPTS) for name, changes in CAPTURED.items()],
    *[Cell(family, {"family": family}) for family in [*rig.FORMATS, "glm"] if family != Shape.family],
    *[Cell(engine, engine=engine) for engine in ("vllm", "llama-server")],
    Cell("sglang, cumulative", engine="sglang-cumulative", columns=("warm", "unpaced", "small")),
    *[
        Cell(f"{load}, {name}", changes, columns=tuple(COLUMNS)[:4] if load == "CJK" else PROMPTS, like=like)
        for load, like in LOADS.items()
        for name, changes in {
            "Messages": {"agent": agents.Messages},
            "Responses": {"agent": agents.Responses},
            "kimi-k3": {"family": "kimi-k3"},
            "glm": {"family": "glm"},
        }.items()
    ],
]


async def measure(cell, rounds):
    """Each column's CPU for the base and for the cell, which take turns."""
    options = ["--hold-calls", "0"]
    family, figures = cell.changes.get("family", Shape.family), {}
    async with Sideband(options=options) as base, Sideband(family, cell.engine, options) as other:
        for column in cell.columns:
            shape = replace(SMALL if column == "small" else Shape(), **cell.like)
            pair = (base, shape), (other, replace(shape, **cell.changes))
            work = getattr(workloads, column)
            runs = [[(await work(*side, seed))["cpu"] for side in pair] for seed in range(rounds + 1)]
            figures[column] = [statistics.median(side) for side in zip(*runs[1:], strict=True)]
    return figures


async def main():
    parser = argparse.ArgumentParser("python -m benchmarks.wide", description=__doc__)
    parser.add_argument("words", nargs="*", help="measure only the rows whose name has one of these")
    parser.add_argument("--rounds", type=int, default=3)
    options, rows = parser.parse_args(), []
    for cell in CELLS:
        if not options.words or any(word in cell.name for word in options.words):
            figures = await measure(cell, options.rounds)
            texts = {
                key: f"{report.figure(ours)} ({ours / base:.1f})" for key, (base, ours) in figures.items()
            }
            rows.append([cell.name, *[texts.get(column, "-") for column in COLUMNS]])
            report.progress("  ".join(rows[-1]))
    report.table(["", *[f"{name.title()}, {unit}" for name, unit in COLUMNS.items()]], rows)
    print(f"Medians of {options.rounds} rounds; {report.machine()}.")


if __name__ == "__main__":
    uvloop.run(main())
