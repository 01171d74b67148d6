"""Our engine client beside aiohttp's, on paced streams. Both feed the same decoder, and nothing else runs."""

import argparse
import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import time

import aiohttp
import uvloop

from benchmarks import report
from sideband.codec.ids import Ids
from sideband.engines.engine import Job
from sideband.engines.http import Client
from sideband.engines.sglang import SglangStream
from sideband.errors import EngineError

STREAMS, TOKENS, INTERVAL = 64, 200, 0.02
REPLY = list(range(1000, 1000 + TOKENS))


class AiohttpClient:
    """The `send` of our client, written the quickest way that aiohttp has."""

    def __init__(self, url, session):
        self._url, self._session = url, session

    async def send(self, path, body, sink):
        try:
            async with self._session.post(self._url + path, data=b"".join(body)) as response:
                if response.status != 200:
                    return response.status, await response.read()
                while data := await response.content.readany():
                    if not sink.feed(data) or sink.over:
                        break
                    if backlog := sink.backlog():
                        await backlog
                return 200, b""
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise EngineError(type(error).__name__) from error


@contextlib.asynccontextmanager
async def aiohttp_client(url):
    async with aiohttp.ClientSession() as session:
        yield AiohttpClient(url, session)


@contextlib.asynccontextmanager
async def our_client(url):
    with contextlib.closing(Client(url, None)) as client:
        yield client


CLIENTS = {"Sideband": our_client, "aiohttp": aiohttp_client}


class Listener:
    def __init__(self):
        self.ids = []

    def take(self, ids, scores):
        self.ids += ids
        return True

    def backlog(self):
        return None


async def read_one(client):
    listener = Listener()
    stream = SglangStream(Job(Ids.of([1]), TOKENS, frozenset(REPLY[-1:])), listener)
    await client.send("/generate", [b"{}"], stream)
    assert listener.ids == REPLY


async def measure(connect, url):
    """This process's CPU for each token, in microseconds, the kernel's share included."""
    async with connect(url) as client:
        start = time.process_time()
        await asyncio.gather(*(read_one(client) for _ in range(STREAMS)))
        return (time.process_time() - start) / (STREAMS * TOKENS) * 1e6


@contextlib.contextmanager
def engine():
    """Yields the URL of a scripted SGLang in another process, which ends when its input does."""
    command = [sys.executable, "-m", "benchmarks.engines.http_engine", "sglang"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        port = int(process.stdout.readline())
        script = {"ids": REPLY, "texts": [" word"] * TOKENS, "interval": INTERVAL, "limit": None}
        print(json.dumps(script), file=process.stdin, flush=True)
        process.stdout.readline()
        yield f"http://127.0.0.1:{port}"


async def main():
    parser = argparse.ArgumentParser("python -m benchmarks.engine_client", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    figures = {name: [] for name in CLIENTS}
    with engine() as url:
        for round in range(rounds):
            for name in list(CLIENTS)[:: -1 if round % 2 else 1]:
                figures[name].append(await measure(CLIENTS[name], url))
    rows = [[name, statistics.median(values), min(values), max(values)] for name, values in figures.items()]
    report.table(["CPU per token, µs", "Median", "Least", "Most"], rows)
    print(f"{rounds} rounds; aiohttp {aiohttp.__version__}; {report.machine()}.")


if __name__ == "__main__":
    uvloop.run(main())
