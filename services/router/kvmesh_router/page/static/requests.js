// Recent requests, each a bar of reused and computed tokens that opens to its reason.

import { aroundDifference } from "./difference.js";
import { byId, fill, setShare, setText, setTokenBar, syncList } from "./dom.js";
import { explain } from "./explain.js";
import { NOTHING, clock, count, duration, joined, plural, unbroken } from "./format.js";

const ROWS_AT_A_TIME = 20;
const PHASES = ["place", "render", "queue", "share", "restore", "prefill", "generate"];
const list = byId("requests");
let rows = ROWS_AT_A_TIME;
let latest = [];
let listed = [];

// A client chooses its own ids, and may repeat them.
export const keyOf = (request) => `${request.time} ${request.id}`;

const inUse = (row) => row.open || row.contains(document.activeElement) || getSelection().containsNode(row, true);

function phasesOf({ seconds }) {
  const measurable = PHASES.filter((phase) => seconds[phase] >= 0.00005);
  return joined(...measurable.map((phase) => unbroken(`${phase} ${duration(seconds[phase])}`)));
}

function showDifference(node, before, after) {
  node.hidden = !(before || after);
  const parts = [...aroundDifference(before, after), ...aroundDifference(after, before)];
  node.querySelectorAll("dd > *").forEach((part, at) => setText(part, parts[at]));
}

function showRequest(row, request) {
  const { mood, ...texts } = explain(request);
  fill(row, {
    ...texts,
    time: clock(request.time),
    reused: count(request.reused_tokens),
    prompt: `of ${count(request.prompt_tokens)}`,
    source: request.source === "none" ? NOTHING : request.source,
    first: duration(request.first_token_seconds),
    worker: joined(request.worker, request.placement) || NOTHING,
    phases: phasesOf(request) || NOTHING,
    saved: duration(request.saved_seconds),
    reply: joined(plural(request.generated_tokens, "token"), `done after ${duration(request.total_seconds)}`),
    request: joined(request.route, request.model, request.id),
  });
  row.dataset.mood = mood;
  row.dataset.tokens = request.prompt_tokens;
  showDifference(row.querySelector(".difference"), request.miss?.before ?? "", request.miss?.after ?? "");
  setTokenBar(row.querySelector(".bar"), request);
}

function render() {
  if (!byId("paused").checked) listed = latest;
  const wanted = listed.filter((request) => request.miss || !byId("misses-only").checked);
  const shown = new Map(wanted.slice(0, rows).map((request) => [keyOf(request), request]));
  syncList(list, "request", shown, showRequest, inUse);
  const longest = Math.max(...[...list.children].map((row) => row.dataset.tokens));
  for (const row of list.children) setShare(row.querySelector(".bar"), row.dataset.tokens, longest);
  byId("more").hidden = wanted.length <= rows;
}

export function showRequests(requests) {
  latest = requests;
  render();
}

/** Opens a request's row, whatever hid it. */
export function reveal(request) {
  byId("paused").checked = byId("misses-only").checked = false;
  rows = Math.max(rows, latest.map(keyOf).indexOf(keyOf(request)) + 1);
  render();
  const row = [...list.children].find((child) => child.dataset.key === keyOf(request));
  row.open = true;
  row.firstElementChild.focus();
  row.scrollIntoView({ block: "nearest" });
}

for (const id of ["paused", "misses-only"]) byId(id).addEventListener("change", render);
byId("more").addEventListener("click", () => {
  const last = list.lastElementChild;
  rows += ROWS_AT_A_TIME;
  render();
  last.nextElementSibling?.firstElementChild.focus();
});
