"""Retakes the inspector's pictures. From the repository's root: python -m tests.screenshots

The gateway, the tokenizer and the template are real. The engines are scripted, and so are the model's words
and its delays. It needs the test extra, Chromium, Pillow, and the fonts Inter and JetBrains Mono.
"""

import asyncio
import io
import json
from pathlib import Path

from PIL import Image
from playwright.async_api import expect

from tests import rig as rigs
from tests.browser import browser

IMAGES = Path(__file__).parent.parent / "docs" / "images"
FAMILY = "qwen"
TOOLS = [rigs.tool("shell", cmd=rigs.STRING)]
MANUAL = """Run the tests before you report.
Keep each change small, and say why it is needed.
Read a file before you edit it.
Ask before you delete what you did not write.
Prefer rg to grep, and never open a pager.
Answer in a few plain sentences, with the paths of the files that you changed.
"""
PAGE = "Chat models end a turn with <|im_end|> and call tools in <tool_call> tags."
STEPS = [
    (
        "I should find where it is parsed.",
        "rg -n 'def parse_date' src",
        "src/dates.py:14:def parse_date(text):",
    ),
    (
        "The offset may be dropped.",
        "sed -n 14,15p src/dates.py",
        "    return datetime.fromisoformat(text[:19])",
    ),
    ("It cuts the offset off. The notes may say why.", "git log -1 --format=%B", PAGE),
    ("That is no reason. Run the tests first.", "pytest -q tests/test_dates.py", "1 failed, 11 passed"),
]


def script(rig, *replies):
    """Each leg gets the next reply, less what was forced, after a delay that grows with its new tokens."""
    replies = list(replies)

    def play(request):
        forced = rigs.spell(FAMILY, request.prompt[-200:]).rpartition("assistant\n")[2]
        delay = 0.04 + (len(request.prompt) - request.cached) / 20_000
        ids = rigs.encode(FAMILY, replies.pop(0).removeprefix(forced))
        return [delay, *[step for id in ids for step in (id, 0.008)]]

    for engine in rig.engines:
        engine.script = play


def calls(reasoning, command):
    return rigs.says(FAMILY, "", ("shell", {"cmd": command}), reasoning=reasoning)


async def step(rig, history, reasoning, command, result, stumbles=False):
    good = calls(reasoning, command)
    script(rig, *[good.replace('"arguments":', '"arguments"')] * stumbles, good)
    message = (await rig.post("chat", {"messages": history, "tools": TOOLS})).json["choices"][0]["message"]
    history += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]


async def traffic(rig):
    def start(time, lines):
        system = f"You are a coding agent. The time is {time}.\n{MANUAL * lines}"
        return [
            {"role": "system", "content": system},
            {"role": "user", "content": "Why does test_dates fail?"},
        ]

    first, second = start("14:05", 270), start("09:38", 690)
    for arguments in STEPS[:2]:
        await step(rig, second, *arguments)
    for api, field in ("messages", "messages"), ("responses", "input"):
        script(rig, rigs.says(FAMILY, "Fix the date parser", reasoning="A short title will do."))
        limit = {"max_tokens": 500} if api == "messages" else {}
        await rig.post(api, {field: [{"role": "user", "content": f"Name this task: {MANUAL * 3}"}], **limit})
    for index, arguments in enumerate(STEPS[:3]):
        await step(rig, first, *arguments, stumbles=index == 1)
    second[0] = start("09:42", 690)[0]
    await step(rig, second, *STEPS[2])
    await step(rig, first, *STEPS[3])
    weather = rigs.says(FAMILY, "", ("get_weather", {"city": "Lisbon"}), reasoning="The tool can tell.")
    script(rig, weather, rigs.says(FAMILY, "It is 21 °C and clear in Lisbon.", reasoning="I have it."))


async def shoot(page, name, turn, scheme):
    await page.emulate_media(color_scheme=scheme)
    await page.evaluate(f"location.hash = {json.dumps(str(turn))}")
    await expect(page.locator("#turn h2")).to_have_text(f"Turn {turn}")
    for part in ".prompt", ".output":
        await page.locator(f"{part} .tokens bdi").first.wait_for(state="attached")
    picture = Image.open(io.BytesIO(await page.screenshot())).convert("RGB")
    few_colours = picture.quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=3, dither=Image.Dither.NONE)
    few_colours.save(IMAGES / f"{name}.png", optimize=True)


async def main():
    rigs.model(FAMILY).name = "Qwen3"
    options = {"incremental": True, "context_length": 131072}
    async with (
        rigs.scripted(FAMILY, **options) as one,
        rigs.scripted(FAMILY, **options) as two,
        rigs.gateway(FAMILY, [one, two]) as rig,
        browser() as chromium,
    ):
        await traffic(rig)
        page = await chromium.new_page(viewport={"width": 1400, "height": 820}, device_scale_factor=1.5)
        await page.goto(rig.url)
        await page.get_by_role("button", name="Send").click()
        await expect(page.locator("#turn")).to_contain_text("clear in Lisbon")
        await expect(page.locator(".tag.live")).to_have_count(0)
        await page.evaluate("document.activeElement.blur()")
        await page.mouse.move(0, 0)
        await shoot(page, "inspector-light", 9, "light")
        await shoot(page, "inspector-dark", 9, "dark")
        await shoot(page, "inspector-miss", 8, "light")


if __name__ == "__main__":
    asyncio.run(main())
