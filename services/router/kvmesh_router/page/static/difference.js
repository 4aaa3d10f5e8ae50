// Finds what differs between two excerpts, which begin alike but may be cut off at different words.

// The space between words counts as a word. So many in common show that the two have met again.
const WORDS_IN_COMMON = 8;
const WORDS_AROUND = 8;

const wordsOf = (text) => text.match(/\S+|\s+/g) ?? [];
const oneLine = (words) => words.join("").replaceAll("\n", "↵");

/** Three parts of `text`: the words before it differs from `other`, those that differ, and the words after. */
export function aroundDifference(text, other) {
  const [words, others] = [wordsOf(text), wordsOf(other)];
  let start = 0;
  while (start < words.length && words[start] === others[start]) start++;
  const rest = others.slice(start).join("");
  let end = start;
  while (end < words.length && !rest.includes(words.slice(end, end + WORDS_IN_COMMON).join(""))) end++;
  const [from, to] = [Math.max(0, start - WORDS_AROUND), end + WORDS_AROUND];
  return [
    (from ? "…" : "") + oneLine(words.slice(from, start)),
    oneLine(words.slice(start, end)),
    oneLine(words.slice(end, to)) + (to < words.length ? "…" : ""),
  ];
}
