// Asks for a key, and keeps it only if the router knows it.

import { currentKey, get, setKey } from "./api.js";
import { byId, setText } from "./dom.js";

const dialog = byId("key-dialog");

export function askForKey() {
  setText(byId("key-error"), "");
  byId("key-forget").hidden = !currentKey;
  dialog.showModal();
}

async function objectionTo(key) {
  if (!/^[!-~]+$/.test(key)) return "A key is one word of printable ASCII.";
  try {
    await get("admin/workers", { key });
  } catch (error) {
    // 403 is the answer to a valid API key.
    if (error.status !== 403) return error.status === 401 ? "This key is not known here." : error.message;
  }
  return "";
}

byId("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("key")
    .value.trim()
    .replace(/^Bearer\s+/i, "");
  const objection = await objectionTo(key);
  setText(byId("key-error"), objection);
  if (objection) return byId("key").select();
  setKey(key, byId("remember").checked);
  dialog.close();
});
byId("key-forget").addEventListener("click", () => {
  setKey("");
  // Nothing that the key could see is left behind.
  location.reload();
});
dialog.addEventListener("close", () => byId("key-form").reset());
byId("key-cancel").addEventListener("click", () => dialog.close());
for (const id of ["change-key", "unlock"]) byId(id).addEventListener("click", askForKey);
