"""The manual's examples run, its links lead somewhere, and its tables cover the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from sideband.cli import app
from sideband.codec.formats import FORMATS

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def example(page):
    """The page's first Python block."""
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def output_of(code):
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_library_example_prints_what_its_page_shows():
    assert f"```\n{output_of(example('docs/library.md'))}```" in (ROOT / "docs/library.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_heading(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(((?!http)[^)]+)\)", page.read_text())
    ):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_option_and_format_is_documented():
    operating, models = ((ROOT / "docs" / name).read_text() for name in ("operating.md", "models.md"))
    for option in typer.main.get_command(app).commands["serve"].params:
        assert any(name.upper() in operating.upper() for name in option.opts + option.secondary_opts)
    assert all(f"`{name}`" in models for name in FORMATS)
