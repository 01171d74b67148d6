"""The registry of formats. One name picks a renderer and a parser together."""

from collections.abc import Callable

from msgspec import Struct

from sideband.codec.formats.deepseek import DeepseekV4Parser, DeepseekV41Parser
from sideband.codec.formats.deepseek_prompt import DeepseekRenderer
from sideband.codec.formats.glm import GlmParser
from sideband.codec.formats.hermes import HermesParser
from sideband.codec.formats.kimi_k3 import KimiK3Parser
from sideband.codec.formats.kimi_k3_prompt import KimiK3Renderer
from sideband.codec.formats.minimax_m2 import MinimaxM2Parser
from sideband.codec.formats.minimax_m3 import MinimaxM3Parser
from sideband.codec.formats.qwen_xml import QwenXmlParser
from sideband.codec.parser import Parser
from sideband.codec.renderer import Renderer
from sideband.codec.vocabulary import Vocabulary
from sideband.errors import SetupError


class Format(Struct, frozen=True):
    name: str
    parser: type[Parser]
    # All of these stand in the chat template of a model of this format, or are tokens if it needs none.
    signs: tuple[str, ...]
    stops: tuple[str, ...] = ()  # beside the ones that the model's own files name
    enders: tuple[str, ...] = ()  # other tokens that can follow an assistant turn in a prompt
    # The token that begins the end of reasoning, where that is not the closing think token.
    reasoning_stop: str | None = None
    renderer: Callable[[Vocabulary, str], Renderer] | None = None  # takes the name of an effort table


_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")
_GLM_STOPS = ("<|user|>", "<|observation|>", "<|endoftext|>")
_DEEPSEEK_STOPS = ("<｜end▁of▁sentence｜>",)
_DEEPSEEK = ("｜DSML｜", "<｜latest_reminder｜>", "<｜User｜>", "<｜Assistant｜>", "<｜begin▁of▁sentence｜>")

# The first whose signs all match is taken.
_ALL = [
    Format(
        "kimi-k3",
        KimiK3Parser,
        ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>", "<|media_pad|>"),
        ("<|end_of_msg|>",),
        reasoning_stop="<|close|>",
        renderer=lambda vocabulary, _: KimiK3Renderer(vocabulary),
    ),
    Format(
        "deepseek-v4.1",
        DeepseekV41Parser,
        (*_DEEPSEEK, "<｜System｜>"),
        _DEEPSEEK_STOPS,
        renderer=lambda vocabulary, efforts: DeepseekRenderer(vocabulary, True, efforts),
    ),
    Format(
        "deepseek-v4",
        DeepseekV4Parser,
        _DEEPSEEK,
        _DEEPSEEK_STOPS,
        renderer=lambda vocabulary, efforts: DeepseekRenderer(vocabulary, False, efforts),
    ),
    Format("minimax-m3", MinimaxM3Parser, ("]<]minimax[>[", "<invoke name="), ("[e~[",)),
    Format("minimax-m2", MinimaxM2Parser, ("<minimax:tool_call>", "<invoke name="), ("[e~[",)),
    Format("glm", GlmParser, ("<tool_call>", "<arg_key>"), _GLM_STOPS, enders=("<|system|>",)),
    Format("qwen-xml", QwenXmlParser, ("<tool_call>", "<function=", "<parameter="), _QWEN_STOPS),
    Format("hermes", HermesParser, ("<tool_call>", '"arguments'), _QWEN_STOPS),
    Format("plain", Parser, ()),
]
FORMATS = {format.name: format for format in _ALL}


def choose_format(name: str | None, template: str | None, vocabulary: Vocabulary) -> Format:
    """The named format, checked against the tokenizer, or else the one that the model's files show."""
    if name is None:
        return next(
            format
            for format in _ALL
            if not _missing(format, vocabulary)
            and (format.renderer or all(sign in (template or "") for sign in format.signs))
        )
    if name not in FORMATS:
        raise SetupError(f"--format {name} is unknown; choose from {', '.join(FORMATS)}")
    if missing := _missing(FORMATS[name], vocabulary):
        raise SetupError(f"--format {name} does not fit this model: its tokenizer has no {missing[0]} token")
    return FORMATS[name]


def _missing(format: Format, vocabulary: Vocabulary) -> list[str]:
    needed = (*format.parser.markers, *(format.signs if format.renderer else ()))
    return [token for token in needed if token not in vocabulary.controls]
