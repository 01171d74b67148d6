"""What each client must do. Every case also checks that each prompt extends the last good one."""

import re

from tests.clients.clients import AFTER, BEFORE
from tests.clients.stage import Try
from tests.rig import encode, spell

DONE = "All is done."


def broken(stage, ending, resampled=False):
    """A whole call that must not run, and then one that breaks off inside an argument."""
    calls = stage.client.shell("touch cut.txt"), stage.client.shell("touch cut.txt # HERE")
    return Try(stage.says("Working.", *calls).partition("HERE")[0], ending, resampled)


def good(stage, resampled=False):
    return Try(stage.says("Working.", stage.client.shell("touch whole.txt")), resampled=resampled)


def reads(stage):
    return Try(stage.says("\n\nI will look first.  \n\n", stage.client.read(stage.file)))


async def finish(stage, *tries, **options):
    output = await stage.run(*tries, Try(stage.says(DONE)), **options)
    assert DONE in output, "the client did not get to the answer"
    assert f" {stage.client.api} stop " in stage.log, "the client used another API"
    check_prompts(stage)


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


async def edit(stage, **variables):
    client = stage.client
    copy = client.shell(f"cd {stage.project} && cp notes.txt café.txt")
    await finish(
        stage,
        reads(stage),
        Try(stage.says("\n\n", client.edit(stage.file))),
        Try(stage.says("", copy, client.shell("echo $((6 * 7))nd"))),
        **variables,
    )
    assert BEFORE.strip() in stage.prompt(1), "the file's text did not reach the model"
    assert stage.file.read_text() == (stage.project / "café.txt").read_text() == AFTER, "the edit is wrong"
    assert "42nd" in stage.prompt(3), "the second of two calls did not run"


async def mended(stage):
    await finish(stage, reads(stage), broken(stage, "malformed"), good(stage, resampled=True))
    check_calls(stage)
    assert "discarded=1" in stage.log and "error=" not in stage.log, "the gateway did not mend the call"


async def retried(stage):
    failures = [broken(stage, "malformed", resampled) for resampled in (False, True, True)]
    await finish(stage, reads(stage), *failures, good(stage))
    check_calls(stage)
    assert "discarded=3 error=502" in stage.log, "the turn did not fail"


async def cut_limit(stage):
    """A client may give up at the token limit, so the good call comes first."""
    await stage.run(good(stage), broken(stage, "limit"), Try(stage.says(DONE)))
    check_calls(stage)
    check_prompts(stage)
    assert f" {stage.client.api} length " in stage.log, "the turn was not cut"


async def cut_malformed(stage):
    await finish(stage, reads(stage), broken(stage, "malformed"), good(stage))
    check_calls(stage)
    assert "discarded=1 error=502" in stage.log, "the call was not streamed"


async def cut_failure(stage):
    await finish(stage, reads(stage), broken(stage, "failure"), good(stage))
    check_calls(stage)
    assert "error=502" in stage.log, "the turn did not fail"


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


async def tool_search(stage):
    search = "ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}
    await finish(stage, reads(stage), Try(stage.says("", search)), good(stage), ENABLE_TOOL_SEARCH="true")
    check_calls(stage)
    declared = [bool(re.search("notebook_path", stage.prompt(index))) for index in (1, 2)]
    assert declared == [False, True], "the tool was not declared where the search loaded it"


CASES = [edit, mended, retried, cut_limit, cut_malformed, cut_failure, own_settings, tool_search]
UNHELD = {cut_limit, cut_malformed, cut_failure}  # these run under --hold-calls 0


def applies(case, client):
    return case is not tool_search or client.program == "claude"
