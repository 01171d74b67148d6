"""The forward pass of a dense Llama-shaped or Granite model, in float32."""

import mmap
import re
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sideband.codec.files import read_config
from sideband.engines.embedded.shape import ADVICE, Shape
from sideband.errors import SetupError

Floats = NDArray[np.float32]

_KNOWN = re.compile(
    r"(lm_head|embed_tokens|norm)\.weight|.*\.inv_freq|layers\.\d+\."
    r"((self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.(weight|bias)"
    r"|(self_attn\.[qk]_norm|(input|post_attention)_layernorm)\.weight)"
)


class Decoder:
    def __init__(self, shape: Shape, folder: Path) -> None:
        self.shape = shape
        self._frequencies = np.float32(shape.rope_theta) ** -(
            np.arange(0, shape.head_dim, 2, dtype=np.float32) / shape.head_dim
        )
        try:
            self._weights = _read_weights(folder)
            if shape.tie_word_embeddings:
                self._weights.setdefault("lm_head.weight", self._weights["embed_tokens.weight"])
            self.logits(self.forward([0], self.new_state(1), 0))  # finds a missing or misshapen tensor
        except (OSError, SafetensorError, KeyError, ValueError, TypeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise SetupError(f"the embedded engine cannot load {folder}: {cause}; {ADVICE}") from None

    def new_state(self, positions: int) -> Floats:
        """Keys and values by layer, kind, head and position. Mapped, so only the part in use takes memory."""
        shape = self.shape
        pages = mmap.mmap(-1, positions * shape.token_bytes, flags=mmap.MAP_PRIVATE)
        return np.frombuffer(pages, np.float32).reshape(
            shape.num_hidden_layers, 2, shape.num_key_value_heads, positions, shape.head_dim
        )

    def forward(self, ids: list[int], state: Floats, start: int) -> Floats:
        """Add ids to the state from position `start` on, and give the last one's hidden vector."""
        residual = self.shape.residual_multiplier
        angles = np.arange(start, start + len(ids), dtype=np.float32)[:, None] * self._frequencies
        rotation = np.cos(angles), np.sin(angles)
        x = self._weights["embed_tokens.weight"][ids] * self.shape.embedding_multiplier
        for index, layer_state in enumerate(state[:, :, :, : start + len(ids)]):
            layer = f"layers.{index}."
            normed = self._norm(x, layer + "input_layernorm")
            x += residual * self._attend(normed, layer + "self_attn.", layer_state, rotation)
            normed = self._norm(x, layer + "post_attention_layernorm")
            half = 0.5 * self._linear(normed, layer + "mlp.gate_proj")
            gated = half * (1 + np.tanh(half)) * self._linear(normed, layer + "mlp.up_proj")  # SiLU
            x += residual * self._linear(gated, layer + "mlp.down_proj")
        return x[-1:]

    def logits(self, hidden: Floats) -> Floats:
        return self._linear(self._norm(hidden, "norm"), "lm_head").ravel() / self.shape.logits_scaling

    def _attend(self, x: Floats, prefix: str, state: Floats, rotation: tuple[Floats, Floats]) -> Floats:
        count, (keys, values) = len(x), state
        queries = _rotate(self._heads(x, prefix + "q"), *rotation) * self.shape.attention_multiplier
        keys[:, -count:] = _rotate(self._heads(x, prefix + "k"), *rotation)
        values[:, -count:] = self._heads(x, prefix + "v")
        groups, positions, width = keys.shape
        scores = queries.reshape(groups, -1, width) @ keys.swapaxes(1, 2)
        future = np.triu(np.full((count, count), -np.inf, np.float32), 1)
        scores.reshape(-1, count, positions)[:, :, -count:] += future
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        mixed = scores @ values / scores.sum(-1, keepdims=True)
        return self._linear(
            mixed.reshape(-1, count, width).swapaxes(0, 1).reshape(count, -1), prefix + "o_proj"
        )

    def _heads(self, x: Floats, name: str) -> Floats:
        heads = self._linear(x, name + "_proj").reshape(len(x), -1, self.shape.head_dim).swapaxes(0, 1)
        return self._norm(heads, name + "_norm") if name + "_norm.weight" in self._weights else heads

    def _linear(self, x: Floats, name: str) -> Floats:
        product = (self._weights[name + ".weight"] @ x.T).T  # faster than `x @ weight.T`
        if (bias := self._weights.get(name + ".bias")) is not None:
            product += bias
        return product

    def _norm(self, x: Floats, name: str) -> Floats:
        size: Floats = np.sqrt(np.mean(x * x, -1, keepdims=True) + self.shape.rms_norm_eps)
        return x / size * self._weights[name + ".weight"]


def _rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    first, second = np.split(x, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _read_weights(folder: Path) -> dict[str, Floats]:
    """Under Llama's names, without the leading `model.`."""
    shards = read_config(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    weights: dict[str, Floats] = {}
    for shard in set(shards) or ["model.safetensors"]:
        with safe_open(folder / shard, "numpy") as file:
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                tensor = file.get_tensor(name).astype(np.float32)
                name = name.removeprefix("model.").replace("shared_mlp.output_linear", "mlp.down_proj")
                layer, fused, rest = name.partition("shared_mlp.input_linear")
                names = [f"{layer}mlp.{part}_proj{rest}" for part in ("gate", "up")] if fused else [name]
                weights.update(zip(names, np.split(tensor, len(names)), strict=True))
    if unknown := [name for name in weights if not _KNOWN.fullmatch(name)]:
        raise ValueError(f"it has no use for the tensor {unknown[0]}")
    return weights
