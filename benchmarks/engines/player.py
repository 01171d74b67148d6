"""What the scripted engines share, so that every gateway gets the same tokens at the same pace.

An engine prints its port, then answers each JSON line on its input with one on its output:

    {"ids": [...], "texts": [...], "interval": 0.02, "limit": null}   the reply from now on, for requests
                                                                      with that token limit (null: any other)
    "prompt"                                                          the ids of the last request

Replies are encoded ahead, and a prompt is decoded only when asked for, so an engine adds next to nothing to
a measured time. This runs in smg's environment too, and so imports only the standard library.
"""

import asyncio
import json
import sys

BURST = 64  # the events in one write of an unpaced reply
CONTEXT = 1 << 21
PROMPT_TOKENS = 1000  # what is reported for every prompt


class Player:
    """A subclass has `events(ids, texts)`, `prompt(body)` and `connected(reader, writer)`."""

    def __init__(self):
        self.scripts = {}
        self.last_body = None

    async def play(self, body, limit, write):
        """`write` takes the bytes of one write, and whether it is the last."""
        self.last_body = body
        writes, interval = self.scripts.get(limit) or self.scripts[None]
        clock = asyncio.get_running_loop().time
        for count, data in enumerate(writes, 1):
            # Paced streams step together, as an engine's batch does.
            await asyncio.sleep(interval and interval - clock() % interval)
            await write(data, count == len(writes))

    def load(self, ids, texts, interval, limit):
        events, size = list(self.events(ids, texts)), 1 if interval else BURST
        writes = [b"".join(events[at : at + size]) for at in range(0, len(events), size)]
        self.scripts[limit] = writes, interval

    async def serve(self):
        server = await asyncio.start_server(self._connected, "127.0.0.1", 0, limit=1 << 26, backlog=1024)
        print(server.sockets[0].getsockname()[1], flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            command = json.loads(line)
            answer = self.prompt(self.last_body) if command == "prompt" else self.load(**command)
            print(json.dumps(answer), flush=True)

    async def _connected(self, reader, writer):
        try:
            await self.connected(reader, writer)
        except (ConnectionError, asyncio.IncompleteReadError):
            pass
        finally:
            writer.close()
