"""Everything that a model's files say about its tokens, its format and its defaults."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from sideband.codec.files import find_model, read_config, read_text
from sideband.codec.formats import choose_format
from sideband.codec.formats.deepseek_texts import EFFORT_TABLES
from sideband.codec.renderer import Renderer
from sideband.codec.template_renderer import TemplateRenderer
from sideband.codec.vocabulary import Vocabulary
from sideband.conversation import Sampling
from sideband.errors import SetupError

_MEDIA = re.compile("image|video|audio|media|vision")
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty")


class Model:
    def __init__(
        self,
        source: str,
        name: str | None = None,
        format: str | None = None,
        chat_template: Path | None = None,
        effort_table: str = "current",
    ) -> None:
        if effort_table not in EFFORT_TABLES:
            raise SetupError(f"--effort-table must be one of {', '.join(EFFORT_TABLES)}")
        folder = find_model(source)
        config = read_config(folder / "config.json")
        generation = read_config(folder / "generation_config.json")
        tokenizer = read_config(folder / "tokenizer_config.json")
        template = read_text(chat_template) if chat_template else _template(folder, tokenizer)
        tokens = _token_variables(read_config(folder / "special_tokens_map.json") | tokenizer)

        self.name = name or (folder.resolve().name if Path(source).expanduser().is_dir() else source)
        self.vocabulary = vocabulary = Vocabulary.load(folder, tokenizer)
        self.format = choose_format(format, template, vocabulary)
        self.renderer: Renderer
        if self.format.renderer and chat_template:
            raise SetupError(f"{self.format.name} is rendered in code and takes no --chat-template")
        if self.format.renderer:
            self.renderer = self.format.renderer(vocabulary, effort_table)
        elif template:
            self.renderer = TemplateRenderer(template, tokens, vocabulary, self.format.parser.think)
        else:
            raise SetupError(f"{source} has no chat template; give one with --chat-template")

        listed = generation.get("eos_token_id", config.get("eos_token_id"))
        stops = [id for id in (listed if isinstance(listed, list) else [listed]) if isinstance(id, int)]
        self.stop_ids = frozenset(stops) | self.control_ids((*self.format.stops, tokens.get("eos_token", "")))
        reasoning_stop = self.format.reasoning_stop or self.format.parser.think[1]
        self.reasoning_stop_ids = self.control_ids((reasoning_stop,))
        self.media_ids = self.control_ids(tuple(filter(_MEDIA.search, vocabulary.controls)))
        self.sampling = _sampling(generation)
        self.context_length: int | None = (config.get("text_config") or config).get("max_position_embeddings")
        # Equal only for gateways that may replay each other's ids.
        identity = self.name, self.format.name, self.renderer.fingerprint, vocabulary.fingerprint
        self.fingerprint = sha256(msgspec.msgpack.encode(identity)).digest()

    def control_ids(self, spellings: tuple[str, ...]) -> frozenset[int]:
        """The ids of those spellings that are tokens of this model."""
        controls = self.vocabulary.controls
        return frozenset([controls[spelling] for spelling in spellings if spelling in controls])


def _template(folder: Path, tokenizer: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    config = tokenizer if tokenizer.get("chat_template") else read_config(folder / "chat_template.json")
    template = config.get("chat_template")
    if isinstance(template, list):
        named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        template = named.get("default")
    return template if isinstance(template, str) else None


def _token_variables(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its kin, which a file gives as a spelling or as an object that holds one."""
    given = {key: value for key, value in config.items() if key.endswith("_token")}
    given |= {key: value.get("content") for key, value in given.items() if isinstance(value, dict)}
    return {key: value for key, value in given.items() if isinstance(value, str)}


def _sampling(generation: dict[str, Any]) -> Sampling:
    try:
        return msgspec.convert({key: generation.get(key) for key in _SAMPLING_DEFAULTS}, Sampling)
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot read generation_config.json: {error}") from None
