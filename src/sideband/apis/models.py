"""The served model as the openai SDK, the anthropic SDK and Codex each list it, in one body."""

from typing import Any

from msgspec.json import encode

# Codex uses these in place of its own.
CODEX_INSTRUCTIONS = """\
You are a coding agent. You work in the user's project through the tools that you are given.

- Read the relevant code before you change it, and follow the project's conventions and any AGENTS.md.
- Keep going until the task is done. When you say that you will do something, call the tool in that turn.
- Change only what the task needs. Never undo changes that you did not make, and run nothing destructive \
unless the user asked for it.
- Check your work by running it or its tests. End with a short, truthful account of what you did.

Edit files with the `apply_patch` tool. Its `input` is one patch, in this form:

*** Begin Patch
*** Add File: docs/new.md
+Every line of a new file starts with a plus.
*** Update File: src/app.py
@@ def greet(name):
     greeting = "Hello"
-    return greeting
+    return f"{greeting}, {name}"
*** Delete File: old.txt
*** End Patch

Paths are relative to the working directory. In an update, each change starts with `@@`, which may name a \
line above it. Every line after that starts with a space (unchanged), `-` (removed) or `+` (added). Copy \
unchanged and removed lines exactly, and give about three unchanged lines on each side. To rename a file, \
put `*** Move to: <path>` directly after its `*** Update File:` line.
"""
_CODEX_EFFORTS = ("low", "medium", "high", "xhigh")


def model_list(name: str, context_length: int, vision: bool) -> bytes:
    page = {"has_more": False, "first_id": name, "last_id": name}
    catalog = [_codex_entry(name, context_length, vision)]
    return encode(
        {"object": "list", "data": [_entry(name, context_length, vision)], **page, "models": catalog}
    )


def model_entry(name: str, context_length: int, vision: bool) -> bytes:
    return encode(_entry(name, context_length, vision))


def _entry(name: str, context_length: int, vision: bool) -> dict[str, Any]:
    # A model's release date is not known here, so it is given as the epoch.
    return {
        "id": name,
        "object": "model",
        "type": "model",
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
        "owned_by": "sideband",
        "display_name": name,
        "lifecycle": "active",
        "max_input_tokens": context_length,
        "max_model_len": context_length,
        "input_modalities": _modalities(vision),
    }


def _codex_entry(name: str, context_length: int, vision: bool) -> dict[str, Any]:
    return {
        "slug": name,
        "display_name": name,
        "supported_reasoning_levels": [{"effort": e, "description": e.capitalize()} for e in _CODEX_EFFORTS],
        "default_reasoning_level": "high",
        "shell_type": "unified_exec",
        "visibility": "list",
        "supported_in_api": True,
        "priority": 1,
        "base_instructions": CODEX_INSTRUCTIONS,
        "support_verbosity": False,
        "apply_patch_tool_type": "freeform",
        "truncation_policy": {"mode": "tokens", "limit": min(10_000, context_length // 4)},
        "context_window": context_length,
        "experimental_supported_tools": [],
        "input_modalities": _modalities(vision),
    }


def _modalities(vision: bool) -> list[str]:
    return ["text", "image"] if vision else ["text"]
