// Keeps the page up to date, and says when it is not.

import { currentKey, get } from "./api.js";
import { showChart } from "./chart.js";
import { loadHistory } from "./chat.js";
import { byId, setText } from "./dom.js";
import { clock } from "./format.js";
import { askForKey } from "./key_dialog.js";
import { poll } from "./poll.js";
import { showRequests } from "./requests.js";
import { showModels } from "./settings.js";
import { showStoreTotals, showTotals } from "./totals.js";
import { showWorkers } from "./workers.js";

const RECENT_REQUESTS = 200;
// Records are costly to list, so that waits for a new request, or for this long: a purge deletes some.
const RELIST_MS = 15_000;
const LOCKED = {
  none: "The chat needs a key too: any API key will do.",
  chat: "The chat works without it.",
  tenant: "Your key opens the chat, and your own requests below.",
};

let lastAnswer = null;
let listedAt = null;
let askedForKey = false;
// Not tried on /admin again until the router has been away, which is when its keys can change.
let refusedKey = null;

function showView() {
  const view = location.hash === "#chat" ? "chat" : "fleet";
  document.body.dataset.view = view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = String(link.hash === `#${view}`);
}

function showConnection(state, label, trouble = "") {
  document.body.dataset.connection = byId("connection").dataset.state = state;
  setText(byId("connection"), label);
  setText(byId("trouble"), trouble);
}

function showAccess(level) {
  document.body.dataset.access = level;
  setText(byId("locked-reason"), LOCKED[level] ?? "");
  byId("locked").hidden = level === "admin";
  byId("change-key").hidden = level === "admin" && !currentKey;
}

/** Returns what is wrong with the fleet, if anything. */
async function refreshWorkers() {
  const key = currentKey;
  if (key === refusedKey) return "";
  try {
    const { workers } = await get("admin/workers");
    showWorkers(workers);
    showStoreTotals(workers);
    showAccess("admin");
    return workers.some((worker) => worker.state === "ready") ? "" : "No worker is ready, so no request is served.";
  } catch (error) {
    if (error.status !== 401 && error.status !== 403) throw error;
    refusedKey = key;
    showAccess(error.status === 403 ? "tenant" : "chat");
    return "";
  }
}

async function refreshLive() {
  try {
    // Of the routes that answer at once, this one needs just what the chat needs.
    showModels((await get("v1/models")).data.map((model) => model.id));
    loadHistory();
    const trouble = await refreshWorkers();
    showConnection(trouble ? "troubled" : "ready", "Live", trouble);
    lastAnswer = Date.now() / 1000;
  } catch (error) {
    refusedKey = null;
    if (error.status === 401) {
      showConnection("locked", "Locked");
      showAccess("none");
      if (!askedForKey) askForKey();
      askedForKey = true;
    } else {
      const age = lastAnswer ? ` What you see is from ${clock(lastAnswer)}.` : "";
      showConnection("unreachable", "Unreachable", `${error.message}.${age} Trying again.`);
    }
  }
}

// Apart from the workers, which serve on while the indexer or Redis is down.
async function refreshRecords() {
  const { access, connection } = document.body.dataset;
  const area = { admin: "admin", tenant: "v1" }[access];
  if (!area || connection === "unreachable") return;
  try {
    const summary = await get(area === "admin" ? "admin/stats" : "v1/requests?limit=1");
    const moment = JSON.stringify([summary, Math.floor(Date.now() / RELIST_MS)]);
    if (moment !== listedAt) {
      const { requests } = await get(`${area}/requests?limit=${RECENT_REQUESTS}`, { seconds: 30 });
      if (area === "admin") showTotals(summary, requests);
      showChart(requests);
      showRequests(requests);
      listedAt = moment;
    }
    setText(byId("records-error"), "");
  } catch (error) {
    setText(byId("records-error"), `The figures on requests are out of date: ${error.message}`);
  }
}

addEventListener("hashchange", showView);
showView();
await refreshLive();
poll(refreshLive);
poll(refreshRecords);
