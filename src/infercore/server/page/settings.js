// The dialog for the system prompt and the sampling controls. Its number fields have the API's names and ranges.

import { byId, update } from "./dom.js";
import { savedSettings, saveSettings } from "./store.js";

const dialog = byId("settings");
const { system } = dialog.querySelector("form").elements;
const controls = [...dialog.querySelectorAll("input")];

export function openSettings() {
  const settings = savedSettings();
  system.value = settings.system;
  for (const input of controls) input.value = settings.sampling[input.name] ?? "";
  dialog.showModal();
  firstWrong();
}

/** Says under each field what is wrong with it. */
function firstWrong() {
  for (const input of controls) {
    const range = input.max ? `from ${input.min} to ${input.max}` : `of ${input.min} or more`;
    input.setAttribute("aria-invalid", !input.validity.valid);
    update(input.nextElementSibling, !input.validity.valid && `Give a ${input.step ? "" : "whole "}number ${range}.`);
  }
  return controls.find((input) => !input.validity.valid);
}

byId("cancel-settings").addEventListener("click", () => dialog.close());

dialog.addEventListener("submit", (event) => {
  event.preventDefault();
  const wrong = firstWrong();
  if (wrong) return wrong.focus();
  const given = controls.filter((input) => input.value).map((input) => [input.name, input.valueAsNumber]);
  saveSettings({ system: system.value, sampling: Object.fromEntries(given) });
  dialog.close();
});
