// The Markdown that models write, as elements. It takes an unfinished text too. HTML stays text, and no image is loaded.

import { el } from "./dom.js";

const DEEPEST = 12;
const FENCE = /^(\s{0,12})(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,12})([-*+]|\d{1,9}[.)]) +/;
const DIVIDER = /^(?=[^|]*\|)(?=[^-]*-)[-:| ]+$/;
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;

// Every span is bounded, so that the time stays linear whatever the model writes.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]()<>#|!.+-])/,
    /(?<!`)(?<ticks>`{1,4})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,1000})(?: "[^"]{0,200}")?\)/,
    /(?<url>\bhttps?:\/\/[^\s<>"`]{0,1000}[\w/=])/,
    /\*\*(?=\S)(?<strong>.{1,500}?)(?<=\S)\*\*(?!\*)/,
    /~~(?=\S)(?<del>.{1,500}?)(?<=\S)~~/,
    /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>.{1,500}?)(?<![\s*_])\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export const markdown = (text) => blocks(text.split(/\r\n?|\n/), 0);

function blocks(lines, depth) {
  if (depth > DEEPEST) return [el("p", {}, lines.join("\n"))];
  const made = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    const [element, end] = (readerAt(lines, at) ?? paragraph)(lines, at, depth);
    made.push(element);
    at = end;
  }
  return made;
}

/** A reader returns the block that begins at a line, and the number of the line after it. */
function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return fenced;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [el("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  return line.includes("|") && DIVIDER.test(lines[at + 1] ?? "") ? table : null;
}

function until(lines, start, isEnd) {
  let at = start;
  while (at < lines.length && !isEnd(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.length - line.trimStart().length;
const outdented = (line, most) => line.slice(Math.min(indentOf(line), most));

function paragraph(lines, start) {
  const end = until(lines, start + 1, (line, at) => !line.trim() || readerAt(lines, at));
  return [el("p", {}, spans(lines.slice(start, end).join("\n"))), end];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [el(`h${Math.min(marks.length + 2, 6)}`, {}, spans(text)), at + 1]; // the page has the first two levels
}

function fenced(lines, start) {
  const [, indent, marks, language] = FENCE.exec(lines[start]);
  const end = until(lines, start + 1, (line) => line.trim().startsWith(marks) && /^[`~]+$/.test(line.trim()));
  const code = lines.slice(start + 1, end).map((line) => outdented(line, indent.length));
  const copy = el("button", { type: "button", class: "quiet", "data-action": "copy-code" }, "Copy");
  const bar = el("div", {}, el("span", {}, language.trim()), copy);
  return [el("div", { class: "code" }, bar, el("pre", { tabindex: 0 }, el("code", {}, code.join("\n")))), end + 1];
}

function quote(lines, start, depth) {
  const end = until(lines, start, (line) => !QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [el("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, start, depth) {
  const numberOf = (line) => parseInt(ITEM.exec(line)[2], 10);
  const isNumbered = (line) => !Number.isNaN(numberOf(line));
  const items = [];
  let at = start;
  while (at < lines.length && readerAt(lines, at) === list && isNumbered(lines[at]) === isNumbered(lines[start])) {
    const [marker, indent] = ITEM.exec(lines[at]);
    const end = until(lines, at + 1, (line) => line.trim() && indentOf(line) < indent.length + 2);
    const rest = lines.slice(at + 1, end).map((line) => outdented(line, marker.length));
    items.push(el("li", {}, blocks([lines[at].slice(marker.length), ...rest], depth + 1)));
    at = end;
  }
  return [isNumbered(lines[start]) ? el("ol", { start: numberOf(lines[start]) }, items) : el("ul", {}, items), at];
}

function table(lines, start) {
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const row = (tag, line) => el("tr", {}, cells(line).map((cell) => el(tag, {}, spans(cell.trim()))));
  const end = until(lines, start + 2, (line) => !line.includes("|"));
  const body = el("tbody", {}, lines.slice(start + 2, end).map((line) => row("td", line)));
  return [el("div", { class: "table" }, el("table", {}, el("thead", {}, row("th", lines[start])), body)), end];
}

function spans(text, depth = 0) {
  const made = [];
  let at = 0;
  for (const match of depth > DEEPEST ? [] : text.matchAll(SPAN)) {
    made.push(text.slice(at, match.index), span(match, depth));
    at = match.index + match[0].length;
  }
  return [made, text.slice(at)];
}

function span(match, depth) {
  const { escaped, code, label, target, url } = match.groups;
  if (escaped) return escaped;
  if (code) return el("code", {}, code);
  if (url || target) {
    const href = url ?? target;
    if (!SAFE_LINK.test(href)) return match[0];
    return el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, url ?? label);
  }
  const tag = ["strong", "del", "em"].find((name) => match.groups[name]);
  return el(tag, {}, spans(match.groups[tag], depth + 1));
}
