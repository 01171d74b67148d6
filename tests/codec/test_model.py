"""Loading a model, running its template safely, and the library."""

import itertools
import json
import random
import re
import shutil
from types import SimpleNamespace

import pytest

from sideband import BadRequest, Codec, SetupError
from sideband.apis.chat import ChatExchange
from sideband.codec.formats.kimi_k3_prompt import KimiK3Renderer, _cut
from sideband.codec.history import fit, split_groups
from sideband.codec.renderer import Script
from sideband.codec.template import MARK
from sideband.conversation import Call
from sideband.events import fold
from tests import families
from tests.rig import HELLO, TOOLS, encode, model, says

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


@pytest.fixture
def load(tmp_path):
    def with_template(source):
        (tmp_path / "template.jinja").write_text(source, encoding="utf-8-sig", newline="\r\n")
        return Codec.load(families.folder(families.SMOLLM), chat_template=tmp_path / "template.jinja")

    return with_template


def test_each_familys_format_is_found_from_its_files():
    expected = {"qwen": "hermes", families.GRANITE: "hermes", families.SMOLLM: "plain"}
    for family in [*families.FAMILIES, families.GRANITE, families.SMOLLM]:
        usual = "glm" if "glm" in family else "qwen-xml" if "qwen3" in family else family
        assert model(family).format.name == expected.get(family, usual)


def test_a_model_of_unknown_call_syntax_chats_and_refuses_tools_by_name(load):
    codec = load(CHATML + OPENING)
    assert (
        codec.render({"messages": HELLO}).text == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    )
    with pytest.raises(BadRequest) as refusal:
        codec.render({"messages": HELLO, "tools": TOOLS})
    assert refusal.value.param == "tools"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ '<|im_' + 'start|>' }}", "literals"),
        ("{% if %}", "compile"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].update({}) }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_be_run_safely_is_refused(load, source, cause):
    with pytest.raises(SetupError, match=cause):
        load(source)


def test_the_mark_never_shows_in_an_error(load):
    codec = load(
        "{% if boom %}{{ raise_exception('no ' + eos_token + ('<|im_start|>' * 30)[3:]) }}{% endif %}"
        + CHATML
    )
    with pytest.raises(BadRequest, match=re.escape("no <|im_end|>")) as refusal:
        codec.render({"messages": HELLO, "chat_template_kwargs": {"boom": True}})
    assert MARK[8:20] not in refusal.value.message


def test_a_template_whose_turns_depend_on_each_other_is_rendered_whole(load):
    codec = load(CHATML.replace("{{ m.content }}", "{{ loop.revindex }}") + OPENING)
    for length in 1, 3, 5:
        messages = [{"role": ("user", "assistant")[n % 2], "content": "x"} for n in range(length)]
        assert re.findall(r"\d", codec.render({"messages": messages}).text) == list("54321")[-length:]


def test_a_template_with_no_system_role_keeps_the_system_text(load):
    codec = load(CHATML.replace("in messages", "in messages if m.role != 'system'") + OPENING)
    text = codec.render({"messages": [{"role": "system", "content": "Be brief."}, *HELLO]}).text
    assert "user\nBe brief.\n\nHello<" in text


def test_the_first_deepseek_checkpoints_have_their_own_effort_texts():
    codec = Codec.load(families.folder("deepseek-v4"), effort_table="original")
    assert "Effort" not in codec.render({"messages": HELLO}).text
    assert "Absolute maximum" in codec.render({"messages": HELLO, "reasoning_effort": "max"}).text


@pytest.mark.parametrize(
    ("family", "small"), [("deepseek-v4", "1e-7, 0.00001"), ("deepseek-v4.1", "1e-07, 1e-05")]
)
def test_deepseek_prints_numbers_as_its_vendor_does(family, small):
    arguments = '{"n": [1e-7, 0.00001, 1e16, 18446744073709551615, 12345678901234567890123, "1e-07"]}'
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    text = (
        Codec.load(families.folder(family))
        .render({"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]})
        .text
    )
    assert f'[{small}, 1e+16, 18446744073709551615, 1.2345678901234568e+22, "1e-07"]' in text


def test_k3s_vectors_match_by_their_segments_without_its_tokenizer():
    controls = {
        f"<|{name}|>": id for id, name in enumerate(["open", "close", "sep", "end_of_msg", "media_pad"])
    }
    renderer = KimiK3Renderer(SimpleNamespace(controls=controls))
    for name, notice in ("kimi-k3", False), ("kimi-k3.implicit-none", True):
        for vector in (vector for vector in families.vectors(name) if "differs" not in vector):
            conversation = ChatExchange(json.dumps(vector["request"]).encode()).request.conversation
            groups = [
                fit(group, renderer.rules(conversation), True)
                for group in split_groups(conversation.messages)
            ]
            rendering = renderer.render(Script(conversation, groups, 0, None, notice))
            expected = [controls[text] if control else text for text, control in vector["segments"] if text]
            assert [*itertools.chain(*rendering.blocks), *rendering.notice, *rendering.header] == expected, (
                vector["name"]
            )


def test_k3_cuts_long_runs_where_its_vendor_does():
    rng = random.Random(0)
    for _ in range(8):
        text = "".join(
            rng.choice("a \n") * rng.choice([1, 3, 24_999, 25_000, 25_001, 60_000]) for _ in range(20)
        )
        expected, run = [], 0
        for offset in range(0, len(text), 400_000):
            for at, character in enumerate(text[offset : offset + 400_000]):
                run = run + 1 if at and character.isspace() == text[offset + at - 1].isspace() else 1
                if at == 0 or run > 25_000:
                    expected.append(0)
                    run = 1
                expected[-1] += 1
        assert [len(piece) for piece in _cut(text)] == expected


def test_the_librarys_parser_reads_on_from_a_forced_opener():
    codec = Codec.load(families.folder("glm-4.7"))
    prompt = codec.render(
        {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none"}
    )
    turn = says("glm-4.7", "", ("shell", {"cmd": "ls"}), thinking=False)
    parser = codec.parser(prompt)
    events = parser.feed([*encode("glm-4.7", turn.removeprefix("«<tool_call>»")), codec.stop_ids[0]])
    assert fold(events + parser.finish("stop")) == [Call("", "shell", '{"cmd": "ls"}')]


@pytest.mark.parametrize("character", [" ", "a", "7", "é"])
def test_a_run_of_a_million_like_characters_is_encoded_whole(character):
    vocabulary, text = families.vocabulary("qwen"), character * 1_000_000
    assert b"".join(map(vocabulary.__getitem__, vocabulary.encode(text))).decode() == text


def test_a_file_in_place_of_the_models_folder_is_named():
    with pytest.raises(SetupError, match="is a file; give the model's folder"):
        Codec.load(families.folder("qwen") / "tokenizer.json")


def test_a_broken_config_file_is_named(tmp_path):
    shutil.copy(families.folder(families.SMOLLM) / "tokenizer.json", tmp_path)
    (tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(SetupError, match=r"generation_config\.json"):
        Codec.load(tmp_path)
