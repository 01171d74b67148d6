"""What config.json says of a model, and whether this machine can run it. No weights are needed yet."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from sideband.errors import SetupError

_TYPES = ("llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid")
_MAX_JOBS = 4
ADVICE = "serve it with a real engine and name that with --engine KIND=TARGET"


class Shape(Struct, kw_only=True):
    """Named as in config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0
    head_dim: int = 0
    max_position_embeddings: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] = 0
    # Granite's scales.
    attention_multiplier: float = 0
    embedding_multiplier: float = 1
    residual_multiplier: float = 1
    logits_scaling: float = 1

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        self.attention_multiplier = self.attention_multiplier or self.head_dim**-0.5

    @property
    def token_bytes(self) -> int:
        """Of one position's keys and values."""
        return 4 * self.num_hidden_layers * 2 * self.num_key_value_heads * self.head_dim

    @property
    def weight_bytes(self) -> int:
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        layers = self.num_hidden_layers * (attention + 3 * self.intermediate_size)
        return 4 * self.hidden_size * (layers + self.vocab_size * (2 - self.tie_word_embeddings))


class Plan(Struct, frozen=True):
    context_length: int
    jobs: int  # that run at once; the rest wait in order


def read_shape(model: str, config: dict[str, Any]) -> Shape:
    """Refuses whatever the decoder would compute wrongly."""
    config = {key: value for key, value in config.items() if value is not None}
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config |= rope
    kind = config.get("model_type")
    granite_4 = kind == "granitemoehybrid"
    lacking = {
        f"the architecture {kind}" if kind else "a model without a type in config.json": kind not in _TYPES,
        "quantised weights": "quantization_config" in config,
        "a mixture of experts": config.get("num_local_experts"),
        "layers other than full attention": set(config.get("layer_types", ["mamba"] * granite_4))
        - {"attention", "full_attention"},
        "a sliding window": config.get("sliding_window") and config.get("use_sliding_window", True),
        "rope scaling": rope.get("rope_type", rope.get("type", "default")) != "default",
        "positions other than plain rope": config.get("partial_rotary_factor", 1) != 1
        or (granite_4 and config.get("position_embedding_type") != "rope"),
        "an activation other than SiLU": config.get("hidden_act", "silu") != "silu",
    }
    for feature, present in lacking.items():
        if present:
            raise SetupError(f"the embedded engine cannot run {model} ({feature}); {ADVICE}")
    try:
        return msgspec.convert(config, Shape)
    except (msgspec.ValidationError, ZeroDivisionError) as error:
        raise SetupError(f"cannot read the config.json of {model}: {error}") from None


def plan_memory(shape: Shape, asked: int | None) -> Plan:
    """Half of what the weights leave holds a full context for each running job, and one for prefixes."""
    tokens = (_machine_bytes() - shape.weight_bytes) // 2 // shape.token_bytes
    if tokens < 1024:
        size = f"{shape.weight_bytes / 1e9:.1f} GB"
        raise SetupError(f"the embedded engine has too little memory for {size} of weights; {ADVICE}")
    most = min(shape.max_position_embeddings, tokens // 2)
    if asked and asked > most:
        raise SetupError(
            f"--context-length is {asked}, but this model and this machine's memory allow {most}"
        )
    length = asked or most
    return Plan(length, min(tokens // length - 1, _MAX_JOBS))


def _machine_bytes() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's
        with suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(sizes)
