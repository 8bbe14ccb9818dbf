// Gets one answer from the server into a message.

import { Refusal, streamChat } from "./api.js";
import { savedSettings } from "./store.js";
import { leftOutCount } from "./versions.js";

const SHORTEST_TIMED_MS = 50; // tokens that came together say nothing of the model's speed

/**
 * Fills in `answer`, and calls `changed` as it grows. It throws if the server does not accept the request. A later
 * failure becomes the answer's `error`, and what had come is kept. The reason for an abort is its remark.
 */
export async function fill(answer, history, model, signal, changed) {
  const sent = performance.now();
  let chunks, first, last, usage, ending;
  try {
    chunks = await streamChat({ ...savedSettings().sampling, model: model?.name, messages: turns(history) }, signal);
    for await (const chunk of chunks) {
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
    if (signal.aborted) ending = signal.reason;
    else if (!chunks) throw error;
    else answer.error = error instanceof Refusal ? error.message : "The connection to the server was lost.";
  }
  if (ending && usage?.total_tokens >= model?.context_length) ending = "Cut short, since this chat is full";
  const tokens = usage?.completion_tokens;
  const remarks = [
    ending,
    model?.isOneOfSeveral && model.name,
    tokens && `${tokens} token${tokens > 1 ? "s" : ""}`,
    tokens > 1 && last - first > SHORTEST_TIMED_MS && `${((1000 * (tokens - 1)) / (last - first)).toFixed(1)} tokens/s`,
    first && `first after ${((first - sent) / 1000).toFixed(2)} s`,
  ];
  answer.remark = remarks.filter(Boolean).join(" · ");
}

/**
 * Returns the messages as the model gets them. Some templates insist that the roles alternate, so the questions on
 * both sides of an empty or deleted answer are joined.
 */
export function turns(history) {
  const { system } = savedSettings();
  const made = system.trim() ? [{ role: "system", content: system }] : [];
  for (const { role, content } of history.slice(leftOutCount(history)).filter((message) => message.content)) {
    if (made.at(-1)?.role === role) made.at(-1).content += `\n\n${content}`;
    else made.push({ role, content });
  }
  return made;
}
