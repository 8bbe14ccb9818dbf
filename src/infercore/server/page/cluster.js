// The cluster view.

import { badge, byId, el, say, update } from "./dom.js";
import { replica } from "./pipeline.js";
import { plot } from "./plot.js";
import { latestReading, now, recentRuns, WINDOW_S } from "./readings.js";
import { size } from "./units.js";

const EVENTS_SHOWN = 30;
const MOST_OPEN_CARDS = 6;

/** With `isStale` the server has stopped answering, and all that is drawn is from its last reading. */
export function drawCluster(isStale) {
  if (!latestReading()) return;
  const { status, time, rate, stages } = latestReading();
  const age = now() - time;
  const isFleet = status.replicas.length > 1;
  const view = { isStale, isRoomy: status.nodes.length <= MOST_OPEN_CARDS };
  const replicas = status.replicas.map((each, index) => {
    const own = (items) => items.filter((item) => item.replica === index);
    const title = isFleet ? `Replica ${index}` : status.models.length > 1 ? `Pipeline of ${status.model}` : "Pipeline";
    return replica(title, each, own(stages), own(status.nodes), view);
  });
  const runs = recentRuns().map((run) => run.map((point) => ({ age: now() - point.time, rate: point.rate })));
  const failures = status.events.filter(({ kind }) => kind === "failure").map((each) => age + status.time - each.time);
  byId("cluster-view").classList.toggle("stale", isStale);
  say(byId("stale"), isStale && `These figures are stale. The server last answered ${age.toFixed(0)} s ago.`);
  update(byId("figures"), figures(status, isStale ? null : rate));
  update(byId("replicas"), replicas);
  update(byId("models"), status.models.map((each) => model(each, isStale)));
  update(byId("pool"), status.pool?.budget_bytes && `${size(status.pool.used_bytes)} of ${size(status.pool.budget_bytes)}`);
  update(byId("plot"), plot(runs, failures.filter((each) => each < WINDOW_S)));
  update(byId("events"), status.events.slice(-EVENTS_SHOWN).reverse().map((each) => event(each, isFleet)));
}

function figures(status, rate) {
  const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
  const { cache, answers } = status;
  const shown = {
    "Tokens/s": rate?.toFixed(0) ?? "–",
    Running: status.running,
    Waiting: status.waiting,
    "KV cache use": percent(cache.running_tokens + cache.idle_tokens, cache.capacity_tokens),
    "Cache hits": percent(status.cached_tokens, status.prompt_tokens),
    Recoveries: status.recoveries,
    "Moved answers": status.moves,
    "Failed answers": answers.error,
  };
  return Object.entries(shown).map(([name, value]) => {
    const tone = name === "Failed answers" && value ? "bad" : "";
    return el("div", { class: "card" }, el("dt", {}, name), el("dd", { class: tone }, value));
  });
}

function model({ name, task, state, error, memory_bytes: bytes, context_length: context, expires_in: left }, isStale) {
  const facts = [
    task,
    context && `${context.toLocaleString()} tokens`,
    bytes && size(bytes),
    left !== null && `leaves in ${left.toFixed(0)} s`,
    error,
  ];
  const hint = el("span", { class: "hint" }, facts.filter(Boolean).join(" · "));
  return el("li", {}, el("span", {}, name), badge(isStale ? "unknown" : state), hint);
}

function event({ time, kind, text, replica: index }, isFleet) {
  const when = new Date(1000 * time);
  const stamp = el("time", { datetime: when.toISOString() }, when.toLocaleTimeString());
  return el("li", { title: text }, stamp, badge(kind), isFleet && `Replica ${index}: `, text);
}
