"""Decides which of a parser's events the client may see, and when.

Agents run a finished call even if the stream then fails, so everything from the first call on is held
until the turn is known to be good. What is held can be taken back; what is passed cannot.
"""

import asyncio
from collections.abc import Callable

from sideband.events import Arguments, CallEnd, CallStart, Event, Malformed, Reasoning, Text, stamp
from sideband.turn.stop_strings import StopStrings

Send = Callable[[list[Event]], None]


class Outlet:
    """After `hold_seconds` the first call streams, all but its last `}`. None holds it to the end."""

    def __init__(
        self, handle: str, stops: tuple[str, ...], send: Send | None, hold_seconds: float | None
    ) -> None:
        self.passed: list[Event] = []
        self.held: list[Event] = []
        self.holds_answer = False  # hold from the first text on, too
        self.call_exposed = False
        self.stop_string: str | None = None
        self._handle = handle
        self._stops = StopStrings(stops) if stops else None
        self._send = send
        self._hold_seconds = hold_seconds if send else None
        self._timer: asyncio.TimerHandle | None = None
        self._calls = 0

    def accept(self, events: list[Event]) -> None:
        if not self.held and not self.call_exposed:
            for index, event in enumerate(events):
                kind = type(event)
                if kind is not Reasoning and (kind is not Text or self.holds_answer):
                    events, self.held = events[:index], events[index:]
                    break
            if events:
                self._pass(events)
        else:
            self.held += events

    def call_goes_on(self) -> None:
        """Note that a call is under way and has no fault so far."""
        if self.call_exposed or self._hold_seconds == 0:
            self._expose()
        elif self._timer is None and self._hold_seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(self._hold_seconds, self._hold_is_over)

    def _hold_is_over(self) -> None:
        self._hold_seconds = 0
        self._expose()

    def _expose(self) -> None:
        end = next((n - 1 for n, event in enumerate(self.held) if type(event) is CallEnd), len(self.held))
        events = self.held[:end]
        if events and (self.call_exposed or CallStart in map(type, events)):
            del self.held[:end]
            self.call_exposed = True
            self._pass(events)

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def rewind(self, events: list[Event]) -> None:
        """Forget what is held, and go on from `events`, which repeat all that was passed."""
        self.held = []
        seen = sum(map(_extent, self.passed)) + (len(self._stops.pending) if self._stops else 0)
        fresh: list[Event] = []
        for event in events:
            if seen <= 0:
                fresh.append(event)
            elif isinstance(event, Reasoning | Text | Arguments) and seen < len(event.text):
                fresh.append(type(event)(event.text[seen:]))
            seen -= _extent(event)
        self.accept(fresh)

    def keep_calls(self, count: int) -> None:
        """Drop all that is held from the start of the call after the first `count`."""
        starts = [n for n, event in enumerate(self.held) if isinstance(event, CallStart | Malformed)]
        if surplus := starts[max(0, count - self.call_exposed) :]:
            del self.held[surplus[0] :]

    def release(self, calls: bool) -> list[Event]:
        """End the turn. Returns the events that are still to be sent, with the held calls or without."""
        events = self._visible([event for event in self.held if calls or isinstance(event, Reasoning | Text)])
        if self._stops and (text := self._stops.flush()):
            events.append(Text(text))
        self.passed += events
        return events

    def _pass(self, events: list[Event]) -> None:
        if self._stops or self.call_exposed:
            events = self._visible(events)
        self.passed += events
        if self._send and events:
            self._send(events)

    def _visible(self, events: list[Event]) -> list[Event]:
        """Name the calls, and end the reply at a stop string. Text after a call cannot end the calls."""
        visible: list[Event] = []
        for event in events:
            if self.stop_string:
                break
            if self._stops and isinstance(event, Text):
                text = "" if self._stops.found else self._stops.feed(event.text)
                visible += [Text(text)] if text else []
                self.stop_string = None if self._calls else self._stops.found
                continue
            if self._stops and (text := self._stops.flush()):
                visible.append(Text(text))
            if isinstance(event, CallStart):
                event = CallStart(event.name, stamp("call", self._handle, self._calls))
                self._calls += 1
            visible.append(event)
        return visible

    @property
    def events(self) -> list[Event]:
        """The whole try so far, with the text that may yet become a stop string."""
        pending = [Text(self._stops.pending)] if self._stops and self._stops.pending else []
        return [*self.passed, *pending, *self.held]

    @property
    def cut(self) -> bool:
        """Whether a stop string kept any text from the client."""
        return bool(self._stops and self._stops.found)


def _extent(event: Event) -> int:
    return len(event.text) if isinstance(event, Reasoning | Text | Arguments) else 1
