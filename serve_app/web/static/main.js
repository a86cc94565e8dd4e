// Wires the chat and the live view to the server, and asks for a key when it wants one.

import { get, KeyError, savedKey, saveKey } from "./api.js";
import { showModels } from "./chat.js";
import { byId, expand } from "./dom.js";
import { showStatus } from "./live.js";

const POLL_MS = 1000;

let listed = null; // the models that the picker was filled for
let askedForKey = false;

async function refresh() {
  try {
    const { models } = await get("status");
    showStatus(models);
    const names = JSON.stringify(Object.keys(models));
    if (names !== listed) {
      const talking = (await get("v1/models")).data.filter((model) => model.task === "generate");
      showModels(talking.map((model) => model.id));
    }
    listed = names;
    showProblem("");
  } catch (error) {
    showProblem(error.message);
    if (error instanceof KeyError && !askedForKey) showKeyForm(true);
    askedForKey ||= error instanceof KeyError;
  }
}

function showProblem(text) {
  if (byId("problem").textContent !== text) byId("problem").textContent = text;
  byId("problem").hidden = !text;
  byId("cards").classList.toggle("stale", Boolean(text));
}

function showKeyForm(open) {
  expand(byId("key-toggle"), open);
  byId(byId("key-form").hidden ? "message" : "key").focus();
}

byId("key").value = savedKey();
byId("key-toggle").onclick = () => showKeyForm();
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  saveKey(byId("key").value.trim());
  askedForKey = false;
  showKeyForm(false);
};

const tabs = document.querySelectorAll("nav button");
for (const tab of tabs) {
  tab.onclick = () => {
    document.body.dataset.view = tab.dataset.view;
    for (const other of tabs) other.ariaPressed = String(other === tab);
  };
}

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((wake) => setTimeout(wake, POLL_MS));
}
