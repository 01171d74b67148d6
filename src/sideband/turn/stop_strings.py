"""Finds a client's stop strings in the visible answer, however its text is split."""


class StopStrings:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self.pending = ""  # could still become a stop string
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """The text that is now sure to come before any stop string."""
        text = self.pending + text
        # The one that ends first wins, as it would if the text came a character at a time.
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            _, end, self.found = min(matches)
            self.pending = ""
        else:
            end = min([_partial_start(text, stop) for stop in self._stops])
            self.pending = text[end:]
        return text[:end]

    def flush(self) -> str:
        text, self.pending = self.pending, ""
        return text


def _partial_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
