// The conversation: sending a message, and showing its answer as it streams.

import { events } from "./api.js";
import { byId, element, expand, updateChildren } from "./dom.js";
import { markdown } from "./markdown.js";

const [turns, message, settings] = ["turns", "message", "settings"].map(byId);

let history = [];
let answering = null; // the AbortController of the answer under way

export function showModels(names) {
  const chosen = byId("model").value;
  byId("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

async function ask(question) {
  const conversation = history; // "New chat" replaces it, perhaps before this answer ends
  const turn = { role: "user", content: question };
  const answer = new Answer();
  turns.append(element("div", { className: "user" }, question), answer.node);
  turns.scrollTop = turns.scrollHeight;
  setAnswering(new AbortController());
  const { signal } = answering;
  try {
    for await (const chunk of events("v1/chat/completions", requestBody(turn), signal)) answer.add(chunk);
  } catch (error) {
    if (signal.aborted) answer.ending = "stopped";
    else answer.fail(error.message);
    if (!signal.aborted && !answer.text && !message.value) setMessage(question); // to try again
  }
  if (answer.text) conversation.push(turn, { role: "assistant", content: answer.text });
  answer.finish();
  setAnswering(null);
}

function requestBody(turn) {
  const system = byId("system").value.trim();
  const numbers = [...new FormData(settings)].filter(([, value]) => value !== "");
  return {
    ...Object.fromEntries(numbers.map(([name, value]) => [name, Number(value)])),
    model: byId("model").value || undefined,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...history, turn],
    stream: true,
    stream_options: { continuous_usage_stats: true },
  };
}

class Answer {
  text = "";
  ending = "";
  #reasoning = "";
  #sent = performance.now();
  #first = null; // the time and token count of the first chunk, and of the latest
  #last = null;
  #frame = 0;
  #thoughts = element("div");
  #thinking = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#thoughts);
  #body = element("div", { className: "markdown" });
  #facts = element("p", { className: "facts" }, "Waiting for the first token…");
  node = element("div", { className: "assistant", ariaBusy: "true" }, this.#thinking, this.#body, this.#facts);

  add({ choices: [choice], usage }) {
    this.text += choice.delta.content ?? "";
    this.#reasoning += choice.delta.reasoning_content ?? "";
    if (choice.finish_reason === "length") this.ending = "cut at the token limit";
    this.#last = { at: performance.now(), tokens: usage.completion_tokens };
    this.#first ??= this.#last;
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  fail(problem) {
    this.#facts.before(element("p", { className: "error" }, problem));
  }

  finish() {
    this.#draw();
    this.node.ariaBusy = "false";
  }

  #draw() {
    this.#frame = 0;
    const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 80;
    this.#thinking.hidden = !this.#reasoning;
    this.#thoughts.textContent = this.#reasoning;
    updateChildren(this.#body, markdown(this.text));
    this.#facts.textContent = [...this.#figures(), this.ending].filter(Boolean).join(" · ");
    if (following) turns.scrollTop = turns.scrollHeight;
  }

  #figures() {
    const [first, last] = [this.#first, this.#last];
    if (!first) return [];
    const speed = (1000 * (last.tokens - first.tokens)) / Math.max(1, last.at - first.at);
    return [
      `${last.tokens} token${last.tokens === 1 ? "" : "s"}`,
      speed && `${speed.toFixed(speed < 10 ? 1 : 0)} tokens/s`,
      `first in ${Math.round(first.at - this.#sent)} ms`,
    ];
  }
}

function setAnswering(controller) {
  answering = controller;
  byId("send").textContent = answering ? "Stop" : "Send";
  byId("send").classList.toggle("primary", !answering);
}

function setMessage(text) {
  message.value = text;
  fitMessage();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function send() {
  const question = message.value.trim();
  if (answering || !question) return;
  if (!settings.checkValidity()) {
    expand(byId("settings-toggle"), true);
    settings.reportValidity();
    return;
  }
  setMessage("");
  ask(question);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  message.focus();
  if (answering) answering.abort();
  else send();
};
message.oninput = fitMessage;
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") answering?.abort();
};
byId("settings-toggle").onclick = () => expand(byId("settings-toggle"));
byId("clear").onclick = () => {
  answering?.abort();
  history = [];
  turns.replaceChildren();
  message.focus();
};
