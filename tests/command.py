"""The `sideband` command, run as a user runs it."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile

COMMAND = [sys.executable, "-m", "sideband"]


def run(*args, env=None, input=None):
    return subprocess.run(
        [*COMMAND, *map(str, args)],
        env=os.environ | (env or {}),
        input=input,
        capture_output=True,
        text=True,
        timeout=300,
    )


@contextlib.contextmanager
def serving(*args, env=None, stderr=None):
    """Yields the process once it serves, with its `url` and `banner`. Its state folder is a temporary one."""
    with tempfile.TemporaryDirectory() as state:
        env = os.environ | {"XDG_STATE_HOME": state, "SIDEBAND_PORT": "0"} | (env or {})
        with subprocess.Popen(
            [*COMMAND, "serve", *map(str, args)], env=env, stdout=subprocess.PIPE, stderr=stderr, text=True
        ) as process:
            try:
                process.banner = ""
                while " -d '" not in process.banner:
                    line = process.stdout.readline()
                    assert line, "the gateway did not start"
                    process.banner += line
                process.url = re.search(r"http://\S+", process.banner)[0]
                yield process
            finally:
                process.kill()
