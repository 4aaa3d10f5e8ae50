// The four headline figures.

import { byId, fill } from "./dom.js";
import { compact, duration, percent, plural, size } from "./format.js";

export const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);

export function showTotals(stats, requests) {
  const waits = requests.flatMap((request) => request.first_token_seconds ?? []).sort((a, b) => a - b);
  const quantile = (share) => duration(waits[Math.ceil(share * waits.length) - 1]);
  fill(byId("totals"), {
    rate: percent(stats.reused_tokens, stats.prompt_tokens),
    reused: `${compact(stats.reused_tokens)} of ${compact(stats.prompt_tokens)} tokens`,
    saved: duration(stats.saved_seconds),
    requests: `over ${plural(stats.requests, "request")}`,
    median: quantile(0.5),
    slow: waits.length ? `p95 ${quantile(0.95)} · last ${waits.length}` : "no requests yet",
  });
}

export function showStoreTotals(workers) {
  fill(byId("totals"), {
    stored: size(sum(workers, "store_bytes")),
    quota: `of ${size(sum(workers, "store_quota_bytes"))}`,
  });
}
