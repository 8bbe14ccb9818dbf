// What the page has read of the server. The server gives totals, and a rate is their change between two readings.

export const WINDOW_S = 120;
const LONGEST_INTERVAL_S = 4; // over a longer one, nobody knows when the tokens came

let latest = null;
let runs = []; // of rates with no gap between them

export const now = () => performance.now() / 1000;

/** The last `status`, the page's `time` of it, its `rate` if that is known, and its `stages` with their pace. */
export const latestReading = () => latest;
export const recentRuns = () => runs.map((run) => run.filter(isRecent)).filter((run) => run.length);

export function record(status) {
  const isSameServer = latest?.status.started_at === status.started_at;
  const seconds = status.time - latest?.status.time;
  const isUnbroken = isSameServer && seconds > 0 && seconds < LONGEST_INTERVAL_S;
  const rate = isUnbroken ? (status.generated_tokens - latest.status.generated_tokens) / seconds : null;
  const stages = status.stages.map((stage) => timed(stage, isSameServer ? latest.stages : []));
  runs = recentRuns();
  if (isUnbroken && (latest.rate === null || !runs.length)) runs.push([]);
  if (isUnbroken) runs.at(-1).push({ time: now(), rate });
  latest = { status, time: now(), rate, stages };
}

const isRecent = ({ time }) => now() - time < WINDOW_S;

/** Adds the mean time of the stage's latest steps. */
function timed(stage, earlier) {
  const isSame = (other) => ["replica", "node", "start_layer", "end_layer"].every((name) => other[name] === stage[name]);
  const before = earlier.find((other) => isSame(other) && other.steps <= stage.steps && other.busy_seconds <= stage.busy_seconds);
  const steps = stage.steps - (before?.steps ?? 0);
  const seconds = steps ? (stage.busy_seconds - (before?.busy_seconds ?? 0)) / steps : before?.step_seconds;
  return { ...stage, step_seconds: seconds };
}
