"""Tables in Markdown, and the chart."""

import os
import platform
import re
import sys
from pathlib import Path

LEFT, SCALE, ROW, TOP = 270, 330, 34, 62
# Mid-tones, which stand out on a white page and on a dark one alike.
STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#737b87}.title{font-size:15px;font-weight:600}"
    ".peer{fill:#8b949e;opacity:.35}.ours{fill:#2f81f7}.target{stroke:#d9770b;stroke-width:2}"
)


def progress(text):
    print(text, file=sys.stderr, flush=True)


def figure(value):
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def table(header, rows):
    """Names to the left, figures to the right."""
    lines = [header, *[[cell if isinstance(cell, str) else figure(cell) for cell in row] for row in rows]]
    first, *widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * first, *["-" * (width - 1) + ":" for width in widths]])
    for name, *cells in lines:
        print("| " + " | ".join([name.ljust(first), *map(str.rjust, cells, widths)]) + " |")
    print(flush=True)


def machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{os.cpu_count()} cores ({cpu[1] if cpu else platform.machine()}), "
        f"Python {platform.python_version()}, load average {os.getloadavg()[0]:.1f} at the end"
    )


def chart(peer, rows):
    """Each row is a label, a unit, our figure, the peer's, and the target for their ratio."""
    scale = SCALE / max(1, *[ours / theirs for _, _, ours, theirs, _ in rows])

    def bar(kind, x, y, width, height):
        return f'<rect class="{kind}" x="{x}" y="{y}" width="{width:.1f}" height="{height}" rx="2"/>'

    def mark(x, y, height):
        return f'<path class="target" d="M{x:.1f} {y}v{height}"/>'

    parts = [
        f'<text class="title" x="8" y="20">Sideband over {peer}: gateway cost, shorter is better</text>',
        bar("ours", LEFT, 34, 12, 12) + f'<text x="{LEFT + 18}" y="45">Sideband</text>',
        bar("peer", LEFT + 100, 34, 12, 12) + f'<text x="{LEFT + 118}" y="45">smg at its best</text>',
        mark(LEFT + 240, 32, 16) + f'<text x="{LEFT + 248}" y="45">target</text>',
    ]
    for number, (label, unit, ours, theirs, target) in enumerate(rows):
        y, ratio = TOP + number * ROW, ours / theirs
        figures = f'<tspan font-weight="600">{ratio:.2f}</tspan> ({figure(ours)} of {figure(theirs)} {unit})'
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 16}" text-anchor="end">{label}</text>',
            bar("peer", LEFT, y, scale, 22) + bar("ours", LEFT, y + 4, ratio * scale, 14),
            mark(LEFT + target * scale, y - 2, 26),
            f'<text x="{LEFT + SCALE + 10}" y="{y + 16}">{figures}</text>',
        ]
    size = f'viewBox="0 0 {LEFT + SCALE + 200} {TOP + len(rows) * ROW}" width="{LEFT + SCALE + 200}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>'
    return "\n".join([head, f"<style>{STYLE}</style>", *parts, "</svg>\n"])
