// Keeps the page up to date with the server, and asks for a key when it wants one.

import { refreshAdmin, unrestoredModels } from "./admin.js";
import { get, savedKey } from "./api.js";
import { endFirstListing, explainWaiting } from "./chat.js";
import { draft, focusMessage } from "./composer.js";
import { byId, expand, showText } from "./dom.js";
import { showStatus, showUnknown } from "./live.js";
import { showModels } from "./settings.js";
import { store } from "./storage.js";

const POLL_MS = 1000;

let listed = null; // the models that the picker was filled for
let askedForKey = false;
let pollNow = () => {};

async function refresh() {
  const key = savedKey();
  try {
    const { models } = await get("status");
    showStatus({ ...unrestoredModels(), ...models });
    explainWaiting(models);
    const names = JSON.stringify([key, ...Object.keys(models)]);
    if (names !== listed) {
      showModels((await get("v1/models")).data);
      listed = names;
      refreshAdmin().catch(forgetList); // chatting goes on while the manager restarts
    }
    showText(byId("problem"), "");
  } catch (error) {
    if (key !== savedKey()) return; // this says nothing of the key that has been entered since
    forgetList(); // a server that comes back may have other models under the same names
    showUnknown();
    explainWaiting(null);
    showText(byId("problem"), error.message);
    if (error.status === 401 && !askedForKey) askForKey();
  }
}

function forgetList() {
  listed = null;
}

function askForKey() {
  askedForKey = true;
  expand(byId("key-toggle"), true);
  // Someone who has entered a key, or begun a message, is typing elsewhere by now.
  if (!savedKey() && !draft().text && document.activeElement.matches("body, #message")) byId("key").focus();
}

byId("key").value = savedKey();
byId("key").onfocus = () => byId("key").select(); // so that a new key replaces a wrong one
byId("key-toggle").onclick = () => {
  expand(byId("key-toggle"));
  byId("key").focus();
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  store("key", byId("key").value.trim());
  askedForKey = false;
  expand(byId("key-toggle"), false);
  focusMessage();
  pollNow();
};

const tabs = document.querySelectorAll("nav button");
for (const tab of tabs) {
  tab.onclick = () => {
    document.body.dataset.view = tab.dataset.view;
    for (const other of tabs) other.ariaPressed = String(other === tab);
  };
}

byId("base-url").textContent = new URL("v1", document.baseURI);
window.onfocus = forgetList; // an adapter that was added meanwhile does not show in /status
document.onvisibilitychange = () => pollNow();

for (;;) {
  if (!document.hidden) await refresh();
  endFirstListing();
  await new Promise((wake) => {
    pollNow = wake;
    setTimeout(wake, POLL_MS);
  });
}
