// The Markdown within a block: code spans, links and emphasis, by CommonMark's rules.

import { element } from "./dom.js";

// A model can loop, and write thousands of marks. The bounds keep time linear, and the DOM shallow.
const MAX_OPENERS = 32;
const MAX_RUN = 8;

export const CODE_SPAN = /(?<!`)(?<ticks>`+)(?!`)(?<code>[^]{1,2000}?)(?<!`)\k<ticks>(?!`)/;
const ESCAPE = /\\(?<escaped>[!-/:-@[-`{-~\n])/;
const ENTITY = /&(?<entity>#\d{1,6}|#x[\da-f]{1,5}|amp|lt|gt|quot|apos|nbsp);/;
const AUTOLINK = /<(?<autolink>(?:https?:\/\/|mailto:)[^\s<>]{1,2000})>/;
// Punctuation after an address belongs to the sentence.
const BARE_URL = /(?<![a-z\d])(?<url>https?:\/\/(?:[\w!#$%&'*+,./:;=?@~-]|\([^\s()]*\))*(?:[a-z\d/=#]|\([^\s()]*\)))/;
const MARK = /(?<run>\*+|_+|~+)|(?<opening>!?\[)|(?<closing>\])/;
const TOKEN = anyOf([ESCAPE, CODE_SPAN, ENTITY, AUTOLINK, BARE_URL, MARK], "gi");
const ENCODED = anyOf([ESCAPE, ENTITY], "gi");

// What follows a link's text: (address "title"), or [label].
const ADDRESS = /<(?<bracketed>[^<>\n]*)>|(?<plain>(?:\\.|[^\s()\\]|\((?:[^\s()]|\([^\s()]*\))*\)){0,2000})/;
const TITLE = /"[^"]{0,300}"|'[^']{0,300}'|\([^()]{0,300}\)/;
const TARGET = new RegExp(`^\\(\\s*(?:${ADDRESS.source})(?:\\s+(?:${TITLE.source}))?\\s*\\)`);
const LABEL = /^\[([^[\]]{0,300})\]/;
const SAFE_ADDRESS = /^(https?:\/\/|mailto:)/i;

const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };

function anyOf(patterns, flags) {
  return new RegExp(patterns.map((pattern) => pattern.source).join("|"), flags);
}

export const normalLabel = (label) => label.trim().replace(/\s+/g, " ").toLowerCase();

/** Nodes and strings. `references` maps the labels of link definitions to their addresses. */
export function inline(text, references) {
  const items = []; // strings, nodes and DelimiterRuns
  const brackets = []; // each open "[": its place in `items`, and where its text starts
  let at = 0;
  for (;;) {
    TOKEN.lastIndex = at;
    const match = TOKEN.exec(text);
    if (!match) return emphasize([...items, text.slice(at)]);
    items.push(text.slice(at, match.index));
    at = TOKEN.lastIndex;
    const { run, opening, closing } = match.groups;
    if (opening) brackets.push({ index: items.length, start: at });
    const bracket = closing && brackets.pop();
    const target = bracket && targetOf(text.slice(bracket.start, match.index), text.slice(at), references);
    if (target) {
      const [, ...label] = items.splice(bracket.index);
      items.push(link(target.address, emphasize(label)));
      at += target.length;
    } else if (run) {
      items.push(new DelimiterRun(run, text[match.index - 1], text[at]));
    } else {
      items.push(literal(match.groups) ?? match[0]);
    }
  }
}

function literal({ escaped, code, entity, autolink, url }) {
  if (code) return element("code", {}, code.replaceAll("\n", " ").replace(/^ (.*\S.*) $/, "$1"));
  if (autolink || url) return link(autolink ?? url, []);
  if (entity?.startsWith("#")) return String.fromCodePoint(Number(entity.replace("#", "0")));
  return entity ? ENTITIES[entity] : escaped;
}

/** The address of the link with this text, and how much of what follows the text is part of it. */
function targetOf(text, following, references) {
  const direct = following.match(TARGET);
  const label = following.match(LABEL);
  const written = direct
    ? (direct.groups.bracketed ?? direct.groups.plain)
    : references.get(normalLabel(label?.[1] || text.slice(0, 300)));
  const address = written?.replace(ENCODED, (whole, ...rest) => literal(rest.at(-1)) ?? whole);
  return SAFE_ADDRESS.test(address) ? { address, length: (direct ?? label)?.[0].length ?? 0 } : null;
}

function link(href, label) {
  const node = element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label);
  for (const inner of node.querySelectorAll("a")) inner.replaceWith(...inner.childNodes);
  if (!node.textContent) node.textContent = href;
  return node;
}

/** A row of *, _ or ~. Its neighbours decide whether it can open emphasis, or close it. */
class DelimiterRun {
  constructor(run, before = " ", after = " ") {
    this.mark = run[0];
    this.length = run.length;
    this.unused = run.length;
    const isValid = this.mark === "~" ? run.length === 2 : run.length <= MAX_RUN;
    const left = isValid && flanks(after, before);
    const right = isValid && flanks(before, after);
    const inWords = this.mark !== "_"; // so that snake_case stays as it is
    this.opens = left && (inWords || !right || isPunctuation(before));
    this.closes = right && (inWords || !left || isPunctuation(after));
  }

  pairsWith(closer) {
    // CommonMark's "rule of three", which keeps *a**b**c* from closing at the first **.
    const isAmbiguous = this.closes || closer.opens;
    const isExcluded = isAmbiguous && (this.length + closer.length) % 3 === 0 && this.length % 3 !== 0;
    return this.mark === closer.mark && !isExcluded;
  }

  toString() {
    return this.mark.repeat(this.unused);
  }
}

const isSpace = (character) => /\s/.test(character);
const isPunctuation = (character) => /[\p{P}\p{S}]/u.test(character);

function flanks(inside, outside) {
  return !isSpace(inside) && (!isPunctuation(inside) || isSpace(outside) || isPunctuation(outside));
}

function emphasize(items) {
  const done = [];
  const openers = []; // the runs in `done` that a later one may close
  for (const item of items) {
    if (item.closes) close(item, openers, done);
    if (item.opens && item.unused) openers.push(item);
    if (openers.length > MAX_OPENERS) openers.shift();
    done.push(item);
  }
  return done.map(settled);
}

function close(closer, openers, done) {
  while (closer.unused) {
    const index = openers.findLastIndex((opener) => opener.pairsWith(closer));
    if (index < 0) return;
    const opener = openers[index];
    const used = Math.min(2, opener.unused, closer.unused);
    opener.unused -= used;
    closer.unused -= used;
    openers.length = opener.unused ? index + 1 : index;
    const tag = closer.mark === "~" ? "del" : used === 2 ? "strong" : "em";
    const content = done.splice(done.lastIndexOf(opener) + 1);
    done.push(element(tag, {}, content.map(settled)));
  }
}

const settled = (item) => (item instanceof DelimiterRun ? String(item) : item);
