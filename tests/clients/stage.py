"""One real client, `sideband launch`, `sideband serve` and a scripted model, put together."""

import asyncio
import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests import families
from tests.clients.clients import BEFORE
from tests.rig import encode, says, spell
from tests.scripted.engine import Cut, Request, until

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".cache" / "clients"
KEY = "dummy-key"
ENVIRONMENT = {
    "PATH": f"{FOLDER / 'node_modules/.bin'}:{Path(shutil.which('node') or '.').parent}:{os.defpath}",
    "LANG": "C.UTF-8",
    "SIDEBAND_API_KEY": f"{KEY} another-key",
    "DO_NOT_TRACK": "1",
    "DISABLE_TELEMETRY": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
}
SECONDS = 120  # for one run of a client
SIDEBAND = [sys.executable, "-m", "sideband"]


@contextlib.asynccontextmanager
async def process(command, log, **options):
    """Runs in a process group of its own, which ends with the block."""
    with log.open("ab") as output:
        child = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0, **options
        )
    try:
        yield child
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        await child.wait()


@dataclass
class Gateway:
    url: str
    model: str
    log: Path


@contextlib.asynccontextmanager
async def serving(family, engine, log, *options):
    name = f'open/{family} "é" {{env:HOME}}'  # which each client's settings must quote
    model = [families.folder(family), "--name", name, "--engine", engine.spec]
    command = [*SIDEBAND, "serve", *model, "--port", "0", "--store", "memory", *options]
    async with process(command, log, env={"SIDEBAND_API_KEY": KEY}) as child:
        await until(lambda: "curl" in log.read_text() or child.returncode is not None, 120)
        assert child.returncode is None, log.read_text()
        yield Gateway(re.search(r"serving at (\S+)", log.read_text())[1], name, log)


@dataclass
class Try:
    """One answer of the engine to the main loop."""

    text: str
    ending: str = "whole"  # or "malformed", "limit", "failure"
    request: Request | None = None


class Stage:
    def __init__(self, client, family, engine, gateway, folder, project):
        self.client, self.family, self.gateway, self.project = client, family, gateway, project
        self.folder, self.home, self.file = folder, folder / "home", project / "notes.txt"
        self.tries, self._coming, self._start, self._odd = [], [], 0, random.Random(0)
        self._log_start = gateway.log.stat().st_size
        engine.script = self._script
        self.home.mkdir(parents=True)
        self.write_home(client.files())
        self.file.write_text(BEFORE)
        subprocess.run(["git", "init", "--quiet", project], check=True)

    def write_home(self, files):
        for name, text in files.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(text)

    def says(self, text, *calls):
        return says(self.family, text, *calls, reasoning="\nLet me think.  \n\n")

    async def run(self, *tries, resume=False, launch=True, **variables):
        """Give the client a task, to which the model answers with `tries`. Returns what it printed."""
        self._coming = list(tries)
        task = self.client.arguments("Change alpha to omega in notes.txt.", resume)
        launcher = [*SIDEBAND, "launch", self.client.program, "--url", self.gateway.url, "--"]
        command = [*launcher, *task] if launch else [self.client.program, *task]
        environment = ENVIRONMENT | {"HOME": str(self.home), "PWD": str(self.project)} | variables
        log = self.folder / "client.log"
        log.unlink(missing_ok=True)
        async with (
            process(command, log, env=environment, cwd=self.project) as child,
            asyncio.timeout(SECONDS),
        ):
            await child.wait()
        return log.read_text()

    @property
    def log(self):
        """What the gateway logged during this case."""
        return self.gateway.log.read_bytes()[self._log_start :].decode()

    def prompt(self, index):
        return spell(self.family, self.tries[index].request.prompt)

    def _script(self, request):
        prompt = spell(self.family, request.prompt)
        if self.client.tool_text not in prompt or not self._coming:
            return encode(self.family, says(self.family, "An aside."))
        attempt = self._coming.pop(0)
        attempt.request = request
        self.tries.append(attempt)
        (self.folder / f"prompt-{len(self.tries)}.txt").write_text(prompt)
        # The gateway resamples from within the last try. Any other prompt starts a new one.
        forced = spell(self.family, request.prompt[self._start :])
        if not (forced and attempt.text.startswith(forced)):
            self._start, forced = len(request.prompt), ""
        ids = encode(self.family, attempt.text[len(forced) :], self._odd)
        if attempt.ending == "whole":
            return ids
        if attempt.ending == "limit":
            request.max_tokens = len(ids)
        # The pause gives a client time to act on what it has been sent.
        return [*ids[:-1], 0.5, Cut() if attempt.ending == "failure" else ids[-1]]
