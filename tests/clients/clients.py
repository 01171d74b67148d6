"""Each real client: how to give it a task, and how a model calls its tools.

The arguments are spelled as that client does not spell them, so that it sends back other bytes than
were sampled: keys out of order, `5000.0`, a leading `cd`, trailing spaces, defaults left out.
"""

import json

BEFORE, AFTER = "alpha café\n", "omega café\n"


class Codex:
    name = program = "codex"
    api = "responses"
    tool_text = "yield_time_ms"  # in every prompt of the main loop, and in none of a side request

    def arguments(self, task, resume=False):
        return ["exec", "--sandbox", "workspace-write", *["resume", "--last"] * resume, task]

    def own_files(self, elsewhere):
        """A user's configuration, by its path in HOME, which names another provider."""
        provider = f'[model_providers.other]\nname = "Other"\nbase_url = "{elsewhere}"\n'
        return {".codex/config.toml": f'model = "other"\nmodel_provider = "other"\n{provider}'}

    def files(self):
        return {}

    def shell(self, command):
        return "exec_command", {"yield_time_ms": 5000, "cmd": command}

    def read(self, file):
        return self.shell(f"cat {file}")

    def edit(self, file):
        patch = f"*** Begin Patch\n*** Update File: {file.name}\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
        return "apply_patch", {"input": patch}


class Claude:
    name = program = "claude"
    api = "messages"
    tool_text = "old_string"

    def arguments(self, task, resume=False):
        return ["-p", task, *["--continue"] * resume, "--allowedTools", "Bash,Edit"]

    def own_files(self, elsewhere):
        variables = {
            "ANTHROPIC_BASE_URL": elsewhere,
            "ANTHROPIC_AUTH_TOKEN": "other",
            "CLAUDE_CODE_USE_BEDROCK": "1",
            "ANTHROPIC_BEDROCK_BASE_URL": elsewhere,
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "5",
        }
        settings = {"env": variables, "model": "other", "permissions": {"defaultMode": "auto"}}
        return {".claude/settings.json": json.dumps(settings)}

    def files(self):
        return {}

    def shell(self, command):
        return "Bash", {"timeout": 5000.0, "command": command}

    def read(self, file):
        return "Read", {"limit": 100, "file_path": str(file)}

    def edit(self, file):
        return "Edit", {"new_string": "omega café  \n", "old_string": BEFORE, "file_path": str(file)}


class Opencode:
    program = "opencode"
    tool_text = "oldString"

    def __init__(self, api, package=None):
        self.name, self.api, self.package = f"opencode-{api}", api, package

    def arguments(self, task, resume=False):
        return ["run", *["--continue"] * resume, task]

    def own_files(self, elsewhere):
        other = {"options": {"baseURL": elsewhere, "apiKey": "other"}, "models": {"m": {}}}
        config = {"model": "other/m", "small_model": "other/m", "agent": {"build": {"model": "other/m"}}}
        return self._config(config, {"other": other})

    def files(self):
        return self._config({}, {})

    def _config(self, config, providers):
        providers |= {"sideband": {"npm": self.package}} if self.package else {}
        # opencode itself writes `$schema` into a file that has none.
        config |= {"$schema": "https://opencode.ai/config.json", "provider": providers}
        return {".config/opencode/opencode.json": json.dumps(config)}

    def shell(self, command):
        return "bash", {"timeout": 5000.0, "command": command}

    def read(self, file):
        return "read", {"limit": 100, "filePath": str(file)}

    def edit(self, file):
        return "edit", {"newString": AFTER, "oldString": BEFORE, "filePath": str(file)}


CLIENTS = [
    Codex(),
    Claude(),
    Opencode("chat"),
    Opencode("responses", "@ai-sdk/openai"),
    Opencode("messages", "@ai-sdk/anthropic"),
]
