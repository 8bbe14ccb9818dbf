// Gets one answer from the server into a message.

import { Refusal, streamChat } from "./api.js";
import { savedSettings } from "./store.js";

/** Fills in `answer`, and calls `changed` as it grows. A failure becomes its `error`, and what had come is kept. */
export async function fill(answer, history, signal, changed) {
  const sent = performance.now();
  let first, last, usage, ending;
  const { system, sampling } = savedSettings();
  try {
    for await (const chunk of streamChat({ ...sampling, messages: turns(system, history) }, signal)) {
      usage = chunk.usage ?? usage;
      for (const { delta, finish_reason: reason } of chunk.choices) {
        last = performance.now();
        first ??= last;
        answer.content += delta.content ?? "";
        if (delta.reasoning_content) answer.reasoning = (answer.reasoning ?? "") + delta.reasoning_content;
        if (reason === "length") ending = "Reached the limit";
        changed();
      }
    }
  } catch (error) {
    if (signal.aborted) ending = "Stopped";
    else answer.error = error instanceof Refusal ? error.message : "The connection to the server was lost.";
  }
  const tokens = usage?.completion_tokens;
  const remarks = [
    ending,
    tokens && `${tokens} token${tokens > 1 ? "s" : ""}`,
    tokens > 1 && last > first && `${((1000 * (tokens - 1)) / (last - first)).toFixed(1)} tokens/s`,
    first && `first after ${((first - sent) / 1000).toFixed(2)} s`,
  ];
  answer.remark = remarks.filter(Boolean).join(" · ");
}

/** Some templates insist that the roles alternate, so the questions on both sides of an empty answer are joined. */
function turns(system, history) {
  const made = system.trim() ? [{ role: "system", content: system }] : [];
  for (const { role, content } of history.filter((message) => message.content)) {
    if (made.at(-1)?.role === role) made.at(-1).content += `\n\n${content}`;
    else made.push({ role, content });
  }
  return made;
}
