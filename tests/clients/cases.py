"""What each client must do. After every case, `check_prompts` runs too."""

import json
import re

from tests.clients.clients import AFTER, BEFORE, Opencode
from tests.clients.stage import KEY, ROOT, Try
from tests.rig import encode, spell

DONE = "All is done."


def broken(stage, ending, after_a_whole_call=False):
    """A turn that breaks off inside an argument. What there is of its command would run."""
    calls = [stage.client.shell("touch cut.txt")] * after_a_whole_call
    text = stage.says("Working.", *calls, stage.client.shell("touch cut.txt # HERE"))
    return Try(text.partition("HERE")[0], ending)


def both_broken(stage, ending):
    return broken(stage, ending), broken(stage, ending, after_a_whole_call=True)


def good(stage):
    return Try(stage.says("Working.", stage.client.shell("touch whole.txt")))


def reads(stage):
    return Try(stage.says("\n\nI will look first.  \n\n", stage.client.read(stage.file)))


async def finish(stage, *tries, **options):
    output = await stage.run(*tries, Try(stage.says(DONE)), **options)
    assert DONE in output, "the client did not get to the answer"
    assert f" {stage.client.api} stop " in stage.log, "the client used another API"


def check_prompts(stage):
    held = []
    for number, attempt in enumerate(stage.tries, 1):
        request = attempt.request
        assert request.prompt[: len(held)] == held, f"prompt {number} does not extend the last turn"
        if attempt.ending == "whole":
            assert request.output != encode(stage.family, spell(stage.family, request.output))
            held = request.prompt + request.output


def check_calls(stage):
    assert not (stage.project / "cut.txt").exists(), "a call of a broken turn ran"
    assert (stage.project / "whole.txt").exists(), "the good call did not run"


async def edit(stage, **options):
    client = stage.client
    copy = client.shell(f"cd {stage.project} && cp notes.txt café.txt")
    await finish(
        stage,
        reads(stage),
        Try(stage.says("\n\n", client.edit(stage.file))),
        Try(stage.says("", copy, client.shell("echo $((6 * 7))nd"))),
        **options,
    )
    assert BEFORE.strip() in stage.prompt(1), "the file's text did not reach the model"
    assert stage.file.read_text() == (stage.project / "café.txt").read_text() == AFTER, "the edit is wrong"
    assert "42nd" in stage.prompt(3), "the second of two calls did not run"


async def resumed(stage):
    """A second run of the client takes the conversation up with a new user message."""
    await finish(stage, reads(stage))
    await finish(stage, good(stage), resume=True)
    check_calls(stage)


async def mended(stage):
    await finish(stage, reads(stage), broken(stage, "malformed", after_a_whole_call=True), good(stage))
    check_calls(stage)
    assert "discarded=1" in stage.log and "error=" not in stage.log, "the gateway did not mend the call"


async def retried(stage):
    failures = broken(stage, "malformed"), *both_broken(stage, "malformed")
    await finish(stage, reads(stage), *failures, good(stage))
    check_calls(stage)
    assert "discarded=3 error=502" in stage.log, "the turn did not fail"


async def cut_limit(stage):
    """A client may give up at the token limit, so each cut has a run of its own, after a good call."""
    for cut in both_broken(stage, "limit"):
        check_prompts(stage)
        stage.tries.clear()
        await stage.run(good(stage), cut, Try(stage.says(DONE)))
        check_calls(stage)
    assert stage.log.count(f" {stage.client.api} length ") == 2, "the turns were not cut"


async def cut_end(stage):
    await finish(stage, reads(stage), *both_broken(stage, "malformed"), good(stage))
    check_calls(stage)
    # Messages streams no part of a call, so its turn can still be resampled.
    outcome, count = ("discarded=2", 1) if stage.client.api == "messages" else ("discarded=1 error=502", 2)
    assert stage.log.count(outcome) == count, f"the log does not show {outcome}"


async def cut_failure(stage):
    await finish(stage, reads(stage), *both_broken(stage, "failure"), good(stage))
    check_calls(stage)
    assert stage.log.count("error=502") == 2, "the turns did not fail"


async def own_settings(stage):
    """The user's files and variables name another provider and a proxy, where nothing listens."""
    elsewhere = "http://127.0.0.1:9"
    files = stage.client.own_files(elsewhere)
    stage.write_home(files)
    names = "ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL", "HTTP_PROXY", "http_proxy"
    keys = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), "other")
    await edit(stage, **dict.fromkeys(names, elsewhere), **keys, CLAUDE_CODE_USE_VERTEX="1")
    for name, text in files.items():
        assert (stage.home / name).read_text().startswith(text), f"{name} was changed"


async def by_hand(stage):
    """The manual's settings, without `sideband launch`."""
    page, gateway = (ROOT / "docs/clients.md").read_text(), stage.gateway
    page = page.replace("http://127.0.0.1:8000", gateway.url).replace("my-key", KEY)
    page = page.replace("my-model", json.dumps(gateway.model)[1:-1])
    if isinstance(stage.client, Opencode) and stage.client.package:
        page = page.replace("@ai-sdk/openai-compatible", stage.client.package)
    stage.write_home(dict(re.findall(r"`~/(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL)))
    await edit(stage, launch=False, SIDEBAND_API_KEY=KEY)


async def tool_search(stage):
    search = "ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}
    tries = reads(stage), Try(stage.says("", search)), good(stage), Try(stage.says(DONE))
    await stage.run(*tries, ENABLE_TOOL_SEARCH="true")
    check_calls(stage)
    declared = ["notebook_path" in stage.prompt(index) for index in (1, 2)]
    assert declared == [False, True], "the tool was not declared once the search loaded it"
    if stage.family != "kimi-k3":  # the other formats declare tools only at the top
        assert 'reason="tools changed"' in stage.log, "the log does not explain the miss"
        del stage.tries[:2]


CASES = [edit, resumed, mended, retried, cut_limit, cut_end, cut_failure, own_settings, by_hand, tool_search]
UNHELD = {cut_limit, cut_end, cut_failure}  # these run under --hold-calls 0


def applies(case, client):
    return case is not tool_search or client.program == "claude"
