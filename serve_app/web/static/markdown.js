// CommonMark and GitHub's tables, as DOM nodes. HTML in it stays text, and no image is loaded.

import { copyButton, element } from "./dom.js";
import { CODE_SPAN, inline, normalLabel } from "./inline.js";

const MAX_DEPTH = 12; // of lists and quotes; a model can loop, and write thousands
const TAB = 4; // columns; as much indentation makes a line code

// Each is matched against a line without its indentation.
const FENCE = /^(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^(#{1,6})(?:\s+|$)(.*)/;
const UNDERLINE = /^(=+|-+)\s*$/;
const RULE = /^([-*_])(?:\s*\1){2,}\s*$/;
const QUOTE = /^>[ \t]?/;
const ITEM = /^(?<marker>[-*+]|(?<number>\d{1,9})[.)])(?<gap>[ \t]+|$)(?<text>.*)/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ \t|:-]+$/;
const DEFINITION = /^\[([^[\]]{1,300})\]:\s*<?(https?:\/\/[^\s<>]+)>?(?:\s+["'(].*["')])?\s*$/;

const CONTAINER_MARKS = /^(?:\s|>|(?:[-*+]|\d{1,9}[.)])\s)*/;
const CELL_BORDER = new RegExp(`\\\\.|${CODE_SPAN.source}|\\|`, "g");

export function markdown(text) {
  const lines = text.split(/\r\n?|\n/);
  const definitions = lines.map((line) => line.trimStart().match(DEFINITION)).filter(Boolean);
  // Reversed, since the first definition of a label counts.
  const references = new Map(definitions.reverse().map(([, label, address]) => [normalLabel(label), address]));
  return blocks(lines, { depth: 0, references });
}

function blocks(lines, { depth, references }) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  while (lines.length) {
    const reader = readerFor(lines);
    if (reader) nodes.push(reader(lines, { depth: depth + 1, references }));
    else lines.shift();
  }
  return nodes;
}

// Each reader takes its block off the front of `lines`, and returns its node.
function readerFor([line, next = ""]) {
  const text = line.trimStart();
  if (!text) return null;
  if (indentOf(line) >= TAB) return indentedCode;
  if (FENCE.test(text)) return fencedCode;
  if (HEADING.test(text)) return heading;
  if (RULE.test(text)) return rule;
  if (QUOTE.test(text)) return quote;
  if (ITEM.test(text)) return list;
  if (DEFINITION.test(text)) return null;
  return text.includes("|") && TABLE_RULE.test(next) ? table : paragraph;
}

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0], taken)) taken.push(lines.shift());
  return taken;
}

function widthOf(text) {
  return [...text].reduce((width, character) => width + (character === "\t" ? TAB - (width % TAB) : 1), 0);
}

const indentOf = (line) => widthOf(line.match(/^[ \t]*/)[0]);

/** Tabs beyond `columns` stay, as a Makefile needs them. */
function dedent(line, columns) {
  let end = 0;
  while (/[ \t]/.test(line.charAt(end)) && widthOf(line.slice(0, end)) < columns) end++;
  const surplus = Math.max(0, widthOf(line.slice(0, end)) - columns);
  return " ".repeat(surplus) + line.slice(end);
}

function continuesParagraph(lines) {
  const reader = readerFor(lines);
  if (reader === list) return !lines[0].trimStart().match(ITEM).groups.text;
  return reader === paragraph || reader === indentedCode;
}

/** Whether the next line goes on with a paragraph that ends `taken`, though it lacks their marks. */
function continuesLazily(lines, taken) {
  if (!continuesParagraph(lines) || readerFor(lines) === list) return false;
  const texts = taken.map((line) => line.replace(CONTAINER_MARKS, ""));
  const isInFence = texts.filter((text) => FENCE.test(text)).length % 2 === 1;
  return !isInFence && readerFor(texts.slice(-1)) === paragraph;
}

function paragraph(lines, { references }) {
  const isUnderline = (line) => indentOf(line) < TAB && UNDERLINE.test(line.trimStart());
  const taken = [lines.shift(), ...takeWhile(lines, (line) => !isUnderline(line) && continuesParagraph(lines))];
  const content = inline(taken.map((line) => line.trim()).join("\n"), references);
  if (!lines.length || !isUnderline(lines[0])) return element("p", {}, content);
  return headingNode(lines.shift().includes("=") ? 1 : 2, content);
}

function heading(lines, { references }) {
  const [, marks, text] = lines.shift().trim().match(HEADING);
  return headingNode(marks.length, inline(text.replace(/(^|\s)#+$/, "").trim(), references));
}

function headingNode(level, content) {
  return element(`h${Math.min(6, level + 2)}`, {}, content); // below the page's own
}

function fencedCode(lines) {
  const indent = indentOf(lines[0]);
  const [, fence, language] = lines.shift().trimStart().match(FENCE);
  const closing = new RegExp(`^${fence}+$`);
  const body = takeWhile(lines, (line) => indentOf(line) >= indent + TAB || !closing.test(line.trim()));
  lines.shift();
  return codeNode(body.map((line) => dedent(line, indent)).join("\n"), language);
}

function indentedCode(lines) {
  const body = takeWhile(lines, (line) => !line.trim() || indentOf(line) >= TAB);
  return codeNode(body.map((line) => dedent(line, TAB)).join("\n").trimEnd(), "");
}

function codeNode(text, language) {
  const code = element("code", {}, text);
  const caption = element("figcaption", {}, element("span", {}, language), copyButton(code));
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, code));
}

function rule(lines) {
  lines.shift();
  return element("hr");
}

function quote(lines, context) {
  const taken = takeWhile(lines, (_, taken) => readerFor(lines) === quote || continuesLazily(lines, taken));
  const body = taken.map((line) => line.replace(/^ {0,3}>[ \t]?/, ""));
  return element("blockquote", {}, blocks(body, context));
}

function list(lines, context) {
  const itemOf = (line) => line.trimStart().match(ITEM).groups;
  const { marker, number } = itemOf(lines[0]);
  const node = number ? element("ol", { start: Number(number) }) : element("ul");
  while (lines.length && readerFor(lines) === list && itemOf(lines[0]).marker.at(-1) === marker.at(-1)) {
    node.append(element("li", {}, blocks(itemLines(lines), context)));
  }
  return node;
}

/** The lines of one item, without its marker and its indentation. */
function itemLines(lines) {
  const indent = indentOf(lines[0]);
  const { marker, gap, text } = lines.shift().trimStart().match(ITEM).groups;
  const markerEnd = indent + marker.length;
  const textStart = widthOf(" ".repeat(markerEnd) + gap);
  const opensWithCode = textStart - markerEnd > TAB;
  const margin = opensWithCode || !text ? markerEnd + 1 : textStart;
  const opening = " ".repeat(Math.max(0, textStart - margin)) + text;
  // CommonMark wants `margin` columns here, but models indent by two under "1." as well.
  const isIndented = (line) => !line.trim() || indentOf(line) >= indent + 2;
  const rest = takeWhile(lines, (line, taken) => isIndented(line) || continuesLazily(lines, [opening, ...taken]));
  return [opening, ...rest.map((line) => dedent(line, margin))];
}

function table(lines, { references }) {
  const [head, rule] = lines.splice(0, 2);
  const alignments = cellsOf(rule).map((cell) => (/^:.*:$/.test(cell) ? "center" : /:$/.test(cell) ? "right" : ""));
  const row = (tag, line) => {
    const cell = (text, index) => element(tag, { className: alignments[index] ?? "" }, inline(text, references));
    return element("tr", {}, cellsOf(line).map(cell));
  };
  const body = takeWhile(lines, (line) => line.includes("|"));
  return element("table", {}, row("th", head), body.map((line) => row("td", line)));
}

/** Unlike on GitHub, a pipe in a code span needs no backslash. Models seldom write one. */
function cellsOf(line) {
  const divided = line.trim().replace(CELL_BORDER, (found) => (found === "|" ? "\n" : found));
  const cells = divided.replace(/^\n|\n$/g, "").split("\n");
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}
