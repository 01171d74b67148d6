// Tokens on the screen, one page at a time. Only the gateway's word makes one a control token.

import { ask } from "./api.js";
import { bands, count, fill, h, plural, set } from "./dom.js";

/** `replayed` lists ranges of positions, and `marks` maps a position to the kind of mark before it. */
export function spell(tokens, start, { replayed = [], marks = new Map() } = {}) {
  const ranges = replayed.filter(([from, to]) => to > start && from < start + tokens.length);
  const runs = [];
  let lastKind;
  tokens.forEach(([id, text, control], index) => {
    const at = start + index;
    const isReplayed = ranges.some(([from, to]) => from <= at && at < to);
    const kind = `bdi.${control ? "control" : "text"}${isReplayed ? ".replayed" : ""}`;
    if (marks.has(at)) runs.push(h(`span.mark.${marks.get(at)}`));
    // Each run is isolated, so that no text can reorder the control tokens around it.
    if (kind !== lastKind || control || marks.has(at)) runs.push(set(h((lastKind = kind)), { dir: "ltr" }));
    runs.at(-1).append(set(h("span", text), { title: `token ${count(at)} · id ${id ?? "hidden"}` }));
  });
  return runs;
}

/** A part of a turn. It opens at its end, and follows the end as it grows until the reader leaves it. */
export class Pager {
  #path;
  #page;
  #length = 0;
  #start = null; // null follows the end
  #look = {};
  #latest;
  #text = set(h("pre.tokens"), { tabIndex: 0, role: "group" });
  #place = h("span.quiet");
  #map = h("div.bar");
  #slider = set(h("input"), { type: "range", ariaLabel: "Page", min: 0 });
  #controls = h("div.pager", h("div.map", this.#map, this.#slider), this.#place);
  element = h("div.box", this.#text, this.#controls);

  constructor(path, page, label) {
    this.#path = path;
    this.#page = page;
    this.#text.ariaLabel = label;
    this.#slider.oninput = () => this.#turnTo(this.#slider.valueAsNumber * page);
    this.earlier = set(h("button", "Earlier"), { onclick: () => this.#turnTo(this.#first - page, Infinity) });
    this.later = set(h("button", "Later"), { onclick: () => this.#turnTo(this.#first + page) });
    this.#controls.append(this.earlier, this.later);
    this.#controls.hidden = true;
  }

  /** `look` is as for `spell`, with `cached`, the tokens that the engine held, if that is known. */
  update(length, look = {}) {
    const state = JSON.stringify([length, look.cached]);
    if (state === this.state) return;
    this.state = state;
    this.#length = length;
    this.#look = look;
    const text = this.#text;
    const atEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 8;
    this.#load(atEnd ? Infinity : text.scrollTop);
  }

  async reveal(position) {
    await this.#turnTo(position - this.#page / 2);
    this.#text.querySelector(".mark.parts")?.scrollIntoView({ block: "center" });
    this.#text.focus({ preventScroll: true });
  }

  get #last() {
    return Math.max(0, this.#length - this.#page);
  }

  get #first() {
    return Math.min(this.#start ?? Infinity, this.#last);
  }

  #turnTo(start, scroll = 0) {
    this.#start = start < this.#last ? Math.max(0, start) : null;
    return this.#load(scroll);
  }

  async #load(scroll) {
    const start = this.#first;
    this.#showPlace(start, Math.min(start + this.#page, this.#length));
    const mine = (this.#latest = ask(`${this.#path}?start=${start}`));
    const content = await mine.then(
      (tokens) => (tokens.length ? spell(tokens, start, this.#look) : h("span.absent", "No tokens.")),
      (error) => h("span.absent", error.message),
    );
    if (mine !== this.#latest) return;
    fill(this.#text, content).scrollTop = Math.min(scroll, this.#text.scrollHeight);
  }

  #showPlace(start, end) {
    const length = this.#length;
    const { cached } = this.#look;
    this.#controls.hidden = length <= this.#page;
    this.earlier.ariaDisabled = start === 0;
    this.later.ariaDisabled = end === length;
    this.#place.textContent = `${count(start)}–${count(end)} of ${plural(length, "token")}`;
    set(this.#slider, { max: Math.ceil(this.#last / this.#page), ariaValueText: this.#place.textContent });
    this.#slider.value = Math.ceil(start / this.#page);
    fill(this.#map, cached != null && bands(Math.min(cached, length), length));
  }
}
