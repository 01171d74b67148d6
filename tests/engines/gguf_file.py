"""SmolLM2 as a GGUF file for llama-server, since the hub's checkpoint is safetensors."""

import json
import os
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file

from sideband.codec.files import find_model
from tests.families import SMOLLM

_TARGET = Path(__file__).parents[2] / ".cache" / "test-models" / "smollm2-f16.gguf"


def smollm_gguf():
    if not _TARGET.exists():
        _TARGET.parent.mkdir(parents=True, exist_ok=True)
        draft = _TARGET.with_suffix(f".{os.getpid()}")
        convert(find_model(SMOLLM, ["*.json", "model.safetensors"]), draft)
        draft.replace(_TARGET)
    return _TARGET


def convert(folder, target):
    import gguf  # only these tests need it

    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    for setting, key in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "rope_freq_base": "rope_theta",
        "layer_norm_rms_eps": "rms_norm_eps",
        "bos_token_id": "bos_token_id",
        "eos_token_id": "eos_token_id",
    }.items():
        getattr(writer, f"add_{setting}")(config[key])
    _add_tokenizer(writer, folder, gguf.TokenType)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights = weights[_paired_rows(len(weights), head_size)]
        kind = np.float16 if weights.ndim == 2 else np.float32
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", weights.astype(kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _paired_rows(count, head_size):
    """Rotation pairs a head's row with the one half a head on in the checkpoint, and the next in GGUF."""
    within = np.arange(count) % head_size
    return np.arange(count) - within + within // 2 + within % 2 * (head_size // 2)


def _add_tokenizer(writer, folder, types):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    spellings = {id: spelling for spelling, id in tokenizer["model"]["vocab"].items()}
    controls = {token["id"] for token in tokenizer["added_tokens"]}
    ids = range(len(spellings))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([spellings[id] for id in ids])
    writer.add_token_types([types.CONTROL if id in controls else types.NORMAL for id in ids])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"])
