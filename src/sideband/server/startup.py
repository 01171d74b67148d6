"""From settings to a running gateway, and back down."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from sideband.codec.assembler import Assembler
from sideband.codec.model import Model
from sideband.engines import make_engine
from sideband.engines.engine import Engine, EngineSetup
from sideband.errors import SetupError
from sideband.fleet import Fleet
from sideband.server.app import make_app
from sideband.server.guard import is_loopback
from sideband.server.settings import DEFAULT_MODEL, Settings
from sideband.store import make_store
from sideband.store.store import DAY, Retention
from sideband.turn.gateway import Gateway
from sideband.turn.notice import settle_notice


class Started(Struct):
    gateway: Gateway
    notice: str | None  # what was settled about the notice for an implied `none`, if the format has one
    warnings: list[str]
    url: str = ""


def load_model(settings: Settings) -> Model:
    if settings.engines and not settings.model:
        raise SetupError("with --engine, name the MODEL that it serves: a hub name or a folder")
    source = settings.model or DEFAULT_MODEL
    return Model(source, settings.name, settings.format, settings.chat_template, settings.effort_table)


def make_engines(settings: Settings, model: Model) -> list[Engine]:
    source = settings.model or DEFAULT_MODEL
    setup = EngineSetup(
        source, model.format.name, model.vocabulary, settings.context_length, settings.engine_key
    )
    return [make_engine(spec, setup) for spec in settings.engines or ["embedded="]]


@asynccontextmanager
async def start_gateway(settings: Settings, model: Model, engines: list[Engine]) -> AsyncIterator[Started]:
    async with AsyncExitStack() as stack:
        store = make_store(settings.store, Retention(response_seconds=settings.keep_responses_days * DAY))
        stack.push_async_callback(store.close)
        warnings = await store.open()
        fleet = Fleet(engines, settings.idle_timeout)
        stack.push_async_callback(fleet.close)
        info = await fleet.start()
        limits = [limit for limit in (info.context_length, settings.context_length) if limit]
        if not (context_length := min(limits, default=model.context_length)):
            raise SetupError(
                "neither the engine nor the model's files give a context length; set --context-length"
            )
        assembler = Assembler(model, info.vision)
        notice = await settle_notice(assembler, engines, settings.implied_none_notice)
        gateway = Gateway(assembler, fleet, replace(info, context_length=context_length), store)
        yield Started(gateway, notice, warnings)


@asynccontextmanager
async def serve(settings: Settings, model: Model | None = None) -> AsyncIterator[Started]:
    """Serve for as long as the context lasts. Leaving it waits for the requests in flight."""
    # The port is claimed first, since loading can take minutes. It refuses connections until then.
    with _bind(settings) as sock:
        model = model or await asyncio.to_thread(load_model, settings)
        async with start_gateway(settings, model, make_engines(settings, model)) as started:
            runner = web.AppRunner(
                make_app(started.gateway, settings),
                handler_cancellation=True,
                access_log=None,
                shutdown_timeout=settings.drain_timeout / 2,  # aiohttp waits twice
            )
            await runner.setup()
            try:
                await web.SockSite(runner, sock, backlog=4096).start()
                host, port = sock.getsockname()[:2]
                host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
                started.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
                yield started
            finally:
                await runner.cleanup()


def _bind(settings: Settings) -> socket.socket:
    if not all(key.strip() for key in settings.api_keys):
        raise SetupError("--api-key is empty")
    if not settings.api_keys and not is_loopback(settings.host):
        raise SetupError(f"--host {settings.host} can be reached from other machines, so it needs --api-key")
    sock = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind((settings.host, settings.port))
    except OSError as error:
        sock.close()
        where = f"{settings.host}:{settings.port}"
        raise SetupError(
            f"cannot listen on {where}: {error.strerror}; choose another --port or --host"
        ) from None
    return sock
