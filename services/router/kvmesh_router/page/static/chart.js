// Time to first token over time: a dot for each request, on a logarithmic scale.

import { byId } from "./dom.js";
import { clock, count, duration, plural } from "./format.js";
import { keyOf, reveal } from "./requests.js";

const SHORTEST_SECONDS = 0.001;
let drawn;

function shape(name, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [attribute, value] of Object.entries(attributes)) node.setAttribute(attribute, value);
  node.append(...children);
  return node;
}

const powerOf = (request) => Math.log10(Math.max(request.first_token_seconds, SHORTEST_SECONDS));

// Positions are percentages, so the chart fits any width without being drawn again.
function draw(requests) {
  const [powers, times] = [requests.map(powerOf), requests.map((request) => request.time)];
  const bottom = Math.floor(Math.min(...powers));
  const top = Math.floor(Math.max(...powers)) + 1;
  const end = Math.max(...times);
  const start = Math.min(...times, end - 10);
  const x = (time) => `${(100 * (time - start)) / (end - start)}%`;
  const y = (power) => `${(100 * (top - power)) / (top - bottom)}%`;

  const svg = shape("svg", {
    role: "img",
    "aria-label": `Time to first token of ${plural(requests.length, "request")}`,
  });
  for (let power = bottom; power <= top; power++) {
    svg.append(
      shape("line", { x1: 0, x2: "100%", y1: y(power), y2: y(power) }),
      shape("text", { y: y(power), dx: -10, dy: "0.35em", "text-anchor": "end" }, duration(10 ** power)),
    );
  }
  for (const [anchor, time] of Object.entries({ start, middle: (start + end) / 2, end })) {
    svg.append(shape("text", { x: x(time), y: "100%", dy: "1.6em", "text-anchor": anchor }, clock(time)));
  }
  for (const request of requests) {
    const { reused_tokens: reused, prompt_tokens: prompt, first_token_seconds: seconds } = request;
    const dot = shape(
      "circle",
      { cx: x(request.time), cy: y(powerOf(request)), r: 4.5, class: 2 * reused >= prompt ? "reused" : "computed" },
      shape("title", {}, `${duration(seconds)}, with ${count(reused)} of ${count(prompt)} tokens reused`),
    );
    dot.addEventListener("click", () => reveal(request));
    svg.append(dot);
  }
  return svg;
}

export function showChart(requests) {
  const answered = requests.filter((request) => request.first_token_seconds != null);
  const keys = answered.map(keyOf).join();
  if (keys !== drawn) byId("chart").replaceChildren(...(answered.length ? [draw(answered)] : []));
  drawn = keys;
}
