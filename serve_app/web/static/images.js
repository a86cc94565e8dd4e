// Images that are attached to a message, as data URLs.

import { element } from "./dom.js";

// Every turn sends the chat's images again, and a vision model scales them down anyway.
const MAX_EDGE = 1536;

/** An upright JPEG, without the file's metadata. Rejects a file that is not an image. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_EDGE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((edge) => Math.max(1, Math.round(edge * scale)));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // or black text on a clear ground would turn all black
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

/** `url` is null for an image that the browser had no room to keep across a reload. */
export function thumbnail(url) {
  return url ? element("img", { src: url, alt: "Attached image" }) : element("em", {}, "(image not kept) ");
}
