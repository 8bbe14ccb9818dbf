// Plots the tokens a second of the last two minutes, with a line at each failure.

import { el, svg } from "./dom.js";
import { WINDOW_S } from "./readings.js";

const HEIGHT = 100;

/** Each run's points have a `rate` and an `age` in seconds. Nothing is drawn between runs. `marks` are ages too. */
export function plot(runs, marks) {
  const peak = Math.max(...runs.flat().map(({ rate }) => rate), 0);
  const top = roundedUp(peak);
  const x = (age) => (WINDOW_S - age).toFixed(1);
  const drawn = (run) => {
    const curve = run.map(({ age, rate }) => `${x(age)},${(HEIGHT * (1 - rate / top)).toFixed(1)}`).join(" ");
    const floor = `${x(run.at(-1).age)},${HEIGHT} ${x(run[0].age)},${HEIGHT}`;
    return [svg("polygon", { class: "area", points: `${curve} ${floor}` }), svg("polyline", { class: "curve", points: curve })];
  };
  const label = `Tokens a second in the last two minutes. The peak was ${peak.toFixed(0)}.`;
  const axis = (kind, ...labels) => el("div", { class: `axis ${kind}` }, labels.map((text) => el("span", {}, text)));
  return [
    axis("up", top, top / 2, 0),
    svg(
      "svg",
      { viewBox: `0 0 ${WINDOW_S} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
      [0, HEIGHT / 2, HEIGHT].map((y) => svg("line", { class: "rule", x2: WINDOW_S, y1: y, y2: y })),
      runs.map(drawn),
      marks.map((age) => svg("line", { class: "mark", x1: x(age), x2: x(age), y2: HEIGHT })),
    ),
    axis("along", "2 min ago", "1 min", "now"),
  ];
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 10)));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value);
}
