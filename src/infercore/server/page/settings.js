// The dialog for the system prompt and the sampling controls. Its number fields have the API's own names.

import { byId } from "./dom.js";
import { savedSettings, saveSettings } from "./store.js";

const dialog = byId("settings");
const { system } = dialog.querySelector("form").elements;
const controls = [...dialog.querySelectorAll("input")];

byId("show-settings").addEventListener("click", () => {
  const settings = savedSettings();
  system.value = settings.system;
  for (const input of controls) input.value = settings.sampling[input.name] ?? "";
  dialog.showModal();
});

byId("cancel-settings").addEventListener("click", () => dialog.close());

dialog.addEventListener("submit", (event) => {
  event.preventDefault();
  const given = controls.filter((input) => input.value).map((input) => [input.name, input.valueAsNumber]);
  saveSettings({ system: system.value, sampling: Object.fromEntries(given) });
  dialog.close();
});
