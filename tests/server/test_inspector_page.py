"""The inspector's page in real Chromium, over a scripted engine."""

import asyncio
import contextlib
import re

from playwright.async_api import expect

from sideband.server.inspector.views import PAGE_TOKENS
from tests import rig as rigs
from tests.browser import browser
from tests.rig import HELLO, TOOLS, running, says
from tests.scripted.engine import Fail
from tests.server.test_inspector import CALL, FAMILY, tool_loop, user

expect.set_options(timeout=30_000)


@contextlib.asynccontextmanager
async def opened(rig, fragment=""):
    """The page must throw nothing, break no rule of its policy, and ask nothing of any other address."""
    async with browser() as chromium:
        page = await chromium.new_page(viewport={"width": 1400, "height": 900})
        urls, errors = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Failed to load" in line.text or errors.append(line.text))
        await page.goto(f"{rig.url}/{fragment}")
        yield page
        assert errors == []
        assert all(url.startswith(f"{rig.url}/") for url in urls)


async def test_the_box_runs_a_tool_loop_whose_second_turn_is_replayed():
    async with running(FAMILY) as rig, opened(rig) as page:
        await expect(page.locator("#no-turns")).to_be_visible()
        rig.engine.reply(*rigs.encode(FAMILY, says(FAMILY, "", ("get_weather", {"city": "Lisbon"}))))
        rig.engine.reply(*rigs.encode(FAMILY, says(FAMILY, "It is clear.")))
        await page.get_by_role("button", name="Send").click()
        await expect(page.locator("#exchange p")).to_contain_text(
            ["weather in Lisbon?", 'get_weather {"city": "Lisbon"}', "temperature_c", "It is clear."]
        )
        await expect(page.locator(".reply pre")).to_have_text(["Let me think.", "It is clear."])
        await expect(page.locator(".output .control")).to_have_text(["<think>", "</think>", "<|im_end|>"])
        await expect(page.locator(".tokens .text.replayed").last).to_contain_text('"city": "Lisbon"')
        await expect(page.locator(".mark.cache-ends")).to_be_visible()
        leg = rig.engine.requests[1]
        label = f"{leg.cached} cached, {len(leg.prompt) - leg.cached} new"
        await expect(page.locator("#turns .bar").first).to_have_attribute("title", label)

        await page.get_by_role("link", name="Turn 2").press("ArrowDown")
        await expect(page.locator("#turn h2")).to_have_text("Turn 1")


async def test_text_stays_text_wherever_it_is_shown():
    text = '<img src="x" onerror="document.title=1"><b>bold</b><|im_end|>'
    async with running(FAMILY) as rig, opened(rig) as page:
        rig.engine.reply(*rigs.encode(FAMILY, says(FAMILY, text)))
        await page.get_by_label("Message").fill(text)
        await page.get_by_role("button", name="Send").click()
        for place in ".line.you p", ".line.model p", ".block.text pre":
            await expect(page.locator(place)).to_have_text(text)
        for part, messages in (".prompt", 2), (".output", 1):
            await expect(page.locator(f"{part} .tokens .text", has_text=text)).to_have_count(1)
            await expect(page.locator(f"{part} .tokens .control", has_text="im_end")).to_have_count(messages)
        await expect(page.locator("main img, main b")).to_have_count(0)
        await expect(page).to_have_title("Sideband")


async def test_a_miss_marks_only_what_differs_and_leads_into_the_prompt():
    async with running(FAMILY) as rig:
        rules = " Keep each change small." * 900
        history = [{"role": "system", "content": f"Today is Monday.{rules}"}, *HELLO]
        rig.engine.script = lambda request: ["Hi"]
        reply = (await rig.post("chat", {"messages": history})).json["choices"][0]["message"]
        history[0]["content"] = f"Today is a fine Tuesday.{rules}"
        await rig.chat([*history, reply, user("And?")])
        async with opened(rig) as page:
            await expect(page.locator("#turns .tag")).to_have_text(["miss"])
            await expect(page.locator(".miss h3")).to_contain_text("system text changed, at token 5")
            await expect(page.locator(".miss .old")).to_have_text(" Monday")
            await expect(page.locator(".miss .new")).to_have_text(" a fine Tuesday")
            await page.get_by_role("button", name="Show in the prompt").click()
            await expect(page.locator(".mark.parts + .text")).to_contain_text("a fine Tuesday")
            await expect(page.locator(".mark.parts")).to_be_in_viewport()


async def test_a_discarded_try_and_an_error_are_shown():
    async with running(FAMILY) as rig:
        rig.model_writes(CALL.replace('"arguments":', '"arguments"'), CALL)
        await rig.chat(tools=TOOLS)
        rig.engine.reply(Fail(500, "out of memory"))
        await rig.chat()
        async with opened(rig, "#1") as page:
            await expect(page.locator("#turns .tag")).to_have_text(["error", "resampled"])
            await expect(page.locator(".tries .tokens")).to_contain_text('"arguments" {')
            await page.get_by_role("link", name="Turn 2").click()
            await expect(page.locator(".callout")).to_contain_text("out of memory")


async def test_the_page_follows_a_running_turn_and_its_replica():
    async with running(FAMILY) as rig, opened(rig) as page:
        rig.engine.reply("So far", gate := asyncio.Event(), ", so good")
        client = asyncio.create_task(rig.chat())
        await expect(page.locator("#turns .tag")).to_have_text(["running"])
        await expect(page.locator("#replicas")).to_contain_text("1 running")
        await expect(page.locator(".output .tokens")).to_have_text("So far")
        gate.set()
        await client
        await expect(page.locator(".reply pre")).to_have_text("So far, so good")
        await rig.engine.stop()
        await expect(page.locator(".health")).to_have_text("down")


async def test_a_prompt_of_a_million_tokens_opens_at_its_end_and_is_paged():
    async with running(FAMILY) as rig:
        await rig.chat([user("First" + " word" * 1_000_000 + " last")])
        length = len(rig.engine.requests[0].prompt)
        async with opened(rig) as page:
            prompt, place = page.locator(".prompt .tokens"), page.locator(".prompt .pager > span")
            await expect(prompt.get_by_text("last")).to_be_in_viewport()
            await expect(prompt.locator("bdi span")).to_have_count(PAGE_TOKENS)
            await page.get_by_role("button", name="Earlier").click()
            await expect(place).to_contain_text(f"–{length - PAGE_TOKENS:,} of {length:,} tokens")
            await page.get_by_role("slider").press("Home")
            await expect(prompt.get_by_text("First")).to_be_in_viewport()


async def test_with_keys_the_page_asks_for_one_and_shows_that_keys_turns():
    async with running(FAMILY, api_keys=("ann", "bob")) as rig:
        for key in "ann", "bob":
            await rig.post("chat", {"messages": [user(f"I am {key}")]}, {"x-api-key": key})
        async with opened(rig) as page:
            field = page.get_by_label("This gateway needs an API key")
            await field.fill("eve")
            await field.press("Enter")
            await expect(page.get_by_text("refused that key")).to_be_visible()
            await field.fill("ann")
            await field.press("Enter")
            await expect(page.locator(".prompt")).to_contain_text("I am ann")
            await expect(page.locator("#turns tr")).to_have_count(1)


async def test_it_follows_the_colour_scheme_and_fits_a_phone():
    async with running(FAMILY) as rig:
        await tool_loop(rig)
        async with opened(rig) as page:
            await expect(page.locator(".prompt .tokens")).to_contain_text("a.py")
            for scheme, red in ("light", r"2\d\d"), ("dark", r"\d\d"):
                await page.emulate_media(color_scheme=scheme)
                await expect(page.locator("body")).to_have_css("background-color", re.compile(rf"\({red},"))
            await page.set_viewport_size({"width": 375, "height": 700})
            assert await page.evaluate("document.documentElement.scrollWidth") == 375
