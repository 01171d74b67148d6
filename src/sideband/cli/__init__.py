"""The `sideband` command."""

import sys

import typer

from sideband.cli.doctor import doctor
from sideband.cli.launch import launch
from sideband.cli.render import render
from sideband.cli.serve import serve
from sideband.errors import ApiError, SetupError

app = typer.Typer(
    help="A token-exact gateway between agents and self-hosted open models.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in serve, render, doctor, launch:
    # Every option is also an environment variable, such as SIDEBAND_PORT.
    app.command(context_settings={"auto_envvar_prefix": "SIDEBAND"})(command)


def main() -> None:
    """Whatever a user can put right is one line, not a traceback."""
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="sideband", standalone_mode=False))
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except ApiError as error:
        _fail(
            f"{error.param}: {error}" if error.param and error.param not in error.message else str(error), 1
        )
    except SetupError as error:
        _fail(str(error), 1)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)


def _fail(message: str, status: int) -> None:
    print("sideband:", " ".join(message.split()), file=sys.stderr)
    sys.exit(status)
