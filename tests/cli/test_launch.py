"""`sideband launch` against a real gateway. Each agent is a stand-in that reports how it was started."""

import asyncio
import json
import signal
import socket
import sys
import tomllib

import pytest

from tests.command import run
from tests.rig import model, running

AGENTS = ["codex", "claude", "opencode"]
NAME = 'org/model "é😀" {env:HOME} \\ \x7f'
KEY = "secret-{file:key}"
HOUR_MS = 3_600_000
STAND_IN = f"""#!{sys.executable}
import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ)]))
sys.exit(7)
"""


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(model("deepseek-v4"), "name", NAME)
    async with running("deepseek-v4", engine={"context_length": 65536}, api_keys=(KEY,)) as rig:
        yield rig


@pytest.fixture
def launch(tmp_path):
    for agent in AGENTS:
        (tmp_path / agent).write_text(STAND_IN)
        (tmp_path / agent).chmod(0o755)
    (tmp_path / "home").mkdir()

    def launch(agent, url, *args, **variables):
        env = {"PATH": str(tmp_path), "HOME": str(tmp_path / "home"), "SIDEBAND_API_KEY": KEY} | variables
        return asyncio.to_thread(run, "launch", agent, "--url", url, *args, env=env)

    return launch


def started(result):
    """The agent's arguments and environment. Its exit status is the command's."""
    assert (result.returncode, result.stderr) == (7, "")
    return json.loads(result.stdout)


def refusal(result):
    assert result.returncode in (1, 2) and not result.stdout
    (line,) = result.stderr.splitlines()
    assert line.startswith("sideband: ")
    return line


async def test_codex_gets_a_provider_with_the_catalog(rig, launch):
    args, env = started(await launch("codex", rig.url + "/v1/"))
    assert set(args[::2]) == {"-c"}
    config = tomllib.loads("\n".join(args[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == (NAME, 65536)
    assert (provider["base_url"], provider["model_catalog_url"]) == (f"{rig.url}/v1", f"{rig.url}/v1/models")
    assert provider["stream_idle_timeout_ms"] > HOUR_MS
    assert env[provider["env_key"]] == KEY


async def test_claude_gets_this_gateway_and_no_other_provider(rig, launch):
    theirs = dict.fromkeys(["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_BEDROCK"], "1")
    (flag, settings), env = started(await launch("claude", rig.url, EDITOR="vi", **theirs))
    assert (env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_AUTH_TOKEN"], env["EDITOR"]) == (rig.url, KEY, "vi")
    assert env["ANTHROPIC_MODEL"] == env["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == NAME
    assert (env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], env["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == ("65536", "16384")
    assert min(int(env["API_TIMEOUT_MS"]), int(env["CLAUDE_STREAM_IDLE_TIMEOUT_MS"])) > HOUR_MS
    assert not theirs.keys() & env.keys()
    assert flag == "--settings"
    assert json.loads(settings)["env"].items() < env.items()


@pytest.mark.parametrize(("theirs", "result"), [(None, "false"), ("true", "true")])
async def test_claudes_tool_search_is_off_unless_the_user_asks(rig, launch, monkeypatch, theirs, result):
    monkeypatch.delenv("ENABLE_TOOL_SEARCH", raising=False)
    _, env = started(await launch("claude", rig.url, **{"ENABLE_TOOL_SEARCH": theirs} if theirs else {}))
    assert env["ENABLE_TOOL_SEARCH"] == result


async def test_opencode_gets_a_provider_beside_the_users_own_settings(rig, launch):
    theirs = {"share": "disabled", "model": "other/m", "provider": {"sideband": {"npm": "@ai-sdk/openai"}}}
    _, env = started(await launch("opencode", rig.url, OPENCODE_CONFIG_CONTENT=json.dumps(theirs)))
    text = env["OPENCODE_CONFIG_CONTENT"]
    assert "{env:" not in text and "{file:" not in text  # which opencode would expand
    config = json.loads(text)
    provider, options = config["provider"]["sideband"], config["provider"]["sideband"]["options"]
    assert config["model"] == config["small_model"] == f"sideband/{NAME}"
    assert provider["models"][NAME]["limit"] == {"context": 65536, "output": 16384}
    assert (options["baseURL"], options["apiKey"]) == (f"{rig.url}/v1", KEY)
    assert min(options["timeout"], options["headerTimeout"], options["chunkTimeout"]) > HOUR_MS
    assert (config["share"], provider["npm"]) == ("disabled", "@ai-sdk/openai")


@pytest.mark.parametrize("agent", AGENTS)
async def test_arguments_are_passed_on_without_the_key_and_no_file_is_written(rig, launch, agent, tmp_path):
    words = ["run", "--url", "two words", "", "--help", "--", "$HOME"]
    args, _ = started(await launch(agent, rig.url, "--api-key", KEY, "--", *words, SIDEBAND_API_KEY=""))
    assert args[-len(words) :] == words
    assert "secret" not in " ".join(args)
    assert not list((tmp_path / "home").iterdir())


async def test_the_agent_sees_only_the_first_of_the_gateways_keys(rig, launch):
    _, env = started(await launch("codex", rig.url, SIDEBAND_API_KEY=f"{KEY} second-key"))
    assert "second-key" not in json.dumps(env)


async def test_a_gateway_without_keys_needs_none(launch):
    async with running() as rig:
        _, env = started(await launch("claude", rig.url, SIDEBAND_API_KEY=""))
    assert env["ANTHROPIC_AUTH_TOKEN"] == "none"


@pytest.fixture
def nobody():
    """An address of ours at which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


async def test_loopback_goes_through_no_proxy(rig, launch, nobody):
    _, env = started(await launch("codex", rig.url, http_proxy=nobody, no_proxy="intranet"))
    assert (env["http_proxy"], env["no_proxy"], env["NO_PROXY"]) == (nobody, *["intranet,127.0.0.1"] * 2)


async def test_the_agent_does_not_inherit_pythons_ignored_signals(rig, launch, tmp_path):
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        (tmp_path / "codex").write_text(f"#!/bin/sh\nulimit -c 0\nkill -{number:d} $$\n")
        assert (await launch("codex", rig.url)).returncode == -number


@pytest.mark.parametrize(
    ("agent", "url", "variables", "says"),
    [
        ("cursor", "{gateway}", {}, "'codex', 'claude', 'opencode'"),
        ("claude", "{gateway}", {"PATH": "/nonexistent"}, "npm install -g @anthropic-ai/claude-code"),
        ("codex", "{nobody}", {}, "start `sideband serve`"),
        ("codex", "{gateway}", {"SIDEBAND_API_KEY": "secret-but-wrong"}, "needs one of its keys"),
        ("codex", "{gateway}", {"SIDEBAND_API_KEY": ""}, "needs one of its keys"),
        ("codex", "{gateway}", {"SIDEBAND_API_KEY": "secret-é"}, "printable ASCII"),
        ("codex", "{gateway}/elsewhere", {}, "answered 404"),
        ("codex", "{engine}", {}, "check --url"),
        ("codex", "127.0.0.1", {}, "--url must be"),
        ("codex", "http://127.0.0.1:port", {}, "--url must be"),
        ("codex", "{gateway}/?key=secret", {}, "--url must be"),
        ("codex", "{login}", {}, "--url must be"),
        ("opencode", "{gateway}", {"OPENCODE_CONFIG_CONTENT": "[]"}, "OPENCODE_CONFIG_CONTENT"),
    ],
)
async def test_a_mistake_is_one_line_with_no_key_in_it(rig, launch, nobody, agent, url, variables, says):
    login = rig.url.replace("//", "//me:secret@")
    url = url.format(gateway=rig.url, engine=rig.engine.url, nobody=nobody, login=login)
    line = refusal(await launch(agent, url, **variables))
    assert says in line and "secret" not in line


async def test_an_agent_that_cannot_run_is_one_line(rig, launch, tmp_path):
    (tmp_path / "codex").write_text("not a program")
    assert "cannot run" in refusal(await launch("codex", rig.url))
