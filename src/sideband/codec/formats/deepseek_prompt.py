"""DeepSeek V4's and V4.1's prompt, as the vendor's `deepseek-recipe` library writes it."""

from collections.abc import Sequence
from itertools import groupby

from sideband import jsontext
from sideband.codec.formats import deepseek_texts as texts
from sideband.codec.formats.deepseek_json import declaration, dumps
from sideband.codec.history import leading_tools, result_parts
from sideband.codec.parser import Phase
from sideband.codec.renderer import (
    Group,
    Piece,
    Renderer,
    Rendering,
    Rules,
    Script,
    chosen_effort,
    merge_text,
    splitter,
)
from sideband.codec.vocabulary import Vocabulary
from sideband.conversation import AnswerFormat, Call, Conversation, Message, Part, Tool


class DeepseekRenderer(Renderer):
    """V4.1 is the one with a system token. `effort_table` names one of `deepseek_texts.EFFORT_TABLES`."""

    def __init__(self, vocabulary: Vocabulary, v41: bool, effort_table: str) -> None:
        self.fingerprint = f"deepseek {v41} {effort_table}"
        self._v41 = v41
        self._efforts = texts.V41_EFFORTS if v41 else texts.EFFORT_TABLES[effort_table]
        token = vocabulary.controls
        self._bos, self._eos = token["<｜begin▁of▁sentence｜>"], token["<｜end▁of▁sentence｜>"]
        self._user, self._assistant = token["<｜User｜>"], token["<｜Assistant｜>"]
        self._think, self._end_think, self._dsml = token["<think>"], token["</think>"], token["｜DSML｜"]
        self._system = token.get("<｜System｜>", -1)
        self._reminder = token["<｜latest_reminder｜>"]
        self._image = token.get("<｜deepseek_image｜>", token.get("<｜image｜>", -1)) if v41 else -1
        tags = (" calls", " invoke", " parameter") if v41 else ("tool_calls", "invoke", "parameter")
        self._calls_tag, self._invoke_tag, self._parameter_tag = tags
        split = splitter({spelling: token[spelling] for spelling in ("｜DSML｜", "<think>", "</think>")})
        self._tools_text = split(texts.TOOLS.format(*tags))

    def rules(self, conversation: Conversation) -> Rules:
        declared = conversation.choice != "none" and (conversation.tools or conversation.late_tools)
        kept = declared or conversation.template_args.get("drop_thinking") is False
        # Schemas can be updated in place only once the tools text has explained them.
        in_place = self._v41 and conversation.tools and not conversation.required_tool
        return Rules(
            "all" if kept and conversation.thinking is not False else "none",
            own_roles=("latest_reminder",),
            late_tools=("system", "tool") if in_place and declared else (),
            image_slots=("user", "tool") if self._image >= 0 else (),
            image_note="[Unsupported Image]",
            calls_in_id_order=not self._v41,
        )

    def render(self, script: Script) -> Rendering:
        conversation = script.conversation
        rules = self.rules(conversation)
        groups = list(script.groups)
        head: list[Piece] = []
        if script.first == 0:
            head, groups[0] = self._head(conversation, rules, groups[0])
        blocks = [self._group(group, rules.reasoning == "all") for group in groups]
        if head:
            blocks[0][:0] = head
        prefill = script.prefill or Message("assistant")
        thinking = conversation.thinking is not False
        reasons = thinking and not prefill.text
        header: list[Piece] = [self._assistant, *((self._think, prefill.reasoning) if thinking else ())]
        if not reasons:
            header += self._end_think, *self._parts(prefill.parts)
        phase: Phase = "reasoning" if reasons else "answer"
        return Rendering([merge_text(block) for block in blocks], [], merge_text(header), phase)

    def _head(self, conversation: Conversation, rules: Rules, group: Group) -> tuple[list[Piece], Group]:
        """All that precedes the first turn, and the messages that it leaves."""
        systems: list[Part] = []
        taken = 0
        for message in group:
            if message.role != "system" or message.tools or (self._v41 and systems):
                break
            systems += message.parts
            taken += 1
        body = self._parts(systems)
        tools = leading_tools(conversation, rules) if conversation.choice != "none" else ()
        if conversation.required_tool:
            tools = (conversation.tools_by_name[conversation.required_tool],)
        if tools:
            body += "\n\n", *self._tools_text, self._schemas(tools), texts.AFTER_SCHEMAS
        if conversation.answer_format:
            body += "\n\n", self._format_text(conversation.answer_format)
        if conversation.thinking is not False:
            body.insert(0, self._effort(conversation))
        opener = [self._system] if self._v41 and body else []
        return [self._bos, *opener, *body], group[taken:]

    def _format_text(self, answer: AnswerFormat) -> str:
        if answer.schema is None and not self._v41:
            return texts.JSON_OBJECT
        schema = {"type": "json_object"} if answer.schema is None else answer.schema
        return texts.JSON_SCHEMA + dumps(schema, self._v41)

    def _effort(self, conversation: Conversation) -> str:
        number = conversation.template_args.get("reasoning_effort")
        if self._v41 and type(number) is int and 1 <= number <= 100:
            return texts.V41_EFFORT.format(number)
        return self._efforts[chosen_effort(conversation, "reasoning_effort", self._efforts, default="high")]

    def _group(self, group: Group, keep_reasoning: bool) -> list[Piece]:
        pieces: list[Piece] = []
        in_user_turn = False
        loaded: list[Tool] = []  # declared once the user turn that loaded them is over
        group = [message for message in group if message.role != "system" or message.text or message.tools]
        for message in group if self._v41 else _merge_users(group):
            if message.role in ("user", "tool"):
                item = self._parts(result_parts(message))
                if message.role == "tool":
                    item = ["<tool_result>", *item, "</tool_result>"]
                pieces += "\n\n" if in_user_turn else self._user, *item
                loaded += message.tools
                in_user_turn = True
                continue
            in_user_turn = False
            if message.role == "assistant":
                pieces += self._turn(message, keep_reasoning)
            elif message.role == "system":
                pieces += self._system, *self._parts(message.parts), self._update([*loaded, *message.tools])
                loaded = []
            else:
                pieces += self._reminder, *self._parts(message.parts)
        return [*pieces, self._system, self._update(loaded)] if loaded else pieces

    def _turn(self, message: Message, keep_reasoning: bool) -> list[Piece]:
        reasoning = (self._think, message.reasoning) if keep_reasoning else ()
        pieces: list[Piece] = [self._assistant, *reasoning, self._end_think, *self._parts(message.parts)]
        if message.calls:
            pieces += "\n\n<", self._dsml, self._calls_tag, ">\n"
            for call in message.calls:
                pieces += self._call(call)
            pieces += "</", self._dsml, self._calls_tag, ">"
        return [*pieces, self._eos]

    def _call(self, call: Call) -> list[Piece]:
        arguments = jsontext.loads_object(call.arguments)
        pieces: list[Piece] = ["<", self._dsml, f'{self._invoke_tag} name="{call.name}">\n']
        for key, value in ({"arguments": call.arguments} if arguments is None else arguments).items():
            string, text = ("true", value) if isinstance(value, str) else ("false", dumps(value, self._v41))
            pieces += "<", self._dsml, f'{self._parameter_tag} name="{key}" string="{string}">', text
            pieces += "</", self._dsml, self._parameter_tag, ">\n"
        blank_line = "\n" if self._v41 and arguments == {} else ""
        return [*pieces, blank_line + "</", self._dsml, self._invoke_tag, ">\n"]

    def _parts(self, parts: Sequence[Part]) -> list[Piece]:
        pieces: list[Piece] = []
        for part in parts:
            pieces += "\n\n", part if isinstance(part, str) else self._image
        return pieces[1:]

    def _schemas(self, tools: Sequence[Tool]) -> str:
        return "\n".join([declaration(tool, self._v41) for tool in tools])

    def _update(self, tools: Sequence[Tool]) -> str:
        return texts.UPDATED_SCHEMAS + self._schemas(tools) if tools else ""


def _merge_users(group: Group) -> Group:
    """V4 makes one message of neighbouring ones from the user. A late system message has no other place."""
    merged: list[Message] = []
    for from_user, run in groupby(group, lambda message: message.role in ("user", "system")):
        if from_user:
            merged.append(Message("user", tuple([part for message in run for part in message.parts])))
        else:
            merged += run
    return merged
