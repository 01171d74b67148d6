"""Prompts as colibri's engines take them: defused text, and Kimi K3's records."""

import random
import re

import pytest

from sideband.codec.ids import Ids
from sideband.engines.colibri.defuse import Defuser, Restorer
from sideband.engines.colibri.dialect import DeepSeek
from sideband.engines.colibri.kimi import Kimi
from sideband.engines.colibri.records import to_records
from tests import families
from tests.scripted.colibri import build_prompt


@pytest.mark.parametrize("family", ["deepseek-v4", "kimi-k3"])
def test_any_text_is_defused_and_restored_however_it_is_split(family):
    vocabulary, chance = families.vocabulary(family), random.Random(0)
    defuser = Defuser(vocabulary.controls)
    spellings = sorted(spelling for spelling in vocabulary.controls if "place" not in spelling)
    for _ in range(3000):
        spelling = chance.choice([*spellings, *["｜DSML｜"] * 20])
        parts = [spelling, spelling[0], spelling[1:], spelling[:-1], "\u200b", "\u200b", "\0", "\\", "0", "…"]
        text = "".join(chance.choices(parts, k=8)).encode()
        defused = defuser.defuse(text)
        assert b"\0" not in defused
        assert not vocabulary.spellings.keys() & vocabulary.encode_trusted(defused.decode())
        cuts = sorted(chance.sample(range(len(defused)), chance.randrange(len(defused))))
        frames = [defused[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        restorer = Restorer(defuser)
        assert (
            b"".join([piece for frame in frames for piece in restorer.feed(frame)] + restorer.flush()) == text
        )


def test_text_without_spellings_is_untouched_and_keeps_its_frames():
    defuser, frames = Defuser(["<think>"]), [b"a <", "\u200b".encode(), b"th", b"e \\", b"n"]
    assert defuser.defuse(b"".join(frames)) == b"".join(frames)
    restorer = Restorer(defuser)
    assert [restorer.feed(frame) for frame in frames] == [[], [], [], frames[:3], frames[3:]]


@pytest.mark.parametrize("family", ["deepseek-v4", "deepseek-v4.1", "kimi-k3"])
def test_the_engine_rebuilds_the_vendors_prompts(family):
    vocabulary = families.vocabulary(family)
    dialect = (Kimi if family == "kimi-k3" else DeepSeek)(vocabulary)
    for case in families.vectors(family):
        payload = dialect.prepare(Ids.of(case["ids"]))[0]
        records = payload.startswith(b"K3CHAT1\n")
        built = (
            build_prompt(vocabulary, payload)[0] if records else vocabulary.encode_trusted(payload.decode())
        )
        controls = [[id for id in ids if id in vocabulary.spellings] for ids in (built, case["ids"])]
        assert controls[0] == controls[1], case["name"]
        assert dialect.defuser.restore(vocabulary.decode(built).encode()).decode() == vocabulary.decode(
            case["ids"]
        )
        # Defusing, joined parts and an unusual name are tokenised otherwise than by the vendor.
        if not re.search("lookalike|text_parts|named_messages", case["name"]):
            assert built == case["ids"] and records == (family == "kimi-k3"), case["name"]


def turn(tools):
    return (
        '<|open|>message role="assistant"<|sep|><|open|>response<|sep|><|close|>response<|sep|>'
        f"<|open|>tools<|sep|>{tools}<|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>"
        '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>'
    ).encode()


def call(name="f", index=1, body=""):
    return f'<|open|>call tool="{name}" index="{index}"<|sep|>{body}<|close|>call<|sep|>'


ARGUMENT = '<|open|>argument key="k" type="null"<|sep|>null<|close|>argument<|sep|>'


def test_raw_arguments_and_escaped_names_become_records():
    raw = call("a&amp;quot;&quot;", body='<|open|>json type="object"<|sep|>{"<|close|>json<|sep|>')
    assert to_records(turn(raw)) == b'K3CHAT1\nB 0 0 0 1\nJ 8 2\na&quot;"{"G 0\n'


@pytest.mark.parametrize(
    "tools",
    [
        "",
        call(index=2),
        call(""),
        call("é" * 129),
        call("a&b"),
        call(body="stray"),
        call(body=ARGUMENT * 65),
        "".join(call(index=index) for index in range(1, 66)),
    ],
    ids=range(8),
)
def test_records_are_not_used_for_what_they_would_change_or_the_engine_refuse(tools):
    assert to_records(turn(tools)) is None
