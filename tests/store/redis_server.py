"""A real Redis or Valkey on loopback, for tests and benchmarks."""

import shutil
import socket
import subprocess
import time

import pytest

PROGRAM = shutil.which("redis-server") or shutil.which("valkey-server")
DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


class RedisServer:
    """Use as a context manager. It keeps its port, and its data in `folder`, across restarts."""

    def __init__(self, folder, options=DURABLE):
        if not PROGRAM:
            pytest.skip("needs redis-server or valkey-server on PATH")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self._command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._command += ["--dir", str(folder), *options]
        self.process = None

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while not self._answers():
            assert self.process.poll() is None, "the server did not start"
            time.sleep(0.01)

    def stop(self):
        """Without warning, as in a crash."""
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def _answers(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(100).startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
