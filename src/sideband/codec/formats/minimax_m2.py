"""Calls of MiniMax M2. Only the outer tags are tokens.

<minimax:tool_call>
<invoke name="NAME">
<parameter name="KEY">VALUE</parameter>
</invoke>
</minimax:tool_call>
"""

from sideband.codec.scanner import END
from sideband.codec.text_tags import CLOSE, OPEN, TextTagParser


class MinimaxM2Parser(TextTagParser):
    markers = ("<minimax:tool_call>", "</minimax:tool_call>", "<think>", "</think>")
    call_openers = markers[:1]
    words = r"<[a-z_]+>"  # the vendor's tokenizer makes a token of the placeholder in `cat <filename>`
    call_starts = ("\n" + OPEN,)
    after_text = after_no_text = "\n"

    call_tag = '<invoke name="'
    value_tag = '<parameter name="'
    name_end = '">'
    end_call_tag = "</invoke>"
    value_padding = ""
    wrapper_ends = (CLOSE, END)

    def opener(self, name: str | None) -> tuple[str, ...]:
        return (f"{OPEN}\n{self.call_tag}" + ("" if name is None else f'{name}">\n'),)
