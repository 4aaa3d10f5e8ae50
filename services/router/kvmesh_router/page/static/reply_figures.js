// The figures under each reply. The server's history has none, so the browser keeps them.

import { onDevice } from "./saved.js";

const MOST_KEPT = 500;

// Ties figures to the message that was answered, without keeping its text.
const markOf = (message) => [...message].reduce((mark, letter) => (Math.imul(mark, 31) + letter.codePointAt(0)) | 0, 0);
const kept = () => onDevice.read("figures") ?? [];

export function keepFigures(message, figures) {
  onDevice.write("figures", [...kept(), { ...figures, mark: markOf(message) }].slice(-MOST_KEPT));
}

export function amendFigures(figures) {
  const amended = kept().map((old) => (old.id === figures.id ? { ...old, ...figures } : old));
  onDevice.write("figures", amended);
}

export const dropFigures = () => onDevice.remove("figures");

/** Adds `figures` to the replies. Matched from the end, since only the latest are kept. */
export function withFigures(history) {
  const left = kept();
  for (let at = history.length - 1; at > 0; at--) {
    if (history[at].role !== "assistant") continue;
    const mark = markOf(history[at - 1].content);
    const found = left.findLastIndex((figures) => figures.mark === mark);
    if (found >= 0) [history[at].figures] = left.splice(found);
  }
  return history;
}
