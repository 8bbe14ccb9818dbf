// Switches between the views, and keeps reading the server's state.

import { explain, fetchCluster } from "./api.js";
import { drawChat } from "./chat.js";
import { drawCluster } from "./cluster.js";
import { focusPrompt } from "./composer.js";
import { byId, el, say, update } from "./dom.js";
import { setModels } from "./models.js";
import { record } from "./readings.js";

const READ_EVERY_MS = 1000;
const LATE_MS = 3000;

function showView() {
  const view = location.hash === "#cluster" ? "cluster" : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const isShown = link.hash === `#${view}`;
    link.setAttribute("aria-current", isShown ? "page" : "false");
    byId(`${link.hash.slice(1)}-view`).hidden = !isShown;
  }
}

/** The banner is one line. The cluster view has the rest. */
function showState(state, trouble) {
  byId("state").className = `badge ${state}`;
  update(byId("state"), state);
  say(byId("trouble"), trouble && [el("span", { title: trouble }, trouble), el("a", { href: "#cluster" }, "Details")]);
}

function showStatus(status) {
  const { state, trouble, waiting_for: reason } = status;
  if (state === "serving") showState(trouble ? "degraded" : state, trouble);
  else if (state === "recovering") showState(state, `Answers are paused while the pipeline changes. ${trouble ?? ""}`);
  else showState(state, trouble ? `Not serving. ${trouble}` : reason);
  record(status);
  drawCluster(false);
  if (setModels(status.models)) drawChat();
}

function showSilence(error) {
  if (error?.status === 401) showState("locked");
  else showState("offline", `${explain(error)} Trying again.`);
  drawCluster(true);
}

async function watch() {
  const late = setTimeout(showSilence, LATE_MS);
  const status = await fetchCluster().catch(showSilence);
  clearTimeout(late);
  setTimeout(watch, READ_EVERY_MS);
  if (status) showStatus(status);
}

addEventListener("hashchange", showView);
showView();
focusPrompt();
watch();
