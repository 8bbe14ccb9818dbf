// The cluster view. The server gives totals, and the rates are their changes between one reading and the next.

import { badge, byId, el, update } from "./dom.js";
import { replica } from "./pipeline.js";
import { plot, WINDOW_S } from "./plot.js";

const EVENTS_SHOWN = 6;
let previous = null;
let rates = [];
let failures = [];

export function drawCluster(status) {
  const now = performance.now() / 1000;
  const stages = status.stages.map(timed);
  if (previous) {
    const rate = Math.max(status.generated_tokens - previous.status.generated_tokens, 0) / (now - previous.time);
    rates = [...rates.filter(({ time }) => now - time < WINDOW_S), { time: now, rate }];
    const seen = previous.status.events.at(-1)?.time ?? 0;
    if (status.events.some(({ kind, time }) => kind === "failure" && time > seen)) failures.push(now);
    failures = failures.filter((time) => now - time < WINDOW_S);
  }
  previous = { time: now, status, stages };

  const isFleet = status.replicas.length > 1;
  const replicas = status.replicas.map((each, index) => {
    const own = (items) => items.filter((item) => item.replica === index);
    return replica(isFleet ? `Replica ${index}` : "Pipeline", each, own(stages), own(status.nodes));
  });
  const points = rates.map(({ time, rate }) => ({ age: now - time, rate }));
  update(byId("figures"), figures(status));
  update(byId("replicas"), replicas);
  update(byId("plot"), plot(points, failures.map((time) => now - time)));
  update(byId("events"), status.events.slice(-EVENTS_SHOWN).reverse().map((each) => event(each, isFleet)));
}

/** Adds the mean time of the stage's latest steps. */
function timed(stage) {
  const isSame = (other) => ["replica", "node", "start_layer", "end_layer"].every((name) => other[name] === stage[name]);
  const before = previous?.stages.find((other) => isSame(other) && other.steps <= stage.steps);
  const steps = stage.steps - (before?.steps ?? 0);
  const seconds = steps ? (stage.busy_seconds - (before?.busy_seconds ?? 0)) / steps : before?.step_seconds;
  return { ...stage, step_seconds: seconds };
}

function figures(status) {
  const percent = (part, whole) => `${whole ? Math.round((100 * part) / whole) : 0}%`;
  const { cache } = status;
  const shown = {
    "Tokens a second": (rates.at(-1)?.rate ?? 0).toFixed(0),
    Running: status.running,
    Waiting: status.waiting,
    "Cache in use": percent(cache.running_tokens + cache.idle_tokens, cache.capacity_tokens),
    "Cache hits": percent(status.cached_tokens, status.prompt_tokens),
    Recoveries: status.recoveries,
  };
  return Object.entries(shown).map(([name, value]) => el("div", { class: "card" }, el("dt", {}, name), el("dd", {}, value)));
}

function event({ time, kind, text, replica: index }, isFleet) {
  const when = new Date(1000 * time);
  const stamp = el("time", { datetime: when.toISOString() }, when.toLocaleTimeString());
  return el("li", {}, stamp, badge(kind), isFleet && `Replica ${index}: `, text);
}
