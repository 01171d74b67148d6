"""The prompt side of every format whose model ships a chat template."""

from itertools import islice
from typing import Any

from sideband import jsontext
from sideband.cache import MIB, Cache
from sideband.codec.history import leading_tools
from sideband.codec.parser import Phase
from sideband.codec.renderer import Piece, Renderer, Rendering, Rules, Script, nearest_effort
from sideband.codec.template import MARK, Template, split
from sideband.codec.template_traits import PLAIN, TOOLS, USER, Json, Probe, Traits
from sideband.codec.vocabulary import Vocabulary
from sideband.conversation import Call, Conversation, Image, Message, Tool
from sideband.errors import BadRequest, SetupError

_OURS = {"messages", "tools", "add_generation_prompt"}
# Stands where a prefill ends. It holds the secret, but not the whole mark.
_CUT = MARK[1:-1] + "."
_SAMPLE_LENGTH = 32


class TemplateRenderer(Renderer):
    def __init__(
        self, source: str, tokens: dict[str, str], vocabulary: Vocabulary, think: tuple[str, str]
    ) -> None:
        self.fingerprint = source + repr(tokens)
        self._template = Template(source, tokens, vocabulary)
        self._vendor = Template(source, tokens, vocabulary, marked=False)
        self._think = think
        # The phase that each think token leaves the model in; empty if the template knows no reasoning.
        self._phases: dict[Piece, Phase] = {}
        if think[1] in source and all(tag in vocabulary.controls for tag in think):
            self._phases = {
                vocabulary.controls[think[0]]: "reasoning",
                vocabulary.controls[think[1]]: "answer",
            }
        self._known: Cache[bytes, Traits] = Cache(MIB)
        self._check(vocabulary)

    def _check(self, vocabulary: Vocabulary) -> None:
        """Refuse a template that builds a control token from parts, which marking cannot see."""
        for case in PLAIN:
            variables = {"tools": None, "add_generation_prompt": True} | case
            try:
                expected = vocabulary.encode_trusted(self._vendor.run(variables))
            except BadRequest as error:
                if case is PLAIN[0]:
                    raise SetupError(error.message) from None
                continue
            pieces = split(self._template.run(variables))
            ids = [id for p in pieces for id in (vocabulary.encode(p) if isinstance(p, str) else [p])]
            if ids != expected:
                raise SetupError(
                    "the chat template does not spell its control tokens whole in its own literals, so they "
                    "cannot be told from clients' text; give one that does with --chat-template"
                )

    def rules(self, conversation: Conversation) -> Rules:
        return self._traits(conversation).rules

    def _settings(self, conversation: Conversation) -> Json:
        for name in conversation.template_args:
            if name in _OURS or name.endswith("_token"):
                raise BadRequest(f"chat_template_kwargs cannot set {name}.", f"chat_template_kwargs.{name}")
        if (thinking := conversation.thinking) is None:
            return conversation.template_args
        mode = "enabled" if thinking else "disabled"
        switches = {"enable_thinking": thinking, "thinking": thinking, "thinking_mode": mode}
        return switches | conversation.template_args

    def _traits(self, conversation: Conversation) -> Traits:
        given, names = self._settings(conversation), self._template.names
        settings = {name: _sample(given[name]) for name in names if name in given}
        has_tools = bool(conversation.tools or conversation.late_tools)
        key = repr((settings, has_tools)).encode()
        if (traits := self._known.get(key)) is None:
            variables = settings | {"tools": TOOLS[:1] if has_tools else None}
            think_ids = {id for id in self._phases if isinstance(id, int)}
            traits = Probe(self._template, self._vendor, variables, self._think).traits(think_ids)
            self._known.put(key, traits, len(key) + 1000)
        return traits

    def render(self, script: Script) -> Rendering:
        conversation = script.conversation
        traits = self._traits(conversation)
        history = [message for group in script.groups for message in group]
        messages = [entry for message in history for entry in self._entries(message, traits)]
        tools = [tool.spec for tool in leading_tools(conversation, traits.rules)]
        loaded = {tool.name: _deferred(tool) for message in history for tool in message.tools}
        if script.first:
            # What was left out is stood in for by the least that gives the later groups their context.
            messages.insert(0, USER)
            tools = tools[:1]
        variables: Json = {"messages": messages, "tools": [*tools, *loaded.values()] or None}
        if conversation.effort and traits.efforts:
            variables["reasoning_effort"] = nearest_effort(conversation.effort, traits.efforts)
        text = self._run(variables | self._settings(conversation), script.prefill, traits)
        if not traits.rules.groups:
            pieces = split(text)
            return Rendering([pieces], [], [], self._phase(pieces[-3:], script.prefill))
        first, *turns = text.split(traits.header)
        *blocks, header = [split(first), *[split(traits.header + turn) for turn in turns]]
        if len(blocks) != len(script.groups) + bool(script.first):
            raise BadRequest("The model's chat template loses an assistant turn of this request.", "messages")
        return Rendering(blocks[bool(script.first) :], [], header, self._phase(header, script.prefill))

    def _run(self, variables: Json, prefill: Message | None, traits: Traits) -> str:
        if prefill is None:
            return self._template.run(variables | {"add_generation_prompt": True})
        entry = self._entries(prefill, traits)[0]
        open_field = "reasoning_content" if self._phases and not entry["content"] else "content"
        entry[open_field] = entry.get(open_field, "") + _CUT
        variables["messages"].append(entry)
        text, cut, _ = self._template.run(variables | {"add_generation_prompt": False}).partition(_CUT)
        if not cut:
            raise BadRequest("The model's chat template has no place for this prefill.", "messages")
        return text

    def _phase(self, header: list[Piece], prefill: Message | None) -> Phase:
        default: Phase = "undecided" if self._phases and not prefill else "answer"
        return next((self._phases[piece] for piece in reversed(header) if piece in self._phases), default)

    def _entries(self, message: Message, traits: Traits) -> list[Json]:
        """A message as templates expect it."""
        entry: Json = {"role": message.role}
        if Image in map(type, message.parts):
            entry["content"] = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in message.parts
            ]
        else:
            texts = [part for part in message.parts if part and isinstance(part, str)]
            entry["content"] = traits.separator.join(texts)
        if message.name:
            entry["name"] = message.name
        if message.role == "assistant":
            entry |= self._thoughts(message, entry["content"], traits)
            if message.calls:
                entry["tool_calls"] = [_call(call) for call in message.calls]
        elif message.role == "tool":
            entry["tool_call_id"] = message.call_id
            if message.tools:
                loads = [{"type": "tool_reference", "name": tool.name} for tool in message.tools]
                return [entry] * bool(entry["content"]) + [entry | {"content": loads}]
        return [entry]

    def _thoughts(self, message: Message, content: str, traits: Traits) -> Json:
        """Lift a leading think block, since a marked template's own search for one cannot match."""
        if message.reasoning:
            return {"reasoning_content": message.reasoning}
        opener, closer = self._think
        if self._phases and content.lstrip().startswith(opener) and closer in content:
            reasoning, _, content = content.partition(opener)[2].partition(closer)
            if traits.trims_thoughts:
                reasoning, content = reasoning.strip("\n"), content.lstrip("\n")
            return {"reasoning_content": reasoning, "content": content}
        return {}


def _sample(setting: Any) -> Any:
    """A probe runs the template some fifty times, so it gets only the start of a long setting."""
    if isinstance(setting, str):
        return setting[:_SAMPLE_LENGTH]
    if isinstance(setting, list):
        return [_sample(entry) for entry in setting[:1]]
    if isinstance(setting, dict):
        return {key: _sample(value) for key, value in islice(setting.items(), _SAMPLE_LENGTH)}
    return setting


def _call(call: Call) -> Json:
    """Arguments that are no object become one text argument, so that a broken call blocks nothing."""
    arguments: Any = jsontext.loads_object(call.arguments) if call.arguments.strip() else {}
    if arguments is None:
        arguments = {"arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _deferred(tool: Tool) -> Json:
    return tool.spec | {"function": tool.spec["function"] | {"defer_loading": True}}
