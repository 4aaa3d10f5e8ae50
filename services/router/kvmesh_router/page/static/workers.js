// The workers, with their slots, queues and stores; drain and resume.

import { post } from "./api.js";
import { byId, fill, setShare, setText, syncList } from "./dom.js";
import { count, joined, plural, size } from "./format.js";
import { sum } from "./totals.js";

const list = byId("workers");
const ACTIONS = { ready: "drain", drained: "resume" };
// Workers whose drain or resume has not been answered yet.
const pending = new Set();

const load = (workers) =>
  joined(
    `${sum(workers, "busy_slots")} of ${plural(sum(workers, "slots"), "slot")} busy`,
    `${count(sum(workers, "queued"))} queued`,
  );

async function act(row, worker, action) {
  setText(byId("workers-error"), "");
  pending.add(worker.id);
  showWorker(row, worker);
  try {
    worker = await (await post(`admin/workers/${encodeURIComponent(worker.id)}/${action}`)).json();
  } catch (error) {
    setText(byId("workers-error"), `Could not ${action} ${worker.id}: ${error.message}`);
  }
  pending.delete(worker.id);
  showWorker(row, worker);
}

function showWorker(row, worker) {
  const action = pending.has(worker.id) ? undefined : ACTIONS[worker.state];
  const label = worker.state === "drained" ? "Resume" : "Drain";
  fill(row, {
    id: worker.id,
    model: worker.model,
    state: worker.state,
    slots: load([worker]),
    store: worker.storage
      ? `Stores ${size(worker.store_bytes)} of ${size(worker.store_quota_bytes)}`
      : "Stores nothing",
    action: label,
  });
  row.querySelector(".state").dataset.state = worker.state;
  setShare(row.querySelector(".store i"), worker.store_bytes, worker.store_quota_bytes);

  const slots = new Map(worker.slot_tokens.map((tokens, at) => [String(at), tokens]));
  syncList(row.querySelector(".slots"), "slot", slots, (slot, tokens) => {
    slot.title = `Slot ${slot.dataset.key} holds ${count(tokens)} of ${count(worker.context)} tokens`;
    setShare(slot.firstChild, tokens, worker.context);
  });

  const button = row.querySelector("button");
  button.ariaLabel = `${label} ${worker.id}`;
  // A button that is really disabled loses the focus.
  button.ariaDisabled = String(!action);
  button.onclick = () => action && act(row, worker, action);
}

export function showWorkers(workers) {
  setText(byId("load"), load(workers.filter((worker) => worker.state !== "unreachable")));
  syncList(list, "worker", new Map(workers.map((worker) => [worker.id, worker])), showWorker);
}
