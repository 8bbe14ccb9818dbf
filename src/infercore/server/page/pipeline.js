// Draws one replica: its stages in order, and then the nodes that have none.

import { badge, el } from "./dom.js";

/** `stages` have a `step_seconds` once they have run. */
export function replica(title, { state, waiting_for: reason }, stages, nodes) {
  const layers = Math.max(...stages.map((stage) => stage.end_layer)) + 1;
  const timed = stages.filter((stage) => stage.step_seconds);
  const slowest = timed.length > 1 && timed.reduce((a, b) => (b.step_seconds > a.step_seconds ? b : a));
  const cards = stages.map((stage, index) => {
    const node = nodes.find(({ name }) => name === stage.node) ?? { name: stage.node, state: "active" };
    const hop = index > 0 && el("span", { class: "hop", "aria-hidden": true }, "→");
    return el("li", {}, hop, card(node, stage, layers, stage === slowest));
  });
  const rest = nodes.filter(({ name }) => !stages.some((stage) => stage.node === name));
  return el(
    "section",
    { class: "replica" },
    el("h2", {}, title, badge(state)),
    reason && el("p", { class: "hint" }, reason),
    el("ol", { class: "pipeline" }, cards),
    rest.length > 0 && el("ul", { class: "bench" }, rest.map((node) => el("li", {}, card(node)))),
  );
}

function card(node, stage, layers, isSlowest) {
  const own = stage ?? node;
  const facts = {
    Engine: [own.engine, own.precision].filter(Boolean).join(", "),
    Device: own.device,
    Layers: stage && `${stage.start_layer} to ${stage.end_layer}`,
    Memory: [stage?.memory_bytes, node.memory_bytes].filter(Boolean).map(size).join(" of "),
    "A step": stage && (stage.step_seconds ? milliseconds(stage.step_seconds) : "none yet"),
    "Link delay": node.link_seconds ? milliseconds(node.link_seconds) : stage && "none: this is the head",
  };
  const rows = Object.entries(facts).map(([name, value]) => value && [el("dt", {}, name), el("dd", {}, value)]);
  const state = !stage && node.state === "active" ? "loading" : node.state;
  return el(
    "div",
    { class: `card node ${isSlowest ? "slowest" : state}` },
    el("h3", {}, el("span", {}, node.name), isSlowest && badge("slowest"), badge(state)),
    stage && share(stage, layers),
    el("dl", {}, rows),
    node.activity && progress(node.activity),
    node.reason && el("p", { class: "hint" }, node.reason),
  );
}

function share(stage, layers) {
  const part = el("div");
  part.style.marginLeft = `${(100 * stage.start_layer) / layers}%`;
  part.style.width = `${(100 * (stage.end_layer + 1 - stage.start_layer)) / layers}%`;
  return el("div", { class: "layers" }, part);
}

function progress(activity) {
  const percent = /(\d+)%$/.exec(activity)?.[1];
  const bar = el("progress", { "aria-label": "Loading", max: 100, ...(percent && { value: percent }) });
  return [bar, el("p", { class: "hint" }, `It is ${activity}.`)];
}

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.ceil(bytes / 2 ** 20)} MiB`;
}

function milliseconds(seconds) {
  return `${(1000 * seconds).toFixed(seconds < 0.001 ? 2 : 1)} ms`;
}
