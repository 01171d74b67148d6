"""What the doctor finds, and how it is printed."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from sideband.codec.model import Model

# `skip` is a check that the engine gives no means for. Only a fault fails the run.
Level = Literal["ok", "skip", "advice", "fault"]
_STYLES = {"ok": "green", "skip": "dim", "advice": "yellow", "fault": "bold red"}


class Finding(Struct, frozen=True):
    level: Level
    check: str
    text: str
    fix: str = ""
    table: Sequence[tuple[str, ...]] = ()  # its first row is the headings
    details: list[str] = []
    final: bool = False  # the checks after it would only fail for the same reason


class Chart(Struct):
    title: str
    findings: list[Finding] = []
    checking: str = "answers"
    started: bool = False


def show_heading(model: Model) -> None:
    Console().print(_text(f"Checking {model.name}, format {model.format.name}"), soft_wrap=True)


def show_chart(chart: Chart) -> None:
    grid = Table.grid(Column(width=6), Column(width=10), Column(overflow="fold"), padding=(0, 2))
    for finding in chart.findings:
        grid.add_row(Text(finding.level, _STYLES[finding.level]), finding.check, _body(finding))
    console = Console()
    console.print(Text("\n") + _text(chart.title, "bold"), soft_wrap=True)
    for line in console.render_lines(Padding(grid, (0, 0, 0, 2), expand=False), pad=False):
        text = Text.assemble(*[(segment.text, segment.style or "") for segment in line])
        text.rstrip()  # a grid pads every cell, and its output gets pasted into reports
        console.print(text, soft_wrap=True)


def show_verdict(charts: list[Chart]) -> bool:
    levels = [finding.level for chart in charts for finding in chart.findings]
    faults, advice = levels.count("fault"), levels.count("advice")
    verdict = f"{faults or 'No'} fault{'s' * (faults != 1)}"
    verdict += f", {advice} piece{'s' * (advice != 1)} of advice." if advice else "."
    Console().print(Text(f"\n{verdict}", _STYLES["fault" if faults else "ok"]))
    return not faults


def _body(finding: Finding) -> Group:
    parts: list[RenderableType] = [_text(finding.text)]
    if finding.table:
        headings, *rows = finding.table
        table = Table(*headings, box=None, header_style="dim", pad_edge=False)
        for row in rows:
            table.add_row(*map(_text, row))
        parts.append(table)
    parts += map(_text, finding.details)
    return Group(*parts, *([_text(finding.fix, "bold")] if finding.fix else []))


def _text(text: str, style: str = "") -> Text:
    """An engine's words are neither Rich's markup nor the terminal's codes."""
    return Text("".join([c if c.isprintable() else repr(c)[1:-1] for c in text]), style)
