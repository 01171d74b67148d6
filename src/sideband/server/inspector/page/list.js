// The replicas and the list of turns. A row stays in place while it lives, so that it keeps the focus.

import { $, bands, clock, count, duration, fill, h, set } from "./dom.js";

const rows = new Map(); // by the turn's number
const NOTED = { running: "live", error: "bad", cancelled: "plain", length: "warn" };

export function showReplicas(replicas) {
  const items = replicas.map(({ label, healthy, load }, index) =>
    h(
      "li",
      h("span.quiet", index + 1),
      set(h("code", label), { title: label }),
      h("span.quiet", load ? `${load} running` : "idle"),
      healthy ? h("span.health", "healthy") : h("span.health.bad", "down"),
    ),
  );
  const list = h("ol", items);
  if (list.textContent !== $("replicas").textContent) fill($("replicas"), items);
}

export function showTurns(turns, replicas) {
  const listed = new Set(turns.map((turn) => turn.number));
  for (const [number, row] of rows) {
    if (!listed.has(number)) rows.delete(number) && row.remove();
  }
  let next = $("turns").firstChild;
  for (const turn of turns) {
    let row = rows.get(turn.number);
    if (row) next = row.nextSibling;
    else rows.set(turn.number, (row = $("turns").insertBefore(newRow(turn.number), next)));
    const state = JSON.stringify(turn);
    if (row.state === state) continue;
    row.state = state;
    while (row.cells.length > 1) row.deleteCell(1);
    row.append(...cells(turn, replicas.findIndex((replica) => replica.label === turn.replica) + 1));
  }
  $("no-turns").hidden = turns.length > 0;
}

export function markOpen(number) {
  const stop = rows.get(number) ?? $("turns").firstChild; // the list is one stop for the Tab key
  for (const [its, row] of rows) {
    row.ariaCurrent = its === number ? "true" : null;
    row.querySelector("a").tabIndex = row === stop ? 0 : -1;
  }
}

/** What went wrong or is unusual, as tags. */
export function notes(turn) {
  return [
    turn.outcome in NOTED && h(`span.tag.${NOTED[turn.outcome]}`, turn.outcome),
    turn.prefix === "miss" && h("span.tag.warn", "miss"),
    turn.resamples > 0 && h("span.tag.warn", turn.resamples > 1 ? `resampled ×${turn.resamples}` : "resampled"),
    turn.recoveries.length > 0 && h("span.tag.plain", "recovered"),
  ];
}

function newRow(number) {
  const link = set(h("a", number), { href: `#${number}`, ariaLabel: `Turn ${number}` });
  return set(h("tr", h("td.number", link)), { onclick: () => choose(link) });
}

function choose(link) {
  link.focus();
  location.replace(link.href);
}

function cells(turn, replica) {
  return [
    h("td.wide.quiet", clock(turn.started)),
    h("td", turn.api),
    set(h("td.number.wide", replica || "–"), { title: turn.replica ?? "" }),
    h("td.number", count(turn.prompt)),
    h("td", bar(turn)),
    h("td.number.wide", count(turn.output)),
    h("td.number", duration(turn.first_token)),
    h("td.notes", notes(turn)),
  ];
}

function bar({ prompt, cached }) {
  const known = cached !== null;
  const label = known ? `${count(cached)} cached, ${count(prompt - cached)} new` : "The engine has not said";
  return set(h("div.bar", known && bands(cached, prompt)), { role: "img", ariaLabel: label, title: label });
}

$("turns").addEventListener("keydown", (event) => {
  const row = event.target.closest("tr");
  const { firstChild, lastChild } = row.parentNode;
  const to = { ArrowUp: row.previousSibling, ArrowDown: row.nextSibling, Home: firstChild, End: lastChild };
  if (!to[event.key]) return;
  event.preventDefault();
  choose(to[event.key].querySelector("a"));
});
