// Polls the gateway. The open turn is the one in the address's hash, or else the newest.

import { ask, saveKey, savedKey } from "./api.js";
import { $, count, fill, h } from "./dom.js";
import { markOpen, showReplicas, showTurns } from "./list.js";
import { offerTool } from "./try.js";
import { showTurn } from "./turn.js";

const POLL_MS = 1000;
let turns = [];
let timer, latest;

async function poll() {
  clearTimeout(timer);
  const mine = (latest = ask("inspector/turns"));
  const [overview, error] = await mine.then((value) => [value], (failure) => [null, failure]);
  if (mine !== latest) return;
  const locked = error?.status === 401;
  $("unlock").hidden = !locked;
  $("refused").hidden = !savedKey();
  fill($("trouble"), error?.message).hidden = !error || locked;
  if (overview || locked) document.querySelector("main").hidden = locked;
  if (locked) return $("key").select();
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  if (overview) show(overview);
}

function show(overview) {
  const facts = `format ${overview.format} · context ${count(overview.context)}`;
  if ($("model").textContent !== overview.model + facts) fill($("model"), h("b", overview.model), facts);
  turns = overview.turns;
  showReplicas(overview.replicas);
  showTurns(turns, overview.replicas);
  offerTool(overview.format !== "plain");
  open();
}

function open() {
  const number = Number(location.hash.slice(1)) || turns[0]?.number;
  markOpen(number);
  showTurn(number, turns.find((turn) => turn.number === number));
}

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  saveKey($("key").value.trim());
  poll();
});
// Whoever starts to read a turn keeps it, however many more arrive.
for (const type of ["pointerdown", "keydown", "wheel"]) {
  const keep = () => !location.hash && turns.length && location.replace(`#${turns[0].number}`);
  $("turn").addEventListener(type, keep, { passive: true });
}
addEventListener("hashchange", open);
addEventListener("turns-changed", poll);
document.addEventListener("visibilitychange", () => !document.hidden && poll());
poll();
