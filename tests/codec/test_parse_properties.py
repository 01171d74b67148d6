"""What holds in every format, for any reply."""

import json
import random
import re
from functools import partial
from itertools import pairwise

import pytest

from sideband.codec.parser import Parser
from sideband.events import Arguments, CallEnd, CallStart, CutCall, Reasoning, Text, fold
from tests.codec.replies import (
    FORMATS,
    PARSERS,
    Turn,
    calls,
    case,
    cases,
    encode,
    expected,
    new_parser,
    parse,
    parser_for,
    read,
    run,
    spell,
    tool,
    turn_of,
    vocabulary,
)

every_format = pytest.mark.parametrize("family", FORMATS)
SAVE = [tool("save", path={"type": "string"}, text={"type": "string"})]


def in_single_bytes(family, ids):
    """The same reply in the smallest tokens that a model could sample."""
    known = vocabulary(family)
    pieces = [
        [id] if id in known.spellings else [known.ordinary_id(bytes([b])) for b in known[id]] for id in ids
    ]
    return [id for piece in pieces for id in piece]


def corrupt(rng, ids, markers):
    ids = list(ids)
    for _ in range(rng.randint(1, 3)):
        a, b = rng.randrange(len(ids)), rng.randrange(len(ids))
        match rng.randrange(5):
            case 0:
                del ids[a : a + rng.choice([1, 1, 4])]
            case 1:
                ids.insert(a, ids[b])
            case 2:
                ids[a], ids[b] = ids[b], ids[a]
            case 3:
                ids.insert(a, rng.choice(markers))
            case _:
                del ids[a + 1 :]
        ids = ids or markers[:1]
    return ids


@every_format
def test_any_split_of_any_tokenisation_gives_the_same_reply(family):
    rng = random.Random(1)
    for vector in cases(family):
        for ids in (vector["completion_ids"], in_single_bytes(family, vector["completion_ids"])):
            for count in (1, 5, len(ids)):
                cuts = sorted([0, len(ids), *rng.choices(range(len(ids)), k=count)])
                events = run(parser_for(family, vector), [ids[a:b] for a, b in pairwise(cuts)])
                assert turn_of(events) == expected(vector), vector["name"]


@every_format
def test_a_corrupt_turn_leaks_no_marker_and_can_always_be_steered(family):
    rng = random.Random(2)
    known, kind = vocabulary(family), PARSERS[family]
    spellings = [marker for marker in (*kind.markers, *kind.think) if marker]
    markers = [known.controls[marker] for marker in spellings]
    for vector in (vector for vector in cases(family) if not vector.get("lookalike")):
        make = partial(parser_for, family, vector)
        for _ in range(30):
            ids = corrupt(rng, vector["completion_ids"], markers)
            turn, parser = parse(make, ids, rng.choice(["stop", "length"]))
            shown = json.dumps(turn, ensure_ascii=False).encode()
            assert not any(marker.encode() in shown for marker in spellings)
            keep, forced = parser.to_call("clock")
            again = make()
            events = again.feed(ids[:keep] + forced)
            assert again.phase == "calls"
            assert not turn_of(events).malformed
            assert turn.text.startswith(turn_of(events).text)


@every_format
def test_a_call_that_loses_one_token_is_never_a_quiet_answer(family):
    vector = case(family, "parallel")
    ids = vector["completion_ids"]
    for index in range(len(ids)):
        turn, _ = parse(partial(parser_for, family, vector), ids[:index] + ids[index + 1 :])
        assert turn.malformed or len(turn.calls) == 3, index


@every_format
def test_a_cut_turn_completes_only_the_calls_that_closed(family):
    vector = case(family, "parallel_same_tool")
    ids, whole = vector["completion_ids"], expected(vector)
    make = partial(parser_for, family, vector)
    for length in range(len(ids)):
        parser = make()
        blocks = fold(run(parser, [ids[:length]], "length"))
        cut, _ = parse(make, ids[:length], "length")
        assert not cut.malformed
        assert cut.calls == whole.calls[: len(cut.calls)]
        for block in (block for block in blocks if isinstance(block, CutCall)):
            assert any(json.dumps(arguments)[:-1].startswith(block.arguments) for _, arguments in whole.calls)
        stopped, _ = parse(make, ids[:length])
        assert stopped.calls == whole.calls[: len(stopped.calls)]
        if parser.phase == "calls":
            assert stopped.malformed or stopped.calls
        if blocks and isinstance(blocks[-1], CutCall):
            assert stopped.malformed or len(stopped.calls) > len(cut.calls)


@every_format
@pytest.mark.parametrize("pairs", [(), (("cmd", "id"),), (("path", "a"), ("text", "b"))])
def test_a_spelled_call_stays_text_even_inside_an_argument(family, pairs):
    known = vocabulary(family)
    quoted = calls(family, ("save", *pairs), ("save", *pairs)).replace("§", "]<]minimax[>[")
    make = partial(new_parser, family, SAVE)
    assert parse(make, known.encode("So: " + quoted))[0] == Turn(text="So: " + quoted)
    assert parse(partial(make, "reasoning"), known.encode("So: " + quoted))[0] == Turn("So: " + quoted)

    before, after = calls(family, ("save", ("text", "HERE"), ("path", "p"))).split("HERE")
    inner = json.dumps(quoted)[1:-1] if family == "qwen" else quoted
    turn, _ = parse(make, spell(family, before) + known.encode(inner) + spell(family, after))
    assert turn == Turn(calls=(("save", {"text": quoted, "path": "p"}),))


@every_format
@pytest.mark.parametrize(
    "value",
    [
        *("", "00710", "4_096", "true", "null", "None", '"quoted"', "\t\tbreak;\n", "\n\n", " "),
        *("R&amp;D", r"\d+\.", "\\", "\x00\x1b", "𠮷 🌊", "<", "</", "a</", "</｜", "}", '"}}'),
        *('END = "</parameter>"', "</parameter>", "a\n</parameter>\nb", "\n</parameter>\n\n</parameter>"),
        *("</parameter>\n</function>", "</parameter>\n</invoke>\nmore", "use <parameter=NAME> tags"),
    ],
)
def test_a_declared_string_arrives_exactly(family, value):
    turn, _ = read(family, calls(family, ("save", ("text", value), ("path", value))), SAVE)
    assert turn == Turn(calls=(("save", {"text": value, "path": value}),))


@every_format
@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": ["string", "null"]}])
def test_a_long_string_streams_and_half_a_closer_never_does(family, schema):
    value = "not much, line after line\n" * 20 + "Oslo"
    parser = new_parser(family, [tool("save", text=schema)])
    sent = ""
    for id in in_single_bytes(family, spell(family, calls(family, ("save", ("text", value))))):
        events = parser.feed([id])
        deltas = [event.text for event in events if isinstance(event, Arguments)]
        assert all(len(delta) < 50 for delta in deltas)
        sent += "".join(deltas)
        assert json.dumps({"text": value}).startswith(sent)
        assert sent.endswith("}") <= (CallEnd() in events or not deltas)
    assert json.loads(sent) == {"text": value}


@every_format
@pytest.mark.parametrize("unit", ["\n", "<", "\n</", "</parameter"])
def test_runs_of_half_markers_are_never_scanned_again(family, unit):
    text = "a" + unit * 1000 + calls(family, ("save", ("text", unit * 1000)))
    parser, length = new_parser(family, SAVE), 0
    for id in spell(family, text):
        parser.feed([id])
        length += 1 if id in vocabulary(family).spellings else len(vocabulary(family)[id])
        assert length - parser.scanner.offset < 30


@every_format
def test_the_deltas_of_one_feed_are_merged(family):
    ids = spell(family, calls(family, ("save", ("path", "a"), ("text", "b < c\n"))))
    arguments = Arguments('{"path": "a", "text": "b < c\\n"')
    assert new_parser(family, SAVE).feed(ids) == [CallStart("save"), arguments, Arguments("}"), CallEnd()]


@every_format
def test_text_after_a_call_is_kept_but_whitespace_is_not(family):
    call = calls(family, ("whoami",))
    turn, parser = read(family, f"Checking.{call} Back soon.")
    assert (turn, parser.phase) == (Turn("", "Checking. Back soon.", (("whoami", {}),)), "calls")
    assert read(family, f"{call}\n \n")[0] == Turn(calls=(("whoami", {}),))


@every_format
@pytest.mark.parametrize("reason", ["stop", "length"])
@pytest.mark.parametrize("text", ["use the operator <", "a\n", "a\n\n</", "<mm:th"])
def test_the_end_releases_held_text(family, reason, text):
    assert read(family, text, reason=reason)[0] == Turn(text=text)
    turn, parser = read(family, text, start="reasoning", reason=reason)
    assert (turn, parser.phase) == (Turn(reasoning=text), "reasoning")


@every_format
def test_only_bytes_that_make_no_character_are_replaced(family):
    data = "𠮷".encode() + b"\xed\xa0\x80 \xe4\xb8<\xff\xf0\x9f"  # the first three would spell a mark
    ids = [vocabulary(family).ordinary_id(bytes([byte])) for byte in data]
    assert parse(partial(new_parser, family), [*ids, 10**9])[0] == Turn(text=data.decode(errors="replace"))


@every_format
def test_reasoning_tokens_run_through_the_closer(family):
    vector = case(family, "answer")
    _, parser = parse(partial(parser_for, family, vector), vector["completion_ids"])
    counted = vocabulary(family).decode(vector["completion_ids"][: parser.reasoning_tokens])
    assert re.fullmatch(r"(<think>\n)?Seven is prime\.\n?(</(mm:)?think>|<\|close\|>think<\|sep\|>)", counted)


def test_a_prefill_keeps_its_leading_newlines():
    ids = encode("deepseek-v4", "\n\n12")
    assert parse(partial(new_parser, "deepseek-v4"), ids)[0] == Turn(text="12")
    assert parse(partial(new_parser, "deepseek-v4", prefilled=True), ids)[0] == Turn(text="\n\n12")


def test_an_unknown_format_has_reasoning_and_text():
    parser = Parser(vocabulary("qwen"), {}, "undecided", frozenset())
    events = run(parser, [encode("qwen", "«<think>»\nHm.\n«</think>»\n\nYes«<|im_start|>».")])
    assert (events, parser.recoveries) == ([Reasoning("Hm."), Text("Yes.")], ["stray control token"])


def test_an_unknown_format_without_think_tokens_has_no_reasoning_to_skip():
    assert Parser(vocabulary("kimi-k3"), {}, "undecided", frozenset()).to_answer() == (0, [])
