// A conversation that the server keeps: send, stop and reset.

import { currentKey, events, get, post } from "./api.js";
import { byId, setText } from "./dom.js";
import { askForKey } from "./key_dialog.js";
import { pause } from "./poll.js";
import { amendFigures, dropFigures, keepFigures, withFigures } from "./reply_figures.js";
import { onDevice } from "./saved.js";
import { readSettings } from "./settings.js";
import { addMessage, appendText, finishReply, showHistory } from "./transcript.js";

const RECORD_ATTEMPTS = 10;
const input = byId("message");
// `crypto.randomUUID` is missing on plain HTTP.
const session = onDevice.read("session") ?? crypto.getRandomValues(new BigUint64Array(2)).join("-");
onDevice.write("session", session);

// The turn that is running: its AbortController, and a promise of its end.
let turn = null;
// The history that is shown or on its way, and the key whose it is.
let historyLoaded = null;
let historyKey = null;

const showError = (message) => setText(byId("chat-error"), message);

/** Loads once for each key, and again after a failure. */
export function loadHistory() {
  if (historyKey === currentKey || turn) return;
  historyKey = currentKey;
  historyLoaded = get(`chat/history?session_id=${session}`).then(
    (answer) => {
      showHistory(withFigures(answer.history));
      showError("");
    },
    (error) => {
      historyKey = null;
      showError(`The history could not be loaded: ${error.message}`);
    },
  );
}

const reuseOf = ({ prompt_tokens, reused_tokens, source }) => ({ prompt_tokens, reused_tokens, source });

/** Streams the reply into `reply`, and notes in `figures` what is known of it so far. */
async function streamReply(request, signal, reply, figures) {
  const sent = performance.now();
  const response = await post("chat", request, signal);
  figures.id = response.headers.get("x-request-id");
  for await (const event of events(response)) {
    if (event.type === "error") throw new Error(event.message);
    if (event.type === "done")
      return Object.assign(figures, reuseOf(event), { tokens: event.total_tokens, speed: event.tps });
    figures.wait ??= (performance.now() - sent) / 1000;
    appendText(reply, event.text);
  }
  throw new Error("the connection was closed");
}

/** A stopped reply has no `done`. Its record comes a moment later, for those who may read it. */
async function addReuseFromRecord(reply, figures) {
  for (let attempt = 0; attempt < RECORD_ATTEMPTS; attempt++) {
    try {
      Object.assign(figures, reuseOf(await get(`v1/requests/${figures.id}`)));
      finishReply(reply, figures);
      return amendFigures(figures);
    } catch (error) {
      if (error.status !== 404) return;
      await pause();
    }
  }
}

async function runTurn(message, settings, signal) {
  await historyLoaded;
  const question = addMessage({ role: "user", content: message });
  const reply = addMessage({ role: "assistant", content: "" });
  const figures = {};
  reply.ariaBusy = "true";
  try {
    await streamReply({ ...settings, message, session_id: session }, signal, reply, figures);
  } catch (error) {
    figures.ending = signal.aborted ? "Stopped" : "Cut off";
    if (!signal.aborted) showError(`The reply failed: ${error.message}`);
    if (error.status === 401) askForKey();
  }
  reply.ariaBusy = "false";
  if (figures.ending && figures.wait === undefined) {
    // The turn never began, so the message goes back to where it can be sent again.
    question.remove();
    reply.remove();
    input.value = [message, input.value].filter(Boolean).join("\n");
    return;
  }
  finishReply(reply, figures);
  keepFigures(message, figures);
  if (signal.aborted) addReuseFromRecord(reply, figures);
}

function showRunning(running) {
  const [leaving, coming] = running ? [byId("send"), byId("stop")] : [byId("stop"), byId("send")];
  const focused = document.activeElement === leaving;
  leaving.hidden = true;
  coming.hidden = false;
  if (focused) coming.focus();
}

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  const message = input.value.trim();
  const settings = message && !turn && readSettings();
  if (!settings) return;
  input.value = "";
  showError("");
  showRunning(true);
  const control = new AbortController();
  turn = { control, ended: runTurn(message, settings, control.signal) };
  await turn.ended;
  turn = null;
  showRunning(false);
});

byId("reset").addEventListener("click", async () => {
  turn?.control.abort();
  await turn?.ended;
  try {
    await post("chat/reset", { session_id: session });
  } catch (error) {
    return showError(`The reset failed: ${error.message}`);
  }
  dropFigures();
  showHistory([]);
  showError("");
  input.focus();
});

// Another tab has the same conversation.
addEventListener("storage", () => (historyKey = null));
// The second half of a double click on Send lands here.
byId("stop").addEventListener("click", (event) => event.detail < 2 && turn?.control.abort());
byId("chat").addEventListener(
  "keydown",
  (event) => event.key === "Escape" && !event.isComposing && turn?.control.abort(),
);
input.addEventListener("keydown", (event) => {
  // Safari sends the Enter that ends a composition after its end, with code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
