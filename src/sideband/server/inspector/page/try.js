// The box that talks to the model as any client would, and answers its calls with a made-up result.

import { ask } from "./api.js";
import { $, count, fill, h } from "./dom.js";

const TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "Get the current weather in a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};
const RESULT = '{"temperature_c": 21, "sky": "clear"}';
const MAX_TURNS = 4; // for one message, since a model may call for ever
const MAX_TOKENS = 4096;
let tools;
let messages = [];

export function offerTool(takesTools) {
  tools = takesTools ? [TOOL] : undefined;
  const hint = takesTools
    ? "The model gets a get_weather tool, and a made-up result for each call."
    : "This model has no known call syntax, so it gets no tool.";
  if ($("hint").textContent !== hint) fill($("hint"), hint);
}

function say(who, text, usage) {
  const cached = usage?.prompt_tokens_details?.cached_tokens ?? 0;
  const note = usage && h("span.quiet", `${count(cached)} of ${count(usage.prompt_tokens)} cached`);
  $("exchange").append(h(`div.line.${who}`, h("h4", who), h("p", text), note));
  $("exchange").scrollTop = $("exchange").scrollHeight;
}

/** Runs one turn, and says whether the model awaits results. */
async function turn(history) {
  const request = { model: "any", messages: history, tools, max_tokens: MAX_TOKENS };
  const { choices, usage } = await ask("v1/chat/completions", request);
  const { message } = choices[0];
  const calls = message.tool_calls ?? [];
  history.push(message);
  if (message.content || !calls.length) say("model", message.content || "(no text)", calls.length ? null : usage);
  for (const call of calls) {
    const content = call.function.name === TOOL.function.name ? RESULT : "There is no such tool.";
    say("call", `${call.function.name} ${call.function.arguments}`, call === calls[0] ? usage : null);
    say("result", content);
    history.push({ role: "tool", tool_call_id: call.id, content });
  }
  return calls.length > 0;
}

function setBusy(busy) {
  $("send").disabled = $("restart").disabled = busy;
  dispatchEvent(new Event("turns-changed"));
}

$("compose").addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = $("message").value;
  const history = [...messages, { role: "user", content }];
  $("message").value = "";
  $("message").focus();
  $("restart").hidden = false;
  location.hash = ""; // follow the newest turn
  say("you", content);
  setBusy(true);
  try {
    for (let left = MAX_TURNS; left > 0 && (await turn(history)); left--);
    messages = history;
  } catch (error) {
    say("error", error.message);
    $("message").value ||= content;
  }
  setBusy(false);
});

$("restart").addEventListener("click", () => {
  messages = [];
  fill($("exchange"));
  $("restart").hidden = true;
  $("compose").reset();
  $("message").focus();
});
