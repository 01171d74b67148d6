"""Calls of Qwen3.5 and later, and of Qwen3-Coder. Only the outer tags are tokens.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

from sideband.codec.arguments import LITERALS
from sideband.codec.text_tags import CLOSE, OPEN, TextTagParser


class QwenXmlParser(TextTagParser):
    markers = ("<tool_call>", "</tool_call>")
    call_openers = markers[:1]
    literals = LITERALS | {"True": "true", "False": "false", "None": "null"}  # as 3.5 and Coder print them
    call_starts = ("\n" + OPEN, "\n\n" + OPEN)
    after_text = "\n\n"

    call_tag = "<function="
    value_tag = "<parameter="
    name_end = ">"
    end_call_tag = "</function>"
    value_padding = "\n"
    wrapper_ends = (CLOSE,)

    def opener(self, name: str | None) -> tuple[str, ...]:
        # The `=` is left to the model, since it shares a token with the start of most names.
        return (f"{OPEN}\n<function" + ("" if name is None else f"={name}>\n"),)
