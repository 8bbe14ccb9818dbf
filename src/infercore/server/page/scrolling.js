// Keeps the end of the conversation in view as it grows, but leaves a reader who has scrolled back where they are.

import { byId } from "./dom.js";

const AT_THE_END_PX = 8;
const scroller = byId("scroller");
let isFollowing = true;
let isPressed = false; // a button must not move from under a click
let lastTop = 0;

export function scrollToEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.addEventListener("scroll", () => {
  const { scrollHeight, scrollTop, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < AT_THE_END_PX) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
});
scroller.addEventListener("pointerdown", () => (isPressed = true));
for (const name of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(name, () => (isPressed = false));

const observer = new ResizeObserver(() => isFollowing && !isPressed && scrollToEnd());
observer.observe(byId("messages"));
observer.observe(scroller);
