// Puts a request's outcome into words.

import { count, duration, plural } from "./format.js";

// For each reason: the list's label, and the title of the opened row.
const REASONS = {
  new: ["new", "A new prompt"],
  diverged: ["diverged", "The prompt left an earlier one"],
  evicted: ["evicted", "Its state had been evicted"],
  identity: ["model changed", "The model or its settings changed"],
  unsupported: ["unsupported", "Its state cannot be reused"],
  cheaper_to_compute: ["cheaper anew", "Computing was quicker than restoring"],
};
const CAUSES = {
  date: ["date changed", "A date or time in the prompt changed"],
  id: ["id changed", "An id in the prompt changed"],
  tool_order: ["tool order", "The tools came in another order"],
  reasoning: ["reasoning cut", "Reasoning was dropped from the history"],
  trimmed: ["history trimmed", "The history was trimmed from the front"],
  edit: ["edited", "The prompt was edited"],
};
const CLIENT_LEFT = 499;
const UNAVOIDABLE = ["new", "cheaper_to_compute"];

export const SOURCES = { slot: "a slot", store: "the store", peer: "another worker" };

function explainMiss(miss) {
  const [verdict, title] = CAUSES[miss.cause] ?? REASONS[miss.reason] ?? [miss.reason, miss.reason];
  const place = miss.position ? `From token ${count(miss.position)}${miss.where ? `, in ${miss.where}` : ""}. ` : "";
  const cost = miss.tokens ? `It cost ${plural(miss.tokens, "token")}, about ${duration(miss.seconds)}.` : "";
  const mood = UNAVOIDABLE.includes(miss.reason) ? "plain" : "lost";
  return { mood, verdict, title, explanation: place + cost, remedy: miss.remedy ?? "" };
}

export function explain(request) {
  const { status, miss, reused_tokens: reused, prompt_tokens: prompt } = request;
  const nothing = { mood: "plain", verdict: "", explanation: "", remedy: "" };
  if (status >= 400 && status !== CLIENT_LEFT) {
    return { ...nothing, mood: "failed", verdict: `error ${status}`, title: `It failed with status ${status}` };
  }
  if (miss) return explainMiss(miss);
  if (status === CLIENT_LEFT) return { ...nothing, verdict: "stopped", title: "The client left before the end" };
  if (!reused) return { ...nothing, title: "Nothing was reused" };
  const explanation = `${plural(reused, "token")} came from ${SOURCES[request.source]}; ${count(prompt - reused)} had to be computed.`;
  return { ...nothing, title: "A hit", explanation };
}
