// The live view: a card for each model, from successive answers of /status.

import { confirmRemoval } from "./admin.js";
import { Chart } from "./chart.js";
import { byId, element, modelName, quietButton, showText, updateChildren } from "./dom.js";

const cards = new Map();

export function showStatus(models) {
  for (const [name, card] of cards) {
    if (Object.hasOwn(models, name)) continue;
    card.node.remove();
    cards.delete(name);
  }
  for (const [name, model] of Object.entries(models)) {
    if (!cards.has(name)) {
      cards.set(name, new Card(name));
      byId("cards").append(cards.get(name).node);
    }
    cards.get(name).show(model, performance.now());
  }
}

export function showUnknown() {
  for (const card of cards.values()) card.showUnknown();
}

class Card {
  #state = element("span", { className: "state" });
  #error = element("p", { className: "error" });
  #replicas = element("ul", { className: "replicas" });
  #charts = {
    speed: new Chart("Tokens/s", { least: 10 }),
    running: new Chart("Running"),
    queued: new Chart("Queued"),
    replicas: new Chart("Replicas", { least: 2 }),
    kv: new Chart("KV use", { unit: "%", least: 1 }),
  };
  #earlier = { at: 0, counts: new Map() };

  constructor(name) {
    const charts = Object.values(this.#charts).map((chart) => chart.node);
    const remove = quietButton("Remove", () => confirmRemoval(name));
    remove.classList.add("admin");
    this.node = element(
      "article",
      { className: "card", ariaLabel: name },
      element("div", { className: "title" }, element("h3", {}, modelName(name)), remove, this.#state),
      this.#error,
      element("div", { className: "charts" }, charts),
      this.#replicas,
    );
  }

  show({ state, error, queued, replicas }, now) {
    if (state === "unknown") return this.showUnknown();
    const total = (key) => replicas.reduce((sum, replica) => sum + replica[key], 0);
    const values = {
      speed: this.#speed(replicas, now),
      running: total("running"),
      queued: queued + total("waiting"),
      replicas: replicas.length,
      kv: (100 * total("kv_blocks_held")) / (total("kv_blocks") || 1),
    };
    for (const [key, value] of Object.entries(values)) this.#charts[key].add(now, value);
    const hasNothingToChart = Object.values(this.#charts).every((chart) => chart.isFlat);
    this.node.classList.toggle("idle", hasNothingToChart);
    this.#showState(state, error ?? "", replicas);
  }

  showUnknown() {
    for (const chart of Object.values(this.#charts)) chart.showUnknown();
    this.#showState("unknown", "", []);
  }

  #showState(state, error, replicas) {
    this.#state.textContent = state;
    this.node.dataset.state = state;
    showText(this.#error, error);
    updateChildren(this.#replicas, replicas.map(describe));
  }

  // By replica, since a sum of their counters would fall when one leaves.
  #speed(replicas, now) {
    const counts = new Map(replicas.map((replica) => [replica.id, replica.generated_tokens]));
    let tokens = 0;
    for (const [id, count] of counts) tokens += count - (this.#earlier.counts.get(id) ?? count) || 0;
    const seconds = (now - this.#earlier.at) / 1000;
    this.#earlier = { at: now, counts };
    return tokens / seconds;
  }
}

function describe({ id, node, device, gpu_ids: gpus, runner, running }) {
  const place = gpus.length ? `${device}, GPU ${gpus.join("+")}` : device;
  return element(
    "li",
    { title: `On node ${node}` },
    element("code", {}, id),
    element("span", {}, `${runner} on ${place}`),
    element("span", {}, `${running} running`),
  );
}
