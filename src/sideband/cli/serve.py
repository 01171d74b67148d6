"""`sideband serve`."""

import asyncio
import gc
import json
import logging
import resource
import signal
import sys
from contextlib import suppress
from typing import Annotated

import uvloop
from typer import Option

from sideband.cli import options
from sideband.server import startup
from sideband.server.settings import Settings

log = logging.getLogger("sideband")
_DEFAULT = Settings()


def serve(
    model: options.ModelArgument = None,
    engine: options.Engines = None,
    host: Annotated[str, Option(help="Any address but loopback needs --api-key.")] = _DEFAULT.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = _DEFAULT.port,
    api_key: Annotated[
        list[str] | None, Option(metavar="KEY", help="A key that clients must send. Repeat it for more.")
    ] = None,
    engine_key: options.EngineKey = None,
    name: Annotated[str | None, Option(show_default="MODEL", help="The model's name in replies.")] = None,
    format: options.FormatName = None,
    chat_template: options.ChatTemplate = None,
    effort_table: options.EffortTable = _DEFAULT.effort_table,
    implied_none_notice: options.ImpliedNoneNotice = _DEFAULT.implied_none_notice,
    context_length: options.ContextLength = None,
    store: Annotated[
        str | None,
        Option(
            show_default="SQLite in your state folder", help="memory, sqlite:///PATH or redis://HOST:PORT."
        ),
    ] = None,
    keep_responses_days: Annotated[
        float, Option(min=0.001, max=36500, help="How long stored responses are kept.")
    ] = _DEFAULT.keep_responses_days,
    inspector: Annotated[bool, Option(help="Show recent turns at /.")] = _DEFAULT.inspector,
    hold_calls: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long a call is held before its arguments stream.")
    ] = _DEFAULT.hold_calls,
    heartbeat: Annotated[
        float, Option(min=0.01, metavar="SECONDS", help="The longest silence in a stream.")
    ] = _DEFAULT.heartbeat,
    idle_timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="How long an engine may stall after its first token.")
    ] = _DEFAULT.idle_timeout,
    drain_timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="How long SIGTERM waits for requests in flight.")
    ] = _DEFAULT.drain_timeout,
    max_requests: Annotated[
        int, Option(min=1, help="Requests in flight before 429.")
    ] = _DEFAULT.max_requests,
    max_body_mib: Annotated[int, Option(min=1, help="The largest request body.")] = _DEFAULT.max_body_mib,
) -> None:
    """Serve a model through the Chat Completions, Responses and Messages APIs."""
    given = {key: value for key, value in locals().items() if key in Settings.__struct_fields__}
    settings = Settings(**given, engines=options.engine_specs(engine), api_keys=tuple(api_key or ()))
    _set_up_log()
    uvloop.run(_serve(settings))


def _set_up_log() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    # The logging HOWTO's way to gather nothing that the format leaves out.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None


async def _serve(settings: Settings) -> None:
    loop, stop, task = asyncio.get_running_loop(), asyncio.Event(), asyncio.current_task()
    assert task
    ready = False

    def on_signal() -> None:
        if stop.is_set() or not ready:
            task.cancel()
        stop.set()

    for number in signal.SIGINT, signal.SIGTERM:
        loop.add_signal_handler(number, on_signal)
    with suppress(asyncio.CancelledError):
        async with startup.serve(settings) as started:
            _tune_process()
            print(_banner(started, settings), flush=True)
            for warning in started.warnings:
                log.warning(warning)
            ready = True
            await stop.wait()
            log.info("Finishing the requests in flight; signal again to stop at once.")


def _tune_process() -> None:
    # Each stream holds two sockets, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if hard < 0 else hard, hard))
    # While a thread renders a long prompt, the event loop waits this long for the GIL after each system call.
    # The wait starts over whenever that thread lets go for an instant, so a longer one may never run out.
    sys.setswitchinterval(0.000005)
    # What is loaded now stays, so collections need not walk it again.
    gc.freeze()
    gc.set_threshold(20_000)


def _banner(started: startup.Started, settings: Settings) -> str:
    gateway = started.gateway
    rows = [
        ("model", gateway.model.name),
        ("format", gateway.model.format.name),
        *[("engine", replica.label) for replica in gateway.fleet.replicas],
        ("context", f"{gateway.context_length} tokens"),
        ("store", gateway.store.label),
        *([("notice", f"for an implied tool_choice none: {started.notice}")] if started.notice else []),
        *([("inspector", started.url + "/")] if settings.inspector else []),
    ]
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": "Hello!"}]})
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_keys else ""
    return "\n".join(
        [
            f"Sideband is serving at {started.url}",
            *[f"  {name:<10} {value}" for name, value in rows],
            "",
            f"curl {started.url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\",
            f"  -d '{body}'",
            "",
        ]
    )
