"""What replay saves on real Granite: the tokens prefilled, and the time to the first, in a loop's next turn.

Records never cross API keys, so a turn that comes back under another key is plainly rendered again.
"""

import json
import statistics
import time

from openai import OpenAI

from benchmarks import report
from tests import command, rig

TOOLS = [rig.tool("write_file", path=rig.STRING, content=rig.STRING)]
TASKS = [
    "Write a Python function that checks whether a number is prime to prime.py.",
    "Write a Python class for a stack with push, pop and peek to stack.py.",
    "Write a poem of eight lines about the sea to sea.txt.",
    "Write a Python function that sorts a list by insertion to sort.py.",
]
ASK = {"model": "any", "tools": TOOLS, "temperature": 0}


def next_turn(url, task, key):
    """Returns the tokens of the second prompt, those that were prefilled, and seconds to the first token."""
    client = OpenAI(base_url=url + "/v1", api_key="first")
    messages = [{"role": "user", "content": task}]
    reply = client.chat.completions.create(messages=messages, max_tokens=600, tool_choice="required", **ASK)
    turn = reply.choices[0].message
    for call in turn.tool_calls:  # printed anew, as a JavaScript client does
        call.function.arguments = json.dumps(json.loads(call.function.arguments), separators=(",", ":"))
    messages += [turn, *[{"role": "tool", "tool_call_id": c.id, "content": "Done."} for c in turn.tool_calls]]
    start = time.perf_counter()
    usage = (
        client.with_options(api_key=key).chat.completions.create(messages=messages, max_tokens=1, **ASK).usage
    )
    seconds = time.perf_counter() - start
    return usage.prompt_tokens, usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens, seconds


def main():
    rows = []
    for name, key in ("Replay", "first"), ("Plain re-rendering", "second"):
        with command.serving("--api-key", "first", "--api-key", "second") as gateway:
            turns = [next_turn(gateway.url, task, key) for task in TASKS]
        rows.append([name, *map(statistics.mean, zip(*turns, strict=True))])
    report.table(["", "Prompt tokens", "Prefilled", "Time to first token, s"], rows)
    print(f"Means of {len(TASKS)} loops; {report.machine()}.")


if __name__ == "__main__":
    main()
