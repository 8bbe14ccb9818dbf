// Switches between the views, and keeps reading the server's state.

import { fetchCluster, Refusal } from "./api.js";
import { focusPrompt } from "./chat.js";
import { drawCluster } from "./cluster.js";
import { byId, say, update } from "./dom.js";
import "./settings.js";

const READ_EVERY_MS = 1000;

function showView() {
  const view = location.hash === "#cluster" ? "cluster" : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const isShown = link.hash === `#${view}`;
    link.setAttribute("aria-current", isShown ? "page" : "false");
    byId(`${link.hash.slice(1)}-view`).hidden = !isShown;
  }
}

function showState(state, trouble) {
  byId("state").className = `badge ${state}`;
  update(byId("state"), state);
  say(byId("trouble"), trouble);
}

async function watch() {
  const status = await fetchCluster().catch((error) => {
    if (error.status === 401) showState("locked");
    else showState("offline", error instanceof Refusal ? error.message : "The server does not answer. Trying again.");
  });
  setTimeout(watch, READ_EVERY_MS);
  if (!status) return;
  const pause = status.state === "recovering" && "The pipeline is changing. Answers are paused, and will carry on.";
  showState(status.state, status.waiting_for || pause);
  update(byId("model"), status.model);
  drawCluster(status);
}

addEventListener("hashchange", showView);
showView();
focusPrompt();
watch();
