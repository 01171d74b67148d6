"""`sideband doctor`."""

from typing import Annotated

import uvloop
from typer import Exit, Option

from sideband.cli import options
from sideband.server.settings import Settings

_DEFAULT = Settings()


def doctor(
    model: options.ModelArgument = None,
    engine: options.Engines = None,
    engine_key: options.EngineKey = None,
    format: options.FormatName = None,
    chat_template: options.ChatTemplate = None,
    effort_table: options.EffortTable = _DEFAULT.effort_table,
    implied_none_notice: options.ImpliedNoneNotice = _DEFAULT.implied_none_notice,
    context_length: options.ContextLength = None,
    timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="How long a replica may take, loading included.")
    ] = 600,
) -> None:
    """Check each replica and say what to change. A fault exits with status 1."""
    settings = Settings(
        model=model,
        engines=options.engine_specs(engine),
        engine_key=engine_key,
        format=format,
        chat_template=chat_template,
        effort_table=effort_table,
        implied_none_notice=implied_none_notice,
        context_length=context_length,
        store="memory",
    )
    from sideband.cli.checkup import check_deployment  # the other commands need not load it, nor Rich

    if not uvloop.run(check_deployment(settings, timeout)):
        raise Exit(1)
