// Draws one replica: the nodes that it lacks, its stages in order, and then its spares.

import { badge, details, el, svg } from "./dom.js";
import { milliseconds, size } from "./units.js";

/** `stages` have a `step_seconds` once they have run. Unless the `view` is roomy, each card starts as one line. */
export function replica(title, { state, waiting_for: reason }, stages, nodes, view) {
  const layers = Math.max(...stages.map((stage) => stage.end_layer)) + 1;
  const named = (name) => nodes.find((node) => node.name === name) ?? { name, state: "active" };
  const drawnStages = stages.map((stage, index) => {
    const hop = index > 0 && el("span", { class: "hop", "aria-hidden": true }, "→");
    const cards = (stage.group ?? [{}]).map((member) => ({ ...stage, ...member }))
      .map((part) => card(named(part.node), view, part, layers));
    const heading = stage.group && el("h3", {}, `Tensor-parallel group of ${cards.length}`);
    return el("li", {}, hop, stage.group ? el("div", { class: "group" }, heading, cards) : cards);
  });
  const staged = stages.flatMap((stage) => stage.group ?? [stage]).map(({ node }) => node);
  const rest = nodes.filter(({ name }) => !staged.includes(name));
  const bench = (some) => el("ul", { class: "bench" }, some.map((node) => el("li", {}, card(node, view))));
  return el(
    "section",
    { class: view.isRoomy ? "replica roomy" : "replica" },
    el("h2", {}, title, badge(view.isStale ? "unknown" : state)),
    el("p", { class: "hint" }, reason),
    bench(rest.filter((node) => node.reason)),
    el("ol", { class: "pipeline" }, drawnStages),
    bench(rest.filter((node) => !node.reason)),
  );
}

function card(node, { isStale, isRoomy }, stage, layers) {
  const own = stage ?? node;
  const facts = {
    Address: node.address !== node.name && node.address,
    Engine: [own.engine, own.precision].filter(Boolean).join(", "),
    Device: own.device,
    Layers: stage && `${stage.start_layer} to ${stage.end_layer}`,
    Share: stage?.share && `${Math.round(100 * stage.share)}% of each layer`,
    Memory: [stage?.memory_bytes, node.memory_bytes].filter(Boolean).map(size).join(" of "),
    "A step": stage && (stage.step_seconds ? milliseconds(stage.step_seconds) : "none yet"),
    "Link delay": node.link_seconds ? milliseconds(node.link_seconds) : stage && "none: this is the head node",
  };
  const rows = Object.entries(facts).map(([name, value]) => value && [el("dt", {}, name), el("dd", {}, value)]);
  const state = isStale ? "unknown" : !stage && node.state === "active" ? "loading" : node.state;
  const isSlowest = !isStale && stage?.is_slowest;
  const summary = el(
    "summary",
    {},
    el("span", { class: "name" }, node.name),
    stage && el("span", { class: "hint", title: "Layers" }, `${stage.start_layer}–${stage.end_layer}`),
    badge(isSlowest ? "slowest" : state),
  );
  return details(
    isRoomy,
    { class: `card node ${isSlowest ? "slowest" : state}`, "data-key": node.name },
    summary,
    stage && span(stage, layers),
    el("dl", {}, rows),
    node.activity && progress(node.activity),
    node.reason && el("p", { class: "hint" }, node.reason),
  );
}

function span({ start_layer: start, end_layer: end }, layers) {
  const attributes = { class: "layers", viewBox: `0 0 ${layers} 1`, preserveAspectRatio: "none", "aria-hidden": true };
  return svg("svg", attributes, svg("rect", { x: start, width: end + 1 - start, height: 1 }));
}

function progress(activity) {
  const percent = /(\d+)%$/.exec(activity)?.[1];
  const bar = el("progress", { "aria-label": "Loading", max: 100, ...(percent && { value: percent }) });
  return [bar, el("p", { class: "hint" }, `It is ${activity}.`)];
}
