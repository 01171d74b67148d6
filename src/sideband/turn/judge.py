"""Whether one try at a reply is what its request allows."""

from sideband.conversation import Call, Conversation, Request
from sideband.events import Block, CallEnd, CallStart, Event, Malformed, Text
from sideband.turn import schemas

MALFORMED = "malformed tool call"
BROKEN_CALL = "tool call that breaks its schema"
FORBIDDEN = "tool call where none is allowed"
NO_CALL = "missing tool call"
BROKEN_ANSWER = "answer that breaks its schema"


class Judge:
    def __init__(self, request: Request, conversation: Conversation) -> None:
        self._conversation = conversation
        self.may_call = conversation.choice != "none" and bool(conversation.tools_by_name)
        self.must_call = conversation.choice == "required"
        one_call = conversation.required_tool or not request.parallel_calls
        self._max_calls = 0 if not self.may_call else 1 if one_call else None
        self.reset()

    def reset(self) -> None:
        self.calls = 0  # that are whole
        self.surplus = False  # a call has begun past the number allowed
        self.malformed: str | None = None

    def watch(self, events: list[Event]) -> bool:
        """Follow the events from the first call's opener on. False once there is no use in sampling more."""
        self.surplus |= not self.may_call
        for event in events:
            if self.surplus or self.malformed:
                break
            if isinstance(event, CallEnd):
                self.calls += 1
            elif isinstance(event, CallStart | Malformed):
                if self.calls == self._max_calls:
                    self.surplus = True
                elif isinstance(event, Malformed):
                    self.malformed = event.reason
                elif self._conversation.required_tool not in (None, event.name):
                    self.malformed = "the call is not to the required tool"
        return not (self.surplus or self.malformed)

    def fault(self, blocks: list[Block]) -> str | None:
        """What is wrong with a try that is over. `blocks` leaves out any surplus calls."""
        conversation = self._conversation
        if self.malformed:
            return MALFORMED
        if calls := [block for block in blocks if isinstance(block, Call)]:
            return None if schemas.calls_fit(conversation, calls) else BROKEN_CALL
        if self.must_call:
            return NO_CALL
        answer = "".join([block.text for block in blocks if isinstance(block, Text)])
        if self.surplus and not answer.strip():
            return FORBIDDEN
        prefill = conversation.messages[-1].text if conversation.prefill else ""
        format = conversation.answer_format
        return BROKEN_ANSWER if format and not schemas.answer_fits(format, prefill + answer) else None
