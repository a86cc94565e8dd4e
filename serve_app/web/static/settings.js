// The model to chat with, the system prompt and the sampling settings.

import { byId, expand, modelName, updateChildren } from "./dom.js";
import { store, stored } from "./storage.js";

const [picker, form] = ["model", "settings"].map(byId);

let models = []; // entries of /v1/models

export const chosenModel = () => models.find((model) => model.id === picker.value);

export function showModels(served) {
  models = served.filter((model) => model.task === "generate");
  const names = models.map((model) => model.id);
  updateChildren(picker, names.map((name) => new Option(name, name)));
  picker.selectedIndex = Math.max(0, names.indexOf(stored("model", "")));
  showChoice();
}

// A <select> cuts a long name short, and names often differ only at their end. So it is
// transparent, and lies over a label that wraps.
function showChoice() {
  byId("chosen").replaceChildren(modelName(picker.value || "No chat model"));
  byId("attach").hidden = !chosenModel()?.vision;
}

/** Whether all are valid. If not, the first that is wrong is pointed out. */
export function checkSettings() {
  if (!form.checkValidity()) expand(byId("settings-toggle"), true);
  return form.reportValidity();
}

export function readSettings() {
  const { system, ...fields } = Object.fromEntries(new FormData(form));
  const given = Object.entries(fields).filter(([, value]) => value !== "");
  return { system: system.trim(), sampling: Object.fromEntries(given.map(([name, value]) => [name, Number(value)])) };
}

function markChanged() {
  const isChanged = [...new FormData(form).values()].some(Boolean);
  byId("settings-toggle").classList.toggle("changed", isChanged);
}

picker.onchange = () => {
  store("model", picker.value);
  showChoice();
};
form.oninput = () => {
  store("settings", [...new FormData(form)]);
  markChanged();
};
byId("settings-toggle").onclick = () => expand(byId("settings-toggle"));

for (const [name, value] of stored("settings", [])) form.elements[name].value = value;
markChanged();
