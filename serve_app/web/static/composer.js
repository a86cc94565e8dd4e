// The message that is being written: its text, its images, and the notice above it.

import { byId, element, showText } from "./dom.js";
import { readImage, thumbnail } from "./images.js";
import { chosenModel } from "./settings.js";
import { store, stored } from "./storage.js";

const message = byId("message");

let images = [];

export const draft = () => ({ text: message.value.trim(), images });
export const focusMessage = () => message.focus();
export const showNotice = (text) => showText(byId("notice"), text);

export function clearDraft() {
  setText("");
  setImages([]);
}

/** Puts a question that got no answer before whatever has been written since. */
export function restoreDraft(question) {
  setText([question.text, message.value].filter(Boolean).join("\n\n"));
  setImages([...question.images.filter(Boolean), ...images]);
}

function setText(text) {
  message.value = text;
  onEdit();
}

function onEdit() {
  store("draft", message.value);
  fitMessage();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function setImages(urls) {
  images = urls;
  store("attachments", { images });
  const attachment = (url, index) => {
    const onclick = () => setImages(images.toSpliced(index, 1));
    const button = element("button", { type: "button", ariaLabel: "Remove image", onclick }, "×");
    return element("li", {}, thumbnail(url), button);
  };
  byId("attachments").replaceChildren(...images.map(attachment));
}

async function attach(files) {
  showNotice("");
  if (!chosenModel()?.vision) return showNotice("This model does not take images. Choose one that does.");
  for (const file of files) {
    const url = await readImage(file).catch(() => null);
    if (url) setImages([...images, url]);
    else showNotice(`${file.name} is not an image that this browser can read. Use PNG, JPEG, WebP or GIF.`);
  }
}

message.oninput = onEdit;
window.onresize = fitMessage;
message.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside the text.
  if (files.length && !types.includes("text/plain")) attach([...files]);
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault(); // or the browser leaves the page for the file
  attach([...event.dataTransfer.files]);
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = () => {
  attach([...byId("files").files]);
  byId("files").value = ""; // so that the same file can be chosen again
  focusMessage();
};

restoreDraft({ text: stored("draft", ""), images: stored("attachments", { images: [] }).images });
