// The chat's messages on the page.

import { byId, fill, fromTemplate, setTokenBar } from "./dom.js";
import { SOURCES } from "./explain.js";
import { count, duration, joined, plural, rounded } from "./format.js";

const log = byId("transcript");
const NEAR_THE_END_PX = 40;

/** Makes a change, and scrolls on unless the reader has scrolled back. */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END_PX;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

export function appendText(message, text) {
  const node = message.querySelector(".text").firstChild;
  // Appending, unlike setting, keeps a selection. The history has each reply trimmed.
  following(() => node.appendData(node.length ? text : text.trimStart()));
}

export function finishReply(message, figures) {
  const { reused_tokens: reused, prompt_tokens: prompt, source, tokens, speed, wait, ending } = figures;
  const origin = SOURCES[source] ? ` from ${SOURCES[source]}` : "";
  const footer = message.querySelector("footer");
  following(() => {
    const node = message.querySelector(".text").firstChild;
    node.deleteData(node.data.trimEnd().length, node.length);
    footer.hidden = false;
    footer.querySelector(".bar").hidden = !prompt;
    setTokenBar(footer, figures);
    fill(footer, {
      reuse: prompt ? `${count(reused)} of ${plural(prompt, "token")} reused${origin}` : "",
      speed: joined(
        ending,
        speed && `${rounded(speed)} tokens/s`,
        tokens && plural(tokens, "token"),
        wait && `first after ${duration(wait)}`,
      ),
    });
  });
}

export function addMessage({ role, content, figures }) {
  const message = fromTemplate("message");
  message.dataset.role = role;
  message.ariaLabel = role === "user" ? "You" : "Reply";
  message.querySelector(".text").append(new Text(content));
  log.append(message);
  if (figures) finishReply(message, figures);
  log.scrollTop = log.scrollHeight;
  return message;
}

export function showHistory(history) {
  log.replaceChildren();
  for (const message of history) addMessage(message);
}

// A hidden view cannot be scrolled, and a phone's keyboard takes the end out of sight.
new ResizeObserver(() => (log.scrollTop = log.scrollHeight)).observe(log);
