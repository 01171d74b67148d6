// The open turn. Its frame is built once, so that a running turn's news leaves the reader's place alone.

import { ask } from "./api.js";
import { $, clock, count, duration, fill, h, set } from "./dom.js";
import { notes } from "./list.js";
import { Pager, spell } from "./tokens.js";

const ENDINGS = { stop: "ended by itself", calls: "ended with calls", stop_string: "ended at a stop string" };
const NO_REPLY = {
  running: "The reply is shown when the turn ends.",
  cancelled: "The client left before the turn ended.",
  error: "The turn ended in an error.",
};
const REJOIN_TOKENS = 8;
let frame, wanted;

/** `summary` is the turn's line in the list, if it has one. The turn is fetched whenever that changes. */
export async function showTurn(number, summary) {
  const state = JSON.stringify([number, summary]);
  if (state === wanted || (!summary && frame && frame.number === number)) return;
  wanted = state;
  try {
    if (!number) return showInstead("A turn opens here, with its prompt as the model saw it.");
    const turn = await ask(`inspector/turns/${number}`);
    if (state !== wanted) return;
    if (frame?.number !== number || frame.request !== turn.summary.request) frame = new Frame(turn);
    frame.update(turn);
  } catch (error) {
    if (state !== wanted) return;
    if (!error.status) wanted = null; // it is asked for again with the next poll
    showInstead(error.message);
  }
}

function showInstead(message) {
  frame = null;
  fill($("turn"), h("p.empty", message));
}

class Frame {
  #head = h("div");
  #reply = set(h("div.reply"), { tabIndex: 0, role: "group", ariaLabel: "Parsed reply" });
  #tries = h("div.tries");

  constructor(turn) {
    this.number = turn.summary.number;
    this.request = turn.summary.request;
    this.pager = (part, label) => new Pager(`inspector/turns/${this.number}/${part}`, turn.page, label);
    this.prompt = this.pager("prompt", "Prompt");
    this.output = this.pager("output", "Raw output");
    const forced = turn.forced > 0 && h("span.aside", `the first ${count(turn.forced)} forced`);
    fill(
      $("turn"),
      this.#head,
      turn.miss && miss(turn, () => this.prompt.reveal(turn.prefix.token)),
      h("section.prompt", h("h3", "Prompt", h("span.aside", lineage(turn)), legend()), this.prompt.element),
      h(
        "div.pair",
        h("section.output", h("h3", "Raw output", forced), this.output.element),
        h("section", h("h3", "Parsed reply"), h("div.box", this.#reply)),
      ),
      this.#tries,
    ).scrollTop = 0;
  }

  update(turn) {
    const { summary } = turn;
    // An engine counts an image's tokens too, and then its count is no position in our prompt.
    const cached = summary.prompt === turn.prompt + turn.forced ? summary.cached : null;
    const marks = new Map();
    if (cached) marks.set(cached, "cache-ends");
    if (turn.miss) marks.set(turn.prefix.token, "parts");
    fill(this.#head, head(summary));
    this.prompt.update(turn.prompt, { replayed: turn.replayed, marks, cached });
    this.output.update(turn.output);
    fill(this.#reply, turn.reply?.length ? turn.reply.map(block) : h("p.absent", NO_REPLY[summary.outcome] ?? "Empty."));
    for (let number = this.#tries.children.length + 1; number <= turn.discarded.length; number++) {
      const { fault, detail, length } = turn.discarded[number - 1];
      const title = `Discarded try ${number}`;
      const pager = this.pager(`try-${number}`, title);
      this.#tries.append(h("section", h("h3", title, h("span.aside.warn", fault, detail && `: ${detail}`)), pager.element));
      pager.update(length);
    }
  }
}

function head(turn) {
  const share = turn.cached !== null && h("small", `${Math.floor((100 * turn.cached) / turn.prompt)}%`);
  const facts = [
    ["Prompt", count(turn.prompt)],
    ["Cached", turn.cached === null ? "–" : count(turn.cached), share],
    ["Output", count(turn.output)],
    ["First token", duration(turn.first_token)],
    ["Total", duration(turn.seconds)],
  ];
  const about = [turn.api, clock(turn.started), ENDINGS[turn.outcome], turn.replica, turn.request];
  return [
    h("div.title", h("h2", `Turn ${turn.number}`), notes(turn), h("span.quiet", about.filter(Boolean).join(" · "))),
    h("dl", facts.map(([name, ...value]) => h("div", h("dt", name), h("dd", value)))),
    turn.error && h("p.callout.bad", turn.error),
    turn.recoveries.length > 0 && h("p.callout", `Recovered: ${turn.recoveries.join(", ")}`),
  ];
}

function lineage({ summary, prefix }) {
  const unknown = `not compared with the last: ${prefix.reason}`;
  return { new: "starts a conversation", extends: "extends the last turn", unknown }[summary.prefix];
}

function legend() {
  const checked = document.body.classList.contains("edges");
  const onchange = () => document.body.classList.toggle("edges");
  return h(
    "span.legend",
    h("bdi.control", "control token"),
    h("bdi.text.replayed", "replayed ids"),
    h("bdi.text", "text"),
    h("label", set(h("input"), { type: "checkbox", checked, onchange }), "token edges"),
  );
}

function miss({ miss: sides, prefix }, reveal) {
  const reason = prefix.message === null ? prefix.reason : prefix.reason.replace("message", `message ${prefix.message}`);
  const where = `${sides.old ? "at" : "at or after"} token ${count(prefix.token)}`;
  const shared = prefix.token - sides.start;
  const ends = rejoin(sides.old ?? [], sides.new, shared);
  const side = (name, kind) => {
    const part = (from, to) => spell(sides[kind].slice(from, to), sides.start + from);
    const parts = sides[kind] && [
      h("span.shared", sides.start > 0 && "…", part(0, shared)),
      h(`span.${kind}`, part(shared, ends[kind])),
      h("span.shared", part(ends[kind])),
    ];
    return h("div.box", h("h4", name), h("pre.tokens", parts ?? h("span.absent", "Its ids are no longer in memory.")));
  };
  const link = set(h("button.link", "Show in the prompt"), { onclick: reveal });
  return h(
    "section.miss",
    h("h3", "Miss", h("span.aside.warn", `${reason}, ${where}`), link),
    h("div.pair", side("The last prompt", "old"), side("This prompt", "new")),
  );
}

/** Where each side's difference ends: at the first stretch after `start` that both have. */
function rejoin(old, fresh, start) {
  const stretches = (tokens) => tokens.map((_, at) => String(tokens.slice(at, at + REJOIN_TOKENS)));
  const [olds, news] = [stretches(old), stretches(fresh)];
  for (let at = start; at + REJOIN_TOKENS <= fresh.length; at++) {
    const found = olds.indexOf(news[at], start);
    if (found >= 0) return { old: found, new: at };
  }
  return { old: old.length, new: fresh.length };
}

function block({ kind, name, text }) {
  return h(`div.block.${kind.replace(" ", "-")}`, h("h4", kind), h("pre", name && h("b", name, " "), text));
}
