// Repeats a task while the page can be seen.

export const pause = () => new Promise((wake) => setTimeout(wake, 1000));

/** Runs never overlap, so a slow router is not asked faster than it answers. */
export async function poll(task) {
  for (;;) {
    while (document.hidden)
      await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
    await task();
    await pause();
  }
}
