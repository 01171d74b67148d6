"""Token ids in the form that engines read."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct


class Ids(Struct, frozen=True, gc=False):
    """Kept as text, since printing 100,000 ids again would cost more than the rest of a warm turn."""

    text: bytes  # each id in decimal, followed by a comma
    count: int

    @staticmethod
    def of(ids: Sequence[int]) -> "Ids":
        return Ids(msgspec.json.encode(ids)[1:-1] + b"," if ids else b"", len(ids))

    @staticmethod
    def join(runs: Sequence["Ids"]) -> "Ids":
        return Ids(b"".join([run.text for run in runs]), sum([run.count for run in runs]))

    def json(self) -> bytes:
        return b"".join((b"[", memoryview(self.text)[:-1], b"]"))

    def list(self) -> list[int]:
        return msgspec.json.decode(self.json())  # type: ignore[no-any-return]
