// The conversation. The model is sent exactly the turns that are on screen, so a question that
// gets no answer leaves the screen, and goes back to where it was written.

import { events } from "./api.js";
import { clearDraft, draft, focusMessage, restoreDraft, showNotice } from "./composer.js";
import { byId, expand } from "./dom.js";
import { explainError } from "./explain.js";
import { checkSettings, chosenModel, readSettings } from "./settings.js";
import { store, stored } from "./storage.js";
import { Turn } from "./turn.js";

const NEAR_END_PX = 40;
const LEAST_HEIGHT_PX = 120; // of the conversation; with less, the settings make way for an answer
const [scroller, list] = ["conversation", "turns"].map(byId);

let turns = [];
let isFollowing = true; // whether the view stays at the conversation's end
let answering = null; // the turn under way, its model, its AbortController, and the turn that it retries

// A message that is sent while the page still asks for the models waits for that answer.
export let endFirstListing;
const firstListing = new Promise((resolve) => (endFirstListing = resolve));

/** `models` is that of /status, or null if the server has not given it. */
export function explainWaiting(models) {
  answering?.turn.showStatus(models?.[answering.model.parent ?? answering.model.id] ?? null);
}

async function send() {
  await firstListing;
  const question = draft();
  if (!(question.text || question.images.length) || !canAsk(question)) return;
  clearDraft();
  ask(question);
}

function retry() {
  const last = turns.at(-1);
  if (!canAsk(last.question)) return;
  setTurns(turns.slice(0, -1));
  ask(last.question, last);
}

function canAsk(question) {
  if (answering || !checkSettings()) return false;
  const model = chosenModel();
  const hasImages = [question, ...turns.map((turn) => turn.question)].some(({ images }) => images.some(Boolean));
  let obstacle = model ? "" : "There is no model to chat with yet.";
  if (model && hasImages && !model.vision) {
    obstacle = `${model.id} does not take images. Choose a model that does, or start a new chat without them.`;
  }
  showNotice(obstacle);
  return !obstacle;
}

async function ask(question, retried = null) {
  const model = chosenModel();
  const body = requestBody(model, question);
  const turn = new Turn({ question, model: model.id }, retry);
  const controller = new AbortController();
  store("model", model.id); // or a model that is added later could take this chat over
  setTurns([...turns, turn]);
  setAnswering({ turn, model, controller, retried });
  isFollowing = true;
  if (scroller.clientHeight < LEAST_HEIGHT_PX) expand(byId("settings-toggle"), false);
  try {
    for await (const chunk of events("POST", "v1/chat/completions", body, controller.signal)) {
      if (controller.signal.aborted) return;
      turn.add(chunk);
    }
    if (!controller.signal.aborted) finish();
  } catch (error) {
    if (!controller.signal.aborted) breakOff(explainError(error, model, turns.length === 1));
  }
}

function requestBody(model, question) {
  const { system, sampling } = readSettings();
  const earlier = turns.flatMap((turn) => [userMessage(turn.question), { role: "assistant", content: turn.text }]);
  return {
    ...sampling,
    model: model.id,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...earlier, userMessage(question)],
    stream: true,
    stream_options: { continuous_usage_stats: true },
  };
}

function userMessage({ text, images }) {
  const parts = images.filter(Boolean).map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

/** Ends the answer early: for `problem`, or with none because it was stopped. */
function breakOff(problem = "") {
  if (!answering) return;
  const { turn, controller, retried } = answering;
  controller.abort();
  if (turn.hasBegun) {
    turn.error = problem;
    turn.ending = problem ? "" : "stopped";
  } else {
    setTurns([...turns.slice(0, -1), ...(retried ? [retried] : [])]);
    if (!retried) restoreDraft(turn.question);
    showNotice(problem);
  }
  finish();
}

function finish() {
  answering.turn.finish();
  setAnswering(null);
  store("turns", turns);
}

function setTurns(wanted) {
  for (const turn of turns) if (!wanted.includes(turn)) turn.node.remove();
  list.append(...wanted.filter((turn) => !turns.includes(turn)).map((turn) => turn.node));
  turns = wanted;
}

function setAnswering(state) {
  answering = state;
  byId("send").textContent = answering ? "Stop" : "Send";
  byId("send").classList.toggle("primary", !answering);
}

// The end of the conversation stays in view, whatever grows, unless the reader has scrolled up.
let lastTop = 0;
scroller.onscroll = () => {
  const isNearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  if (isNearEnd || scroller.scrollTop < lastTop) isFollowing = isNearEnd;
  lastTop = scroller.scrollTop;
};
const resizes = new ResizeObserver(() => {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
});
resizes.observe(scroller);
resizes.observe(list);

byId("send").onclick = (event) => {
  focusMessage();
  if (event.detail > 1) return; // the first click has turned Send into Stop, or the reverse
  if (answering) breakOff();
  else send();
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing && !event.target.closest("dialog")) breakOff();
};
byId("clear").onclick = () => {
  breakOff();
  setTurns([]);
  store("turns", turns);
  showNotice("");
  focusMessage();
};
window.onpagehide = () => breakOff();

setTurns(stored("turns", []).map((fields) => new Turn(fields, retry)));
for (const turn of turns) turn.finish();
