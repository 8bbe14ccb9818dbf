// Shows Markdown, which the server parses. Text that it has not parsed yet, or cannot, is shown as it was written.

import { renderMarkdown } from "./api.js";
import { el, fromTree, update } from "./dom.js";

const BETWEEN_MS = 50; // between two parses of a growing text, or
const REST_FACTOR = 4; // so many times as long as a parse takes, to leave the model its cores
const LATE_MS = 100; // new text waits up to this long to be parsed, so that its markup does not flash by
const RETRY_MS = 2000;
const TEXT_REFUSED = [400, 413, 422];
const HOLDS_THE_END = "p, h3, h4, h5, h6, ul, ol, li, blockquote, .code, pre, pre > code";

const views = new WeakMap();
const due = new Set();
let isParsing = false;

/** Only the last blocks of a text that grows are parsed again. */
export function showMarkdown(element, text, isGrowing) {
  let view = views.get(element);
  if (!view || !text.startsWith(view.text)) {
    views.set(element, (view = { text: "", parsed: "", parsedAt: 0, took: 0, settledLength: 0, settledBlocks: 0 }));
    element.replaceChildren();
  }
  view.isGrowing = isGrowing;
  if (text === view.text) return;
  view.text = text;
  if (!isGrowing || view.isSlow || performance.now() - view.parsedAt > LATE_MS) showUnparsed(element, view);
  if (view.isRefused) return;
  element.setAttribute("aria-busy", true);
  due.add(element);
  parseDue();
}

function showUnparsed(element, view) {
  if (view.text === view.parsed) return;
  if (!view.unparsed?.isConnected) {
    let holder = element;
    while (holder.lastElementChild?.matches(HOLDS_THE_END)) holder = holder.lastElementChild;
    holder.append((view.unparsed = el("span", { class: "unparsed" })));
  }
  update(view.unparsed, view.text.slice(view.parsed.trimEnd().length));
}

async function parseDue() {
  if (isParsing) return;
  isParsing = true;
  for (const element of due) {
    due.delete(element);
    if (!element.isConnected) continue;
    const rest = await parse(element, views.get(element));
    if (rest) await new Promise((resolve) => setTimeout(resolve, rest));
  }
  isParsing = false;
}

/** Returns the milliseconds to wait before the next. */
async function parse(element, view) {
  const { text, settledLength, settledBlocks } = view;
  const started = performance.now();
  const tail = text.slice(settledLength);
  const reply = await renderMarkdown(tail).catch((error) => {
    view.isRefused = TEXT_REFUSED.includes(error.status);
  });
  if (views.get(element) !== view) return 0;
  if (reply) {
    view.unparsed?.remove();
    update(element, [...element.childNodes].slice(0, settledBlocks), reply.blocks.map((block) => fromTree(block)));
    view.settledBlocks += reply.settled_blocks;
    view.settledLength += tail.split(/(?<=\n|\r(?!\n))/, reply.settled_lines).join("").length;
    Object.assign(view, { parsed: text, parsedAt: performance.now() });
  }
  // One slow parse says little: the server's first has to start the parser.
  const took = performance.now() - started;
  const rest = Math.max(BETWEEN_MS, REST_FACTOR * Math.min(took, view.took));
  view.took = took;
  view.isSlow = !reply || rest > LATE_MS;
  if (view.isSlow) showUnparsed(element, view);
  if (!reply && !view.isRefused) {
    due.add(element);
    return RETRY_MS;
  }
  element.setAttribute("aria-busy", due.has(element));
  return view.isGrowing ? rest : 0;
}
