// Numbers as people read them.

const formatter = (options) => new Intl.NumberFormat("en", options).format;

export const NOTHING = "–";
export const count = formatter();
export const rounded = formatter({ maximumSignificantDigits: 3 });
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Rounded down, so that 100% means all. */
export const percent = (part, whole) => (whole ? `${Math.floor((1000 * part) / whole) / 10}%` : NOTHING);

export const unbroken = (text) => text.replaceAll(" ", "\u00a0");

function withUnit(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 0.9995)
    return `${seconds < 0.01 ? Number((seconds * 1000).toFixed(1)) : Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${rounded(seconds)} s`;
  return seconds < 7200 ? `${rounded(seconds / 60)} min` : `${rounded(seconds / 3600)} h`;
}

export const duration = (seconds) => (seconds == null ? NOTHING : unbroken(withUnit(seconds)));

export function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = units.findLastIndex((_, at) => at === 0 || bytes >= 0.9995 * 1000 ** at);
  return `${rounded(bytes / 1000 ** power)} ${units[power]}`;
}

const time = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const day = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** The time of day, or the day if that is not today. */
export function clock(unixSeconds) {
  const date = new Date(unixSeconds * 1000);
  return (date.toDateString() === new Date().toDateString() ? time : day).format(date);
}

export const joined = (...parts) => parts.filter(Boolean).join(" · ");
