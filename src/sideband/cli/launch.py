"""`sideband launch`: point an agent at a running gateway, through its environment and arguments alone."""

import json
import os
import shutil
import signal
from collections.abc import Callable
from http.client import HTTPException
from typing import Annotated, Any, Literal
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import msgspec
from msgspec import Meta, Struct
from typer import Argument, Option

from sideband.errors import SetupError
from sideband.server.guard import is_loopback
from sideband.server.settings import Settings

# A prefill can take hours on a small machine. The gateway notices a dead engine, so the agent need not.
_PATIENCE_MS = 24 * 3600 * 1000
_URL = f"http://{Settings().host}:{Settings().port}"

Environment = dict[str, str]


class _Model(Struct):
    id: str
    max_input_tokens: int
    input_modalities: list[str]

    @property
    def output_limit(self) -> int:
        """Agents set this much of the context aside, and compact their history when the rest is full."""
        return max(1, min(32_000, self.max_input_tokens // 4))


class _Listing(Struct):
    data: Annotated[list[_Model], Meta(min_length=1)]


def launch(
    agent: Annotated[Literal["codex", "claude", "opencode"], Argument(help="The agent to start.")],
    args: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS]", help="The agent's own arguments.")
    ] = None,
    url: Annotated[str, Option("--url", metavar="URL", help="The gateway's address.")] = _URL,
    api_key: Annotated[
        list[str] | None, Option(metavar="KEY", help="The gateway's key. Of several, the first is used.")
    ] = None,
) -> None:
    """Start Codex, Claude Code or opencode against a running gateway."""
    package, configure = _AGENTS[agent]
    program = shutil.which(agent)
    if program is None:
        raise SetupError(f"{agent} is not on PATH; install it with `npm install -g {package}`")
    url = url.rstrip("/").removesuffix("/v1")
    # Without some key, an agent asks for its vendor's, or sends it.
    key = api_key[0] if api_key and api_key[0] else "none"
    _bypass_proxies(_host(url))
    environment = dict(os.environ, SIDEBAND_API_KEY=key)
    settings = configure(url, key, _ask_model(url, key), environment)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and the agent would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, [agent, *settings, *(args or ())], environment)
    except OSError as error:
        raise SetupError(f"cannot run {program}: {error.strerror}") from None


def _host(url: str) -> str:
    try:
        parts = urlsplit(url)
        # A login or a query may hold a secret, and the address goes into arguments and errors.
        plain = not ("@" in parts.netloc or "?" in url or "#" in url)
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    except ValueError:
        pass
    raise SetupError(f"--url must be an address such as {_URL}")


def _bypass_proxies(host: str) -> None:
    """A proxy cannot reach this machine's loopback, and must not see what was meant for it."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if is_loopback(host) and exempt != "*":
        hosts = [exempt, host, f"[{host}]" if ":" in host else None]
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, hosts))))


def _ask_model(url: str, key: str) -> _Model:
    if not (key.isascii() and key.isprintable()):
        raise SetupError("the API key must be printable ASCII")
    request = Request(f"{url}/v1/models")
    request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urlopen(request, timeout=10) as response:
            return msgspec.json.decode(response.read(), type=_Listing).data[0]
    except HTTPError as error:
        if error.code == 401:
            raise SetupError(f"{url} needs one of its keys in --api-key or SIDEBAND_API_KEY") from None
        raise SetupError(f"{url}/v1/models answered {error.code} {error.reason}; check --url") from None
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise SetupError(f"cannot reach {url} ({reason}); start `sideband serve`, or set --url") from None
    except (ValueError, HTTPException):
        raise SetupError(f"{url} is not a Sideband gateway; check --url") from None


# Each of these changes the environment, and gives the arguments that go before the user's.
# Anyone on the machine can read arguments, so the key is never among them.


def _codex(url: str, key: str, model: _Model, environment: Environment) -> list[str]:
    provider = {
        "name": "Sideband",
        "base_url": f"{url}/v1",
        "wire_api": "responses",
        "env_key": "SIDEBAND_API_KEY",
        "model_catalog_url": f"{url}/v1/models",  # without it, Codex offers no apply_patch
        "stream_idle_timeout_ms": _PATIENCE_MS,
    }
    settings = {
        "model_provider": "sideband",
        **{f"model_providers.sideband.{name}": value for name, value in provider.items()},
        "model": model.id,
        "model_context_window": model.max_input_tokens,
    }
    return [part for name, value in settings.items() for part in ("-c", f"{name}={_toml(value)}")]


def _toml(value: object) -> str:
    """TOML reads JSON's strings and numbers, but for surrogate escapes and a bare DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _claude(url: str, key: str, model: _Model, environment: Environment) -> list[str]:
    for name in list(environment):
        if name.startswith(("ANTHROPIC_", "CLAUDE_CODE_OAUTH_")) or name in _CLAUDE_PROVIDERS:
            del environment[name]
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    timeouts = ["API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS"]
    variables = {
        "ANTHROPIC_BASE_URL": url,
        **dict.fromkeys(["ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"], model.id),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model.max_input_tokens),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(model.output_limit),
        **dict.fromkeys(timeouts, str(_PATIENCE_MS)),
        "API_FORCE_IDLE_TIMEOUT": "0",  # a request that is not streamed has no heartbeats
    }
    # The `env` of a user's settings.json outranks the environment. The marker makes Claude Code ignore
    # the providers and keys there, and `--settings` outranks the rest.
    environment |= variables | {"ANTHROPIC_AUTH_TOKEN": key, "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1"}
    # Most formats declare tools only at the top, so each one that a search loads would cost the whole cache.
    environment.setdefault("ENABLE_TOOL_SEARCH", "false")
    # Auto mode relies on a check that only Anthropic's servers make. Without it, Claude Code asks the user.
    return ["--settings", json.dumps({"env": variables, "disableAutoMode": "disable"})]


_CLAUDE_PROVIDERS = {
    f"CLAUDE_CODE_USE_{name}"
    for name in (
        "BEDROCK",
        "VERTEX",
        "FOUNDRY",
        "MANTLE",
        "GATEWAY",
        "ANTHROPIC_AWS",
        "ANTHROPIC_GOOGLE_CLOUD",
    )
}


def _opencode(url: str, key: str, model: _Model, environment: Environment) -> list[str]:
    entry = {
        "limit": {"context": model.max_input_tokens, "output": model.output_limit},
        "modalities": {"input": model.input_modalities, "output": ["text"]},
    }
    timeouts = dict.fromkeys(("timeout", "headerTimeout", "chunkTimeout"), _PATIENCE_MS)
    options = {"baseURL": f"{url}/v1", "apiKey": key, **timeouts}
    chosen = f"sideband/{model.id}"
    agents = "build", "plan", "general", "explore", "title", "summary", "compaction"
    config = {
        # `npm` is left to the user's own file, where it picks the API. The default is Chat Completions.
        "provider": {"sideband": {"name": "Sideband", "options": options, "models": {model.id: entry}}},
        "enabled_providers": ["sideband"],
        "model": chosen,
        "small_model": chosen,
        "agent": {name: {"model": chosen} for name in agents},
    }
    try:
        theirs = msgspec.json.decode(environment.get("OPENCODE_CONFIG_CONTENT") or "{}", type=dict)
    except ValueError:
        raise SetupError("OPENCODE_CONFIG_CONTENT must be a plain JSON object, or unset") from None
    text = json.dumps(_merged(theirs, config))
    # opencode expands {env:NAME} and {file:PATH} anywhere in the text, before it parses that.
    for value in json.dumps(model.id)[1:-1], json.dumps(key)[1:-1]:
        text = text.replace(value, value.replace("{env:", "\\u007benv:").replace("{file:", "\\u007bfile:"))
    environment["OPENCODE_CONFIG_CONTENT"] = text
    return []


def _merged(theirs: Any, ours: Any) -> Any:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs | {name: _merged(theirs.get(name), value) for name, value in ours.items()}
    return ours


# Each agent's npm package, and what configures it.
_AGENTS: dict[str, tuple[str, Callable[[str, str, _Model, Environment], list[str]]]] = {
    "codex": ("@openai/codex", _codex),
    "claude": ("@anthropic-ai/claude-code", _claude),
    "opencode": ("opencode-ai", _opencode),
}
