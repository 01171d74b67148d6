import random

from sideband.turn.stop_strings import StopStrings


def test_any_split_gives_the_text_before_the_stop_string_that_ends_first():
    rng = random.Random(0)
    for _ in range(2000):
        text, *stops = ("".join(rng.choices("abc", k=rng.randint(1, n))) for n in (20, 4, 4))
        end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
        expected = text if end is None else text[: end - max(len(s) for s in stops if text[:end].endswith(s))]
        matcher, seen, rest = StopStrings(tuple(stops)), "", text
        while rest and not matcher.found:
            size = rng.randint(1, 6)
            seen, rest = seen + matcher.feed(rest[:size]), rest[size:]
        assert seen + matcher.flush() == expected
