import json

import pytest

from tests.codec.replies import cases, expected, parse, parser_for
from tests.families import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_every_vector_parses_whole_and_id_by_id(family):
    assert cases(family)
    for case in cases(family):
        for ending in ([], [case["stop_token_id"], *case["completion_ids"]]):
            turn, parser = parse(lambda case=case: parser_for(family, case), case["completion_ids"] + ending)
            # Compared as JSON, so that key order counts and 1 is not true.
            assert json.dumps(turn) == json.dumps(expected(case)), case["name"]
            assert parser.recoveries == [], case["name"]
            assert parser.phase == ("calls" if turn.calls else "answer")
