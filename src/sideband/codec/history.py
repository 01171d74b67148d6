"""Fits a client's messages to what a format has a place for, without losing or moving any."""

from itertools import groupby

from msgspec.structs import replace

from sideband.codec.renderer import Group, Rules
from sideband.conversation import Conversation, Image, Message, Part, Tool

_SPEAKERS = ("user", "assistant", "tool")


def split_groups(messages: tuple[Message, ...]) -> list[Group]:
    starts = [index for index, message in enumerate(messages) if message.role == "assistant"]
    return [messages[start:end] for start, end in zip([0, *starts], [*starts, len(messages)], strict=True)]


def has_user_turn(group: Group, rules: Rules) -> bool:
    """Whether the group, once fitted, holds a user message."""
    roles = [message.role for message in group]
    if "user" in roles or "tool" in roles or rules.system == "anywhere":
        return "user" in roles
    return any(message.role == "user" for message in fit(group, rules, vision=False))


def leading_tools(conversation: Conversation, rules: Rules) -> tuple[Tool, ...]:
    """The tools to declare at the start: the request's, and late ones that cannot be declared in place."""
    tools = conversation.tools or ()
    if not conversation.late_tools:
        return tools
    late = [t for m in conversation.messages if m.tools and not _declares(m, rules) for t in m.tools]
    return tuple({tool.name: tool for tool in (*tools, *late)}.values())


def fit(group: Group, rules: Rules, vision: bool) -> Group:
    messages = [_fit_message(message, rules, vision) for message in _results_in_call_order(group)]
    if rules.system == "anywhere":
        return messages
    # A system message that stood among results no longer parts them.
    return _results_in_call_order(_join_systems(messages, rules.system == "first"))


def calls_in_id_order(group: Group) -> Group:
    if not group or len(group[0].calls) < 2:
        return group
    return replace(group[0], calls=tuple(sorted(group[0].calls, key=lambda call: call.id))), *group[1:]


def _declares(message: Message, rules: Rules) -> bool:
    return ("tool" if message.role == "tool" else "system") in rules.late_tools


def _fit_message(message: Message, rules: Rules, vision: bool) -> Message:
    if message.role not in _SPEAKERS and message.role not in rules.own_roles:
        message = replace(message, role="system")
    if message.tools and not _declares(message, rules):
        message = replace(message, parts=result_parts(message), tools=())
    if not (vision and message.role in rules.image_slots) and Image in map(type, message.parts):
        parts = tuple([part if isinstance(part, str) else rules.image_note for part in message.parts])
        message = replace(message, parts=parts)
    return message


def result_parts(message: Message) -> tuple[Part, ...]:
    """A message's parts; a tool search's result that has none names the tools that it loaded."""
    if message.role != "tool" or any(message.parts) or not message.tools:
        return message.parts
    return ("Loaded tools: " + ", ".join(tool.name for tool in message.tools),)


def _results_in_call_order(group: Group) -> Group:
    """Most formats pair results with calls by position alone. A run with an unknown id stays as sent."""
    if not group or len(group[0].calls) < 2:
        return group
    order = {call.id: position for position, call in enumerate(group[0].calls)}
    ordered: list[Message] = []
    for is_result, messages in groupby(group, lambda message: message.role == "tool"):
        run = list(messages)
        if is_result and all(message.call_id in order for message in run):
            run.sort(key=lambda message: order[message.call_id or ""])
        ordered += run
    return ordered


def _join_systems(messages: list[Message], keep_first: bool) -> list[Message]:
    """A system message with no place joins the message before it, or else the one after.

    A user turn of its own is the last resort, since some templates then drop the loop's reasoning.
    """
    runs: list[list[Message]] = []
    hosts: list[Message | None] = []  # the message that each run becomes; None while it has found no place
    for message in messages:
        if message.role == "system" and runs and runs[-1][-1].role in ("system", "user", "tool"):
            runs[-1].append(message)
        elif hosts and hosts[-1] is None:
            runs[-1].append(message)
            hosts[-1] = message
        else:
            leads = keep_first and (not runs or runs[-1][0].role == "root")
            runs.append([message])
            hosts.append(message if message.role != "system" or leads else None)
    return [
        host if host and len(run) == 1 else replace(host or Message("user"), parts=_joined_parts(run))
        for host, run in zip(hosts, runs, strict=True)
    ]


def _joined_parts(run: list[Message]) -> tuple[Part, ...]:
    """A blank line joins one message's last text to the next one's first."""
    joins: list[list[str] | Image] = []
    for message in run:
        for index, part in enumerate(filter(None, message.parts)):
            if isinstance(part, Image):
                joins.append(part)
            elif index == 0 and joins and isinstance(joins[-1], list):
                joins[-1].append(part)
            else:
                joins.append([part])
    return tuple(["\n\n".join(join) if isinstance(join, list) else join for join in joins])
