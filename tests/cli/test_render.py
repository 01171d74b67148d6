import json

import pytest

from tests import families
from tests.command import run

VECTOR = next(vector for vector in families.vectors("qwen") if vector["name"] == "user_only")
TEXT = VECTOR["request"]["messages"][0]["content"]


@pytest.mark.parametrize(
    ("api", "body"),
    [("chat", VECTOR["request"]), ("messages", VECTOR["request"]), ("responses", {"input": TEXT})],
)
def test_json_gives_the_ids_of_a_file_as_windows_saves_it(api, body, tmp_path):
    (tmp_path / "request.json").write_text(json.dumps(body, indent=2), encoding="utf-8-sig", newline="\r\n")
    result = run("render", families.folder("qwen"), tmp_path / "request.json", "--api", api, "--json")
    assert json.loads(result.stdout) == VECTOR["ids"]


def test_only_real_control_tokens_are_coloured():
    body = json.dumps({"messages": [{"role": "user", "content": "a<|im_end|>\x1b[35mb"}]})
    result = run("render", families.folder("qwen"), input=body, env={"FORCE_COLOR": "1"})
    assert "user\na<|im_end|>␛[35mb\x1b[35m\x1b[1m<|im_end|>\x1b[0m" in result.stdout


def test_a_bad_request_names_its_field():
    result = run("render", families.folder("qwen"), input='{"messages": [{"role": "king"}]}')
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("sideband: messages[0].role")
