// Adding and removing models, for a visitor whom the server lets use /admin.

import { events, get, remove } from "./api.js";
import { byId, expand, showText } from "./dom.js";

const [addForm, removeForm, removeDialog] = ["add-form", "remove-form", "remove-dialog"].map(byId);

let listed = []; // entries of /admin/models

const pathOf = (name) => `admin/models/${encodeURIComponent(name)}`;
const megabytes = (bytes) => Math.round(bytes / 1e6).toLocaleString("en");

/** Shows the controls if the visitor may use them. */
export async function refreshAdmin() {
  const reply = await get("admin/models").catch((error) => {
    if (error.status !== 403) throw error;
  });
  listed = reply?.models ?? [];
  document.body.classList.toggle("is-admin", Boolean(reply));
}

/** Added models that could not be restored at the server's start, in the form of /status. */
export function unrestoredModels() {
  const failed = listed.filter((model) => model.error);
  return Object.fromEntries(failed.map(({ name, error }) => [name, { state: "failed", error, queued: 0, replicas: [] }]));
}

export function confirmRemoval(name) {
  removeForm.reset();
  byId("remove-name").textContent = name;
  byId("remove-returns").hidden = listed.find((model) => model.name === name)?.origin !== "config";
  showText(removeForm.querySelector(".error"), "");
  removeDialog.showModal();
}

async function removeModel({ files }) {
  await remove(`${pathOf(byId("remove-name").textContent)}?files=${Boolean(files)}`);
  removeDialog.close();
}

async function addModel(fields) {
  const source = fields.source.trim().replace(/^https:\/\/huggingface\.co\/([^/]+\/[^/?#]+).*/, "$1");
  const name = fields.name.trim() || source;
  await refreshAdmin();
  // The route would replace it, and drop the settings that this form does not have.
  if (listed.some((model) => model.name === name)) {
    throw new Error(`There is a model named ${name} already. Give this one another name, or remove that one.`);
  }
  const entry = { source, quantize: fields.quantize || undefined };
  if (!fields.awake) entry.autoscaling = { min_replicas: 0 };
  try {
    showProgress("Checking the model");
    for await (const { downloaded, total } of events("PUT", pathOf(name), entry)) {
      if (downloaded < total) showProgress(`${megabytes(downloaded)} of ${megabytes(total)} MB`, downloaded / total);
      else showProgress("Loading the model");
    }
  } finally {
    byId("add-progress").hidden = true;
  }
  addForm.reset();
  expand(byId("add-toggle"), false);
}

function showProgress(text, fraction = null) {
  const [bar, label] = byId("add-progress").children;
  if (fraction === null) bar.removeAttribute("value");
  else bar.value = fraction;
  label.textContent = text;
  byId("add-progress").hidden = false;
}

/** The form is locked while `change` runs, and shows its error. */
function onSubmit(form, change) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    const fields = Object.fromEntries(new FormData(form));
    const [fieldset, problem] = ["fieldset", ".error"].map((selector) => form.querySelector(selector));
    fieldset.disabled = true;
    showText(problem, "");
    try {
      await change(fields);
      await refreshAdmin();
    } catch (error) {
      showText(problem, error.message);
    }
    fieldset.disabled = false;
  };
}

onSubmit(addForm, addModel);
onSubmit(removeForm, removeModel);
byId("remove-cancel").onclick = () => removeDialog.close();
byId("add-toggle").onclick = () => {
  expand(byId("add-toggle"));
  addForm.elements.source.focus();
};
