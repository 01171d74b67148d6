"""The fixed texts of DeepSeek V4's and V4.1's prompts."""
# ruff: noqa: E501

# The three fields are the names of the calls, invoke and parameter tags.
TOOLS = """## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜{0}>" block like the following:

<｜DSML｜{0}>
<｜DSML｜{1} name="$TOOL_NAME">
<｜DSML｜{2} name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜{2}>
...
</｜DSML｜{1}>
<｜DSML｜{1} name="$TOOL_NAME2">
...
</｜DSML｜{1}>
</｜DSML｜{0}>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"""
AFTER_SCHEMAS = (
    "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n"
)
UPDATED_SCHEMAS = "\n\n### Updated Tool Schemas\n\n"

JSON_SCHEMA = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
JSON_OBJECT = "You are a helpful assistant designed to output JSON.\n## Response Format:\n\nReply with JSON object ONLY."

_ABSOLUTE = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.

"""
_BEYOND = """Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.

"""
# V4's checkpoints were trained on different texts, and their files do not say which.
EFFORT_TABLES = {
    "current": {"low": "", "high": _ABSOLUTE, "xhigh": _ABSOLUTE, "max": _BEYOND},
    "original": {"xhigh": "", "max": _ABSOLUTE},
}

V41_EFFORT = "Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
V41_EFFORTS = {
    level: V41_EFFORT.format(n) for level, n in (("low", 50), ("high", 75), ("xhigh", 75), ("max", 100))
}
