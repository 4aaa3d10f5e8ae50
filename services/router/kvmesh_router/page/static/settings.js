// The chat's settings. The form's names are those of POST /chat, and an empty number leaves the server's default.

import { byId } from "./dom.js";
import { onDevice } from "./saved.js";

const form = byId("settings");
const models = form.elements.model;

function setOpen(open) {
  form.hidden = !open;
  byId("show-settings").ariaExpanded = String(open);
}

/** The fields for a request, or null after pointing at one that is wrong. */
export function readSettings() {
  if (!form.checkValidity()) {
    setOpen(true);
    form.reportValidity();
    return null;
  }
  const filled = [...form.elements].filter((field) => field.value || field.name === "system_prompt");
  return Object.fromEntries(
    filled.map((field) => [field.name, field.type === "number" ? field.valueAsNumber : field.value]),
  );
}

export function showModels(names) {
  if (!names.length || names.join("\n") === [...models.options].map((option) => option.value).join("\n")) return;
  const chosen = onDevice.read("settings")?.model;
  models.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

const saved = onDevice.read("settings") ?? {};
for (const field of form.elements) field.value = saved[field.name] ?? field.value;
form.addEventListener("input", () => onDevice.write("settings", Object.fromEntries(new FormData(form))));
byId("show-settings").addEventListener("click", () => setOpen(form.hidden));
