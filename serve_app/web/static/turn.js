// One question and its answer, drawn as the answer streams.

import { copyButton, counted, element, quietButton, showText, updateChildren } from "./dom.js";
import { explainWait } from "./explain.js";
import { thumbnail } from "./images.js";
import { markdown } from "./markdown.js";

const PAUSE_MS = 1500; // a longer silence in mid-answer is explained

export class Turn {
  #sent = performance.now();
  #first = null; // the time and token count of the first chunk, and of the latest
  #last = null;
  #frame = 0;
  #wasThinking = false;
  #replicas = new Set(); // those that the model has had since the latest chunk
  #present = []; // those that it had when last asked
  #thoughts = element("div");
  #thinking = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#thoughts);
  #body = element("div", { className: "markdown" });
  #wait = element("p", { className: "wait", role: "status" }, "Waiting for the first token");
  #error = element("p", { className: "error", hidden: true });
  #facts = element("span", { className: "facts" });
  #answer = element("div", { className: "assistant", ariaBusy: "true" });

  /** `question` has `text` and `images`. The other fields are given for a turn that was stored. */
  constructor({ question, model, text = "", reasoning = "", figures = [], ending = "", error = "" }, onRetry) {
    Object.assign(this, { question, model, text, reasoning, figures, ending, error });
    const retry = quietButton("Retry", onRetry);
    retry.classList.add("retry");
    const footer = element("footer", {}, this.#facts, copyButton(this.#body, () => this.text), retry);
    this.#answer.append(this.#thinking, this.#body, this.#wait, this.#error, footer);
    const images = element("div", { className: "images" }, question.images.map(thumbnail));
    const asked = element("div", { className: "user" }, images, question.text);
    this.node = element("div", { className: "turn" }, asked, this.#answer);
  }

  get hasBegun() {
    return Boolean(this.text || this.reasoning);
  }

  toJSON() {
    const { question, model, text, reasoning, figures, ending, error } = this;
    return { question, model, text, reasoning, figures, ending, error };
  }

  add({ choices: [choice], usage }) {
    this.text += choice.delta.content ?? "";
    this.reasoning += choice.delta.reasoning_content ?? "";
    if (choice.finish_reason === "length") this.ending = "cut at the token limit";
    this.#last = { at: performance.now(), tokens: usage.completion_tokens };
    this.#first ??= this.#last;
    this.figures = this.#measure();
    this.#replicas = new Set(this.#present);
    this.#wait.hidden = true;
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  /** Says why nothing comes. `status` is the model's entry in /status, or null. */
  showStatus(status) {
    this.#present = (status?.replicas ?? []).map((replica) => replica.id);
    for (const id of this.#present) this.#replicas.add(id);
    if (this.#last && performance.now() - this.#last.at < PAUSE_MS) return;
    const hasLostReplica = this.#replicas.size > this.#present.length;
    showText(this.#wait, explainWait(status, { hasBegun: this.hasBegun, hasLostReplica }));
  }

  finish() {
    this.#draw();
    this.#wait.hidden = true;
    this.#answer.ariaBusy = "false";
  }

  #draw() {
    this.#frame = 0;
    this.#thinking.hidden = !this.reasoning;
    this.#thoughts.textContent = this.reasoning;
    // It is open while the model thinks. After that it is the reader's to open.
    const isThinking = !this.text;
    if (isThinking !== this.#wasThinking) this.#thinking.open = isThinking;
    this.#wasThinking = isThinking;
    updateChildren(this.#body, markdown(this.text));
    showText(this.#error, this.error);
    const withoutOwner = this.model.split("/").at(-1);
    this.#facts.textContent = [withoutOwner, ...this.figures, this.ending].filter(Boolean).join(" · ");
  }

  #measure() {
    const [first, last] = [this.#first, this.#last];
    const speed = (1000 * (last.tokens - first.tokens)) / Math.max(1, last.at - first.at);
    const wait = first.at - this.#sent;
    return [
      counted(last.tokens, "token"),
      speed && `${speed.toFixed(speed < 10 ? 1 : 0)} tokens/s`,
      wait < 1000 ? `first in ${Math.round(wait)} ms` : `first in ${(wait / 1000).toFixed(1)} s`,
    ];
  }
}
