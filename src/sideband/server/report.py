"""What is known of one turn, for the log, the metrics and the inspector."""

from msgspec import Struct

from sideband.errors import ApiError
from sideband.events import Reply
from sideband.turn.gateway import Prepared
from sideband.turn.turn import Turn


class Report(Struct):
    id: str  # the request's
    api: str
    owner: str
    started: float  # on the monotonic clock, as `ended` is
    prepared: Prepared
    turn: Turn
    ended: float | None = None
    reply: Reply | None = None
    error: ApiError | None = None

    @property
    def outcome(self) -> str:
        if self.error:
            return "error"
        return self.reply.ending if self.reply else "running" if self.ended is None else "cancelled"

    @property
    def first_token_seconds(self) -> float | None:
        return self.turn.first_token_at and self.turn.first_token_at - self.started

    def log_line(self) -> str:
        """Holds no text of the user's, and no handle."""
        turn, first = self.turn, self.first_token_seconds
        line = (
            f"{self.id} {self.api} {self.outcome} replica={turn.route.replica} prompt={turn.usage.prompt} "
            f"cached={turn.usage.cached} output={turn.received} "
            f"first_token={'-' if first is None else f'{first:.3f}s'} "
            f"total={(self.ended or self.started) - self.started:.3f}s prefix=({self.prepared.prefix})"
        )
        if turn.discarded:
            line += f" discarded={len(turn.discarded)}"
        return f"{line} error={self.error.status} {self.error.code}" if self.error else line
