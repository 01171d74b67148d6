import asyncio
import contextlib
import signal
import socket
import subprocess

import aiohttp
import pytest

from tests import families
from tests.command import run, serving
from tests.rig import HELLO, encode, says, scripted
from tests.scripted.engine import until

FAMILY = "deepseek-v4"


@contextlib.asynccontextmanager
async def gateway_process(*args, env=None):
    """Started from a thread, since the scripted engine that it waits for runs on this loop."""
    with contextlib.ExitStack() as stack:
        yield await asyncio.to_thread(stack.enter_context, serving(*args, env=env))


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["--prot", "1"], "--prot"),
        (["--port", "high"], "--port"),
        (["--hold-calls", "-1"], "--hold-calls"),
        (["--host", "0.0.0.0"], "--api-key"),
        (["./no-such-folder"], "no model folder"),
        (["--engine", "sglang=http://127.0.0.1:{free}"], "MODEL"),
        (["{model}", "--engine", "tgi=http://127.0.0.1:{free}"], "KIND"),
        (["{model}", "--engine", "sglang=http://127.0.0.1:{free}"], "127.0.0.1"),
        (["{model}", "--port", "{busy}"], "--port"),
        (["{model}", "--format", "glm"], "<tool_call>"),
        (["{model}", "--store", "mysql://x"], "--store"),
        (["{model}"], "--engine"),
        (["{empty}"], "tokenizer"),
    ],
)
def test_a_mistake_is_one_line(args, says, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        names = {
            "busy": busy.getsockname()[1],
            "free": free.getsockname()[1],
            "model": families.folder(FAMILY),
            "empty": tmp_path,
        }
        result = run(
            "serve",
            *[arg.format(**names) for arg in args],
            env={"SIDEBAND_STORE": "memory", "SIDEBAND_PORT": "0"},
        )
    assert result.returncode in (1, 2)
    (line,) = result.stderr.splitlines()
    assert line.startswith("sideband: ")
    assert says in line


async def test_the_banners_request_works_and_sigterm_drains():
    gate = asyncio.Event()
    async with scripted(FAMILY, context_length=9000) as one, scripted(FAMILY) as other:
        env = {
            "SIDEBAND_MODEL": str(families.folder(FAMILY)),
            "SIDEBAND_ENGINE": f"{one.spec} {other.spec}",
            "SIDEBAND_NAME": "mine",
        }
        one.script = other.script = lambda request: [gate, *encode(FAMILY, says(FAMILY, "Drained."))]
        async with gateway_process(env=env) as process:
            for fact in "mine", FAMILY, one.spec, other.spec, "9000 tokens":
                assert fact in process.banner
            curl = await asyncio.create_subprocess_shell(
                process.banner[process.banner.index("curl") :], stdout=subprocess.PIPE
            )
            await until(lambda: one.running or other.running)
            process.send_signal(signal.SIGTERM)
            await asyncio.sleep(0.2)
            gate.set()
            assert b'"content":"Drained."' in (await curl.communicate())[0]
            assert await asyncio.to_thread(process.wait) == 0


async def test_a_stored_response_survives_a_killed_gateway(tmp_path):
    async with scripted(FAMILY) as engine, aiohttp.ClientSession() as session:
        engine.reply(*encode(FAMILY, says(FAMILY, "Kept.")))
        args = families.folder(FAMILY), "--engine", engine.spec
        env = {"XDG_STATE_HOME": str(tmp_path)}
        async with gateway_process(*args, env=env) as process:
            response = await (
                await session.post(process.url + "/v1/responses", json={"model": "any", "input": HELLO})
            ).json()
        async with gateway_process(*args, env=env) as process:
            assert (
                await (await session.get(f"{process.url}/v1/responses/{response['id']}")).json() == response
            )
    assert {file.stat().st_mode & 0o077 for file in (tmp_path / "sideband").iterdir()} == {0}
