"""Runs each case for each client and family, and prints the table."""

import asyncio
import shutil
import socket
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path

import pytest

from tests import families
from tests.clients.cases import CASES, UNHELD, applies, check_prompts
from tests.clients.clients import CLIENTS
from tests.clients.stage import ENVIRONMENT, FOLDER, Stage, serving
from tests.rig import scripted

FAMILIES = ["kimi-k3", "deepseek-v4", "minimax-m3"]
RUNS = FOLDER / "runs"


async def run_case(case, client, family, engine, gateway):
    folder = RUNS / family / client.name / case.__name__
    # Outside this repository, whose files a client would otherwise take for its project's.
    with tempfile.TemporaryDirectory() as project:
        stage = Stage(client, family, engine, gateway, folder, Path(project).resolve())
        try:
            await case(stage)
            check_prompts(stage)
        except (AssertionError, OSError) as error:
            print(f"FAILED {folder}: {error!r}", flush=True)
            return "FAILED"
        finally:
            (folder / "gateway.log").write_text(stage.log)
    shutil.rmtree(stage.home, ignore_errors=True)
    return "ok"


async def run_family(family, clients, cases):
    rows = []
    async with (
        scripted(family, incremental=True, context_length=131072) as engine,
        serving(family, engine, RUNS / f"{family}.log") as holding,
        serving(family, engine, RUNS / f"{family}-unheld.log", "--hold-calls", "0") as unheld,
    ):
        for client in clients:
            row = [client.name, family]
            for case in cases:
                gateway = unheld if case in UNHELD else holding
                row += [
                    await run_case(case, client, family, engine, gateway) if applies(case, client) else "-"
                ]
            print(f"ran {client.name} on {family}", flush=True)
            rows.append(row)
    return rows


async def run_all(clients, chosen_families, cases):
    results = await asyncio.gather(*[run_family(family, clients, cases) for family in chosen_families])
    return [["client", "family", *[case.__name__ for case in cases]], *sorted(chain(*results))]


def version(program):
    with tempfile.TemporaryDirectory(dir=RUNS) as home:
        options = {"env": ENVIRONMENT | {"HOME": home}, "cwd": home, "text": True}
        return subprocess.check_output([program, "--version"], **options).strip()


def choose(words):
    groups = [
        {client.name: client for client in CLIENTS},
        {family: family for family in FAMILIES},
        {case.__name__: case for case in CASES},
    ]
    names = [name for group in groups for name in group]
    if not set(words) <= set(names):
        sys.exit(f"Choose from: {' '.join(names)}")
    return [[group[name] for name in group if name in words] or list(group.values()) for group in groups]


def main():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The clients run only in a network namespace with nothing but loopback. Use `make clients`.")
    clients, chosen_families, cases = choose(sys.argv[1:])
    try:
        for family in chosen_families:
            families.folder(family)
    except pytest.skip.Exception as missing:
        sys.exit(missing.msg)
    shutil.rmtree(RUNS, ignore_errors=True)
    RUNS.mkdir(parents=True)
    for program in dict.fromkeys(client.program for client in clients):
        print(f"{program}: {version(program)}", flush=True)
    rows = asyncio.run(run_all(clients, chosen_families, cases))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("", *["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows], sep="\n")
    sys.exit(any("FAILED" in row for row in rows))


if __name__ == "__main__":
    main()
