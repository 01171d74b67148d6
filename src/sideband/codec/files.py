"""A model's files, from a folder or the hub. No code from a model's repository is fetched or run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from sideband.errors import SetupError

_TEXT_FILES = (
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
)


def find_model(model: str, patterns: Sequence[str] = _TEXT_FILES) -> Path:
    """The folder that holds the model's files, downloaded first if `model` is a hub name."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if folder.is_file():
        raise SetupError(f"{model} is a file; give the model's folder, or its name on the hub")
    if model.startswith((".", "/", "~")):
        raise SetupError(f"there is no model folder at {model}")
    try:
        return Path(_snapshot(model, list(patterns)))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"{model} is neither a folder nor a model that the hub gives us: {cause}") from None


def _snapshot(model: str, patterns: list[str]) -> str:
    """The hub is asked only if the cache lacks a file, so a model that was fetched once needs no network."""
    # Slow to import, and a folder does not need it.
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

    try:
        get_cached_repo_tree(model)  # without the list of its files, part of a model would pass for all of it
        return snapshot_download(model, allow_patterns=patterns, local_files_only=True)
    except (CachedRepoTreeNotFoundError, LocalEntryNotFoundError):
        return snapshot_download(model, allow_patterns=patterns)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None


def read_config(path: Path) -> dict[str, Any]:
    """A JSON file's object; an absent file reads as empty."""
    try:
        return msgspec.json.decode(read_text(path), type=dict[str, Any]) if path.exists() else {}
    except msgspec.DecodeError as error:
        raise SetupError(f"cannot read {path}: {error}") from None
