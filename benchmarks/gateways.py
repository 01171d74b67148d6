"""Gateways and their engines as processes on loopback, and what the kernel says that they use."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks import material
from benchmarks.agents import Answer
from benchmarks.material import WrongReply
from tests import families

ROOT = Path(__file__).parent.parent
CACHE = ROOT / ".cache"
SMG_VERSION = "1.13.0"
SMG_PACKAGES = [f"smg=={SMG_VERSION}", "smg-grpc-proto==0.4.28", "h2>=4,<5"]
SMG_TUNED = (
    "--tokenizer-cache-enable-l0 --tokenizer-cache-enable-l1 --tokenizer-cache-l1-max-memory 1073741824 "
    "--log-level error --policy round_robin --disable-retries --disable-load-monitoring "
    "--history-backend none"
)
SMG_PARSERS = {
    "tuned": "--tool-call-parser deepseek_v4 --reasoning-parser deepseek_v4",
    "Symphony": "--parser symphony --reasoning-parser deepseek_v4.1",
}


class Gateway:
    """A subclass has a `name`, `engine_command()`, and `command(engine_port, port)` with its `variables`."""

    family = "deepseek-v4"
    respell = str

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            CACHE.mkdir(exist_ok=True)
            # Not in the system's temporary folder, which may be held in memory.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=CACHE, prefix="bench-")))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._engine = stack.enter_context(running(self.engine_command(), **pipes))
            command = self.command(int(self._engine.stdout.readline()), port := free_port())
            kept = {name: value for name, value in os.environ.items() if not name.startswith("SIDEBAND_")}
            environment = kept | self.variables | {"XDG_STATE_HOME": str(self.folder)}
            log = stack.enter_context((self.folder / "log").open("w"))
            self.launched = time.perf_counter()
            self.process = stack.enter_context(running(command, env=environment, stdout=log, stderr=log))
            client = aiohttp.ClientSession(f"http://127.0.0.1:{port}", read_bufsize=1 << 22)
            self._session = await stack.enter_async_context(client)
            await self._wait_until_ready()
            self.ready_seconds = time.perf_counter() - self.launched
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *error):
        await self._stack.aclose()

    def will_say(self, turn, interval=0, limit=None):
        """Returns the number of tokens."""
        ids, texts = material.script(self.family, turn, self.respell)
        self._tell({"ids": ids, "texts": texts, "interval": interval, "limit": limit})
        return len(ids)

    def last_prompt(self):
        return self._tell("prompt")

    async def post(self, path, body, **headers):
        """Only gathers bytes; they are read once the clocks have stopped."""
        headers["Content-Type"] = "application/json"
        pieces, arrivals, size, start = [], [], 0, time.perf_counter()
        async with self._session.post(path, data=aiohttp.BytesPayload(body), headers=headers) as response:
            async for piece in response.content.iter_any():
                pieces.append(piece)
                arrivals.append((time.perf_counter() - start, size := size + len(piece)))
        if response.status != 200:
            raise WrongReply(f"{self.name} answered {response.status}: {b''.join(pieces)[:400]!r}")
        return Answer(b"".join(pieces), arrivals, response.headers.get("sideband-prefix"))

    async def cpu_seconds(self):
        """User and system time of every thread, once the work that follows a reply is done."""
        await asyncio.sleep(0.02)
        # What clock_getcpuclockid(3) returns on Linux.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in family_of(self.process.pid))

    def megabytes(self, field="VmRSS"):
        pages = [Path(f"/proc/{pid}/status").read_text() for pid in family_of(self.process.pid)]
        return sum(int(re.search(rf"{field}:\s*(\d+)", page)[1]) for page in pages) * 1024 / 1e6

    def forget_peak(self):
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    @contextlib.contextmanager
    def profiled(self, output):
        """py-spy samples the gateway meanwhile: a flame graph for `.svg`, else collapsed stacks."""
        spy = shutil.which("py-spy", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        if not spy:
            sys.exit("--profile needs py-spy: pip install py-spy")
        format = "flamegraph" if output.suffix == ".svg" else "raw"
        options = f"record --nonblocking --rate 500 --format {format} --pid {self.process.pid} --output"
        with running([spy, *options.split(), output.resolve()], signal.SIGINT, stdout=sys.stderr):
            time.sleep(0.5)
            yield

    def _tell(self, command):
        self._engine.stdin.write(json.dumps(command).encode() + b"\n")
        self._engine.stdin.flush()
        return json.loads(self._engine.stdout.readline())

    async def _wait_until_ready(self):
        while self.process.poll() is None and time.perf_counter() - self.launched < 600:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                async with self._session.get(self.ready_path) as response:
                    if response.status == 200:
                        return
            await asyncio.sleep(0.02)
        raise RuntimeError(f"{self.name} did not start:\n{(self.folder / 'log').read_text()[-2000:]}")


class Sideband(Gateway):
    name, ready_path = "Sideband", "/health"
    variables = {}  # noqa: RUF012

    def __init__(self, family=Gateway.family, engine="sglang", options=()):
        self.family, self.engine, self.options = family, engine, options

    def engine_command(self):
        return [sys.executable, "-m", "benchmarks.engines.http_engine", self.engine]

    def command(self, engine_port, port):
        engine = f"{self.engine.removesuffix('-cumulative')}=http://127.0.0.1:{engine_port}"
        serve = [sys.executable, "-m", "sideband", "serve", families.folder(self.family)]
        return [*serve, "--engine", engine, "--port", str(port), *self.options]


class Smg(Gateway):
    ready_path = "/readiness"
    variables = {"TOKIO_WORKER_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # noqa: RUF012

    def __init__(self, parser):
        self.name, self.parser, self.python = f"smg {parser}", parser, install_smg()

    def respell(self, text):
        """Symphony reads calls only as V4.1 spells them."""
        if self.parser != "Symphony":
            return text
        return text.replace("«｜DSML｜»tool_calls", "«｜DSML｜»calls").replace("«｜DSML｜»", "«｜DSML｜» ")

    def engine_command(self):
        self.model = shutil.copytree(families.folder(self.family), self.folder / "model")
        config = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "eos_token_id": 1}
        (self.model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 20}))
        return [self.python, "-m", "benchmarks.engines.grpc_engine", self.model]

    def command(self, engine_port, port):
        options = (
            f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()} "
            f"--worker-urls grpc://127.0.0.1:{engine_port} {SMG_TUNED} {SMG_PARSERS[self.parser]}"
        )
        return [self.python, "-m", "smg.launch_router", "--model-path", self.model, *options.split()]


def install_smg():
    """Returns the Python of smg's own environment."""
    folder = CACHE / f"smg-{SMG_VERSION}"
    python, done = folder / "bin/python", folder / ".installed"
    if not done.exists():
        print(f"Installing smg {SMG_VERSION} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *SMG_PACKAGES], check=True)
        done.touch()
    return python


@contextlib.contextmanager
def running(command, stop=signal.SIGKILL, **options):
    with subprocess.Popen(command, cwd=ROOT, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def family_of(pid):
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended
            for child in children.read_text().split():
                yield from family_of(int(child))
