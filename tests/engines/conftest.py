import os
import socket
import subprocess
import time
import urllib.request

import pytest

from tests.engines.gguf_file import smollm_gguf


@pytest.fixture(scope="session")
def llama_server_url(tmp_path_factory):
    """A real llama-server with SmolLM2, one slot and a context of 1,024 tokens."""
    program = os.environ.get("SIDEBAND_TEST_LLAMA_SERVER")
    if not program:
        pytest.skip("needs SIDEBAND_TEST_LLAMA_SERVER")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -c 1024 -np 1 -t 1 --cache-ram 0 --offline --no-ui"
    log = tmp_path_factory.mktemp("llama-server") / "log"
    command = [program, "-m", smollm_gguf(), *options.split()]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while not _answers(f"http://127.0.0.1:{port}/health"):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _answers(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()
    except OSError:
        return False
    return True
