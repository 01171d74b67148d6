from functools import partial

import pytest

from tests.codec.replies import (
    FORMATS,
    Turn,
    case,
    encode,
    expected,
    k3,
    new_parser,
    parse,
    parser_for,
    run,
    spell,
    stop_id,
    turn_of,
    vocabulary,
)
from tests.families import vectors

every_format = pytest.mark.parametrize("family", FORMATS)


def prefixes(family):
    """Each prefix of some turns, with its parser and what that has emitted, before and after the end."""
    for name in ("answer_unicode", "answer_markup", "parallel", "parallel_same_tool"):
        vector = case(family, name)
        make = partial(parser_for, family, vector)
        for length in range(len(vector["completion_ids"]) + 1):
            ids = vector["completion_ids"][:length]
            parser = make()
            yield make, ids, parser, turn_of(parser.feed(ids))
            ids, parser = [*ids, stop_id(family)], make()
            yield make, ids, parser, turn_of(run(parser, [ids]))


def steered(family, ids, steer):
    kept = ids[: steer.keep]
    assert stop_id(family) not in kept
    assert "\ufffd" not in vocabulary(family).decode(kept)
    return kept + steer.forced


def rest_of_call(family, name):
    """The vendor's ids for a call of `clock`, from where the steer leaves off."""
    forced = vocabulary(family).decode(new_parser(family).to_call(name).forced)
    return spell(family, case(family, "args_none")["completion"].split(forced)[1])


@every_format
@pytest.mark.parametrize("name", [None, "clock"])
def test_any_prefix_can_be_steered_to_a_call(family, name):
    rest = rest_of_call(family, name)
    for make, ids, parser, seen in prefixes(family):
        steer = parser.to_call(name)
        assert steer.keep >= parser.settled
        turn, again = parse(make, steered(family, ids, steer) + rest)
        assert turn == Turn(seen.reasoning, seen.text, (("clock", {}),))
        assert again.recoveries == []


@every_format
def test_any_prefix_can_be_steered_to_the_answer(family):
    for make, ids, parser, seen in prefixes(family):
        turn, again = parse(make, steered(family, ids, parser.to_answer()) + encode(family, "\n{}"))
        assert turn == Turn(seen.reasoning, "\n{}")
        assert again.recoveries == []


@every_format
@pytest.mark.parametrize("count", [0, 1])
def test_any_prefix_can_be_steered_to_the_end(family, count):
    for make, ids, parser, seen in prefixes(family):
        steer = parser.to_end(count)
        assert steer.keep >= parser.settled
        turn, again = parse(make, steered(family, ids, steer))
        assert turn == Turn(seen.reasoning, seen.text, seen.calls[:count])
        assert (again.phase, again.recoveries) == ("calls" if turn.calls else "answer", [])


@every_format
def test_resuming_drops_only_an_incomplete_character(family):
    known = vocabulary(family)
    for _, ids, parser, _ in prefixes(family):
        sampled = [id for id in ids if id != stop_id(family)]
        text = known.decode(sampled)
        assert known.decode(steered(family, ids, parser.resume())) == text.rstrip("\ufffd")
        if not text.endswith("\ufffd"):
            assert parser.resume() == (len(sampled), [])


@every_format
@pytest.mark.parametrize("name", ["args_none", "text_then_call"])
def test_steering_writes_the_vendors_own_ids(family, name):
    vector = case(family, name)
    ids = vector["completion_ids"]
    _, parser = parse(partial(parser_for, family, vector), ids)
    for steer in (parser.to_answer(), parser.to_call(None), parser.to_call(expected(vector).calls[0][0])):
        prefix = steered(family, ids, steer)
        assert vocabulary(family).decode(ids).startswith(vocabulary(family).decode(prefix))
        assert prefix[:-1] == ids[: len(prefix) - 1]  # the last may share a token with what follows
    assert parser.to_answer().forced == [] or family == "minimax-m2"  # whose newlines are one token
    assert parser.to_end(1) == (len(ids), [])


@every_format
def test_settled_ids_only_grow_and_stop_short_of_the_calls(family):
    vector = case(family, "text_then_call")
    parser, counts = parser_for(family, vector), []
    for id in vector["completion_ids"]:
        parser.feed([id])
        counts.append(parser.settled)
    assert counts == sorted(counts)
    assert vocabulary(family).decode(vector["completion_ids"][: counts[-1]]).endswith(("look", "look."))


@pytest.mark.parametrize("family", ["deepseek-v4", "deepseek-v4.1"])
def test_deepseeks_forced_call_starts_as_the_vendors_prompt_ends(family):
    ids = next(v["ids"] for v in vectors(family) if v["name"] == "tool_choice_required_thinking_off")
    tail = ids[len(ids) - ids[::-1].index(vocabulary(family).controls["</think>"]) :]
    for name in (None, "clock"):
        assert new_parser(family).to_call(name).forced[: len(tail)] == tail


@pytest.mark.parametrize(
    ("family", "text"), [("qwen", "<think>\n\n</think>\n\n"), ("minimax-m3", "</mm:think>")]
)
def test_an_undecided_reply_skips_reasoning_the_formats_way(family, text):
    parser = new_parser(family, start="undecided")
    parser.feed(encode(family, "Hello"))
    assert parser.to_answer() == (0, spell(family, text))


def test_a_misplaced_ending_is_replaced_by_the_end_of_reasoning():
    ids = spell("kimi-k3", k3("It is 12.{/response}{/message}"))
    _, parser = parse(partial(new_parser, "kimi-k3", start="reasoning"), ids)
    assert steered("kimi-k3", ids, parser.to_answer()) == spell("kimi-k3", k3("It is 12.{/think}{response}"))


def test_a_forced_call_after_a_prefill_is_set_off_from_its_text():
    forced = new_parser("qwen3.5", prefilled=True).to_call(None).forced
    assert vocabulary("qwen3.5").decode(forced) == "\n\n<tool_call>\n<function"
