"""The doctor's round: each replica behind a gateway of its own, so that none hides another, then all."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sideband.cli.checkup import engine_checks
from sideband.cli.checkup.findings import Chart, Finding, show_chart, show_heading, show_verdict
from sideband.cli.checkup.prompts import compare_prompts
from sideband.cli.checkup.round_trip import round_trip
from sideband.codec.model import Model
from sideband.engines.engine import Engine
from sideband.errors import ApiError, ServerError, SetupError
from sideband.server.settings import Settings
from sideband.server.startup import load_model, make_engines, start_gateway


async def check_deployment(settings: Settings, seconds: float) -> bool:
    """Prints each replica's findings as soon as it has them all. False if any is a fault."""
    model = load_model(settings)
    engines = make_engines(settings, model)
    show_heading(model)
    visits = [asyncio.create_task(_replica(settings, model, engine, seconds)) for engine in engines]
    for visit in asyncio.as_completed(visits):
        show_chart(await visit)
    charts = [visit.result() for visit in visits]
    if sum([chart.started for chart in charts]) > 1:
        fresh = zip(make_engines(settings, model), charts, strict=True)
        charts.append(await _fleet(settings, model, [e for e, chart in fresh if chart.started], seconds))
        show_chart(charts[-1])
    return show_verdict(charts)


async def _replica(settings: Settings, model: Model, engine: Engine, seconds: float) -> Chart:
    chart = Chart(engine.label)
    async with _starting(chart, seconds), start_gateway(settings, model, [engine]) as started:
        gateway, chart.started = started.gateway, True
        chart.findings.append(await engine_checks.answers(gateway, engine))
        if started.notice:
            chart.findings.append(
                Finding("ok", "notice", f"for an implied tool_choice none: {started.notice}")
            )
        checks = {
            "tokenizer": engine_checks.tokenizer(gateway, engine),
            "context": engine_checks.context(gateway, engine, settings.context_length),
            "round trip": round_trip(gateway, engine),
            "streaming": engine_checks.streaming(gateway, engine),
            "prompts": compare_prompts(gateway, engine),
        }
        for name, findings in checks.items():
            chart.checking = name
            try:
                async for finding in findings:
                    chart.findings.append(finding)
            except ApiError as error:
                chart.findings.append(Finding("fault", name, _cause(error), "Look in the engine's log."))
            if chart.findings[-1].final:
                break
    return chart


async def _fleet(settings: Settings, model: Model, engines: list[Engine], seconds: float) -> Chart:
    """Starts them as `sideband serve` does, which refuses replicas that disagree."""
    chart = Chart("The replicas together", checking="agreement")
    async with _starting(chart, seconds), start_gateway(settings, model, engines) as started:
        chart.findings += engine_checks.agreement(started.gateway)
    return chart


@asynccontextmanager
async def _starting(chart: Chart, seconds: float) -> AsyncIterator[None]:
    """Turns what ends a chart's checks into its last finding."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        fix = "If the engine is loading or busy, wait for it or raise --timeout."
        chart.findings.append(Finding("fault", chart.checking, f"not done in {seconds:g} seconds", fix))
    except (SetupError, ApiError) as error:
        fix = "sideband serve will not start until this is put right."
        chart.findings.append(Finding("fault", chart.checking, _cause(error), fix))


def _cause(error: Exception) -> str:
    return error.cause if isinstance(error, ServerError) else str(error)
