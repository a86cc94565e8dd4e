// The Markdown that models write, as DOM nodes. HTML in it stays text, and no image is loaded.

import { element } from "./dom.js";

const MAX_DEPTH = 12; // of lists and quotes; a model can loop, and write thousands
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ *([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ *> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Spans are bounded, so that unclosed marks cost linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#[\]<>])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<href>https?:\/\/[^\s()]{1,2000})\)/,
    /\*\*(?=\S)(?<strong>.{1,500}?)(?<=\S)\*\*(?!\*)/,
    /~~(?=\S)(?<del>.{1,500}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?=[^\s*_])(?<em>.{1,500}?)(?<=[^\s*])\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push((readerFor(lines) ?? paragraph)(lines, depth));
    else lines.shift();
  }
  return nodes;
}

// Each reader takes its block off the front of `lines`, and returns its node.
function readerFor([line, next = ""]) {
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(next)) return table;
}

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, spaces) => line.slice(Math.min(spaces, indentOf(line)));

function paragraph(lines) {
  return element("p", {}, inline(takeWhile(lines, (line) => line.trim() && !readerFor(lines)).join("\n")));
}

function code(lines) {
  const [, indent, fence, language] = lines.shift().match(FENCE);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const body = takeWhile(lines, (line) => !closes(line));
  lines.shift();
  const text = element("code", {}, body.map((line) => dedent(line, indent.length)).join("\n"));
  const copy = element("button", { type: "button", onclick: () => copyText(text) }, "Copy");
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, text));
}

function copyText(node) {
  getSelection().selectAllChildren(node); // all that can be done over plain HTTP, beyond loopback
  navigator.clipboard?.writeText(node.textContent);
}

function heading(lines) {
  const [, marks, text] = lines.shift().match(HEADING);
  return element(`h${Math.min(6, marks.length + 2)}`, {}, inline(text)); // below the page's own
}

function rule(lines) {
  lines.shift();
  return element("hr");
}

function quote(lines, depth) {
  const body = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(body, depth + 1));
}

function list(lines, depth) {
  const numberOf = (line) => parseInt(line.match(ITEM)[2], 10);
  const ordered = (line) => !Number.isNaN(numberOf(line));
  const first = lines[0];
  const node = ordered(first) ? element("ol", { start: numberOf(first) }) : element("ul");
  while (lines.length && readerFor(lines) === list && ordered(lines[0]) === ordered(first)) {
    const [marker, indent] = lines[0].match(ITEM);
    const opening = lines.shift().slice(marker.length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const body = [opening, ...rest.map((line) => dedent(line, marker.length))];
    node.append(element("li", {}, blocks(body, depth + 1)));
  }
  return node;
}

function table(lines) {
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
  };
  const [head] = lines.splice(0, 2);
  const body = takeWhile(lines, (line) => line.includes("|"));
  return element("table", {}, row("th", head), body.map((line) => row("td", line)));
}

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ escaped, code, label, href, strong, del, em }) {
  if (code) return element("code", {}, code);
  if (href) return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, inline(label));
  if (strong) return element("strong", {}, inline(strong));
  if (del) return element("del", {}, inline(del));
  if (em) return element("em", {}, inline(em));
  return escaped;
}
