// Markdown within a block, as CommonMark has it, with GitHub's strikethrough and bare links.
// HTML stays text, and an image is a link. The result is trees for `patch`.

const tree = (tag, children = [], attributes = undefined) => ({ tag, attributes, children });

// Bounds the depth of the result, and the time that unmatched marks take.
const MAX_NESTING = 24;
const ESCAPE = /\\[!-/:-@[-`{-~]|&(?:#\d{1,7}|#[xX][\da-fA-F]{1,6}|[a-zA-Z][a-zA-Z\d]{1,31});/g;
const TOKEN = new RegExp([
  /(?<lineEnd>(?:\\|(?<! ) +)?\n[ \t]*)/,
  new RegExp(`(?<escape>${ESCAPE.source})`),
  /(?<ticks>`+)/,
  /(?<marks>\*+|_+|~+)/,
  /(?<open>!?\[)|(?<close>\])/,
  /<(?<address>(?:https?|mailto):[^\s<>]+|[\w.+-]+@[\w.-]+)>/,
  /(?<![^\s*_~(：（，。])(?<bare>https?:\/\/[^\s<>`，。；：！？、（）]+)/,
].map((part) => part.source).join("|"), "g");

const DESTINATION = /<((?:[^<>\n\\]|\\.){0,4000})>|(?!<)((?:[^\s()\\]|\\\S|\((?:[^\s()]|\([^\s()]{0,999}\)){0,999}\)){1,4000})/.source;
const TITLE = /("(?:[^"\\]|\\[^]){0,999}"|'(?:[^'\\]|\\[^]){0,999}'|\((?:[^()\\]|\\[^]){0,999}\))/.source;
const LABEL = /\[((?:[^[\]\\]|\\[^]){0,999})\]/y;
const LINK_TAIL = new RegExp(`\\(\\s*(?:(?:${DESTINATION})(?:\\s+${TITLE})?\\s*)?\\)`, "y");

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.exec(text);
}

const entities = new Map();

// The parser sees one entity, which `ESCAPE` has matched, and nothing else.
const unescaped = (text) => text.replace(ESCAPE, (found) => {
  if (found[0] === "\\") return found[1];
  const parse = () => new DOMParser().parseFromString(`<p title="${found}">`, "text/html").body.firstChild.title;
  if (!entities.has(found)) entities.set(found, parse());
  return entities.get(found);
});

const labelKey = (label) => label.trim().replace(/\s+/g, " ").toLowerCase().toUpperCase();

// From a match of `DESTINATION` and `TITLE`.
const linkTarget = (angled, plain, title) =>
  ({ href: unescaped(angled ?? plain ?? ""), ...(title && { title: unescaped(title.slice(1, -1)) }) });

const isWebAddress = (href) => /^(https?:\/\/|mailto:)/i.test(href);
const link = (children, target) => tree("a", children, { ...target, target: "_blank", rel: "noreferrer" });

// A bare address ends before the sentence's punctuation, and before a bracket that it did not open.
function trimAddress(address) {
  let unopened = address.split(")").length - address.split("(").length;
  let end = address.length;
  while (/[?!.,:;*_~'"\]]/.test(address[end - 1]) || (address[end - 1] === ")" && unopened-- > 0)) end--;
  return address.slice(0, end);
}

function markRun(text, start, marks) {
  const [mark, count] = [marks[0], marks.length];
  if (mark === "~" ? count !== 2 : count > MAX_NESTING) return marks;
  const before = [...text.slice(Math.max(0, start - 2), start)].pop() ?? " ";
  const [after = " "] = text.slice(start + count, start + count + 2);
  const isSpace = (c) => /\s/.test(c);
  const isPunctuation = (c) => /[\p{P}\p{S}]/u.test(c);
  // Chinese and Japanese put no space after `**注意：**`.
  const isSpaceless = (c) => mark !== "_" && /[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Hang}]/u.test(c);
  const flanks = (inner, outer) =>
    !isSpace(inner) && (!isPunctuation(inner) || isSpace(outer) || isPunctuation(outer) || isSpaceless(outer));
  const [left, right] = [flanks(after, before), flanks(before, after)];
  const opens = left && (mark !== "_" || !right || isPunctuation(before));
  const closes = right && (mark !== "_" || !left || isPunctuation(after));
  return { mark, count, unused: count, opens, closes };
}

function asTrees(items) {
  const trees = [];
  for (const item of items) {
    const next = item.mark ? item.mark.repeat(item.unused) : item;
    if (typeof next === "string" && typeof trees.at(-1) === "string") trees[trees.length - 1] += next;
    else if (next) trees.push(next);
  }
  return trees;
}

// Pairs the runs of marks among `items`.
function emphasize(items) {
  const [done, openers] = [[], []];
  for (const item of items) {
    const pairs = ({ run }) => {
      const isAmbiguous = run.closes || item.opens;
      return run.mark === item.mark && !(isAmbiguous && (run.count + item.count) % 3 === 0 && item.count % 3);
    };
    for (let found; item.closes && item.unused && (found = openers.findLastIndex(pairs)) >= 0; ) {
      const { run, end } = openers[found];
      const used = Math.min(run.unused, item.unused, 2);
      run.unused -= used;
      item.unused -= used;
      openers.length = found + (run.unused ? 1 : 0);
      done.push(tree(item.mark === "~" ? "del" : used === 2 ? "strong" : "em", asTrees(done.splice(end))));
    }
    done.push(item);
    if (item.opens && item.unused && openers.push({ run: item, end: done.length }) > MAX_NESTING) openers.shift();
  }
  return asTrees(done);
}

// What follows the "]" before `at`, if that makes a link: its target and its length.
function linkTail(text, at, label, definitions) {
  const tail = matchAt(LINK_TAIL, text, at);
  if (tail) return { target: linkTarget(...tail.slice(1)), length: tail[0].length };
  const named = matchAt(LABEL, text, at);
  const name = named?.[1] || label;
  const target = name.length < 1000 && definitions.get(labelKey(name));
  return target && { target, length: named?.[0].length ?? 0 };
}

const withoutLinks = (trees) => trees.map((node) =>
  node.tag ? tree(node.tag === "a" ? "span" : node.tag, withoutLinks(node.children)) : node);

function inline(text, definitions) {
  const [items, unclosedTicks] = [[], new Set()];
  let [at, brackets] = [0, []];
  for (let token; (token = matchAt(TOKEN, text, at)); ) {
    const { lineEnd, escape, ticks, marks, open, close, address, bare } = token.groups;
    let item = token[0];
    items.push(text.slice(at, token.index));
    at = token.index + item.length;
    if (lineEnd) item = /^(\\|  )/.test(lineEnd) ? tree("br") : "\n";
    else if (escape) item = unescaped(escape);
    else if (marks) item = markRun(text, token.index, marks);
    else if (address) item = link([address], { href: address.includes(":") ? address : `mailto:${address}` });
    else if (bare) {
      item = trimAddress(brackets.length ? bare.split("]", 1)[0] : bare);
      at = token.index + item.length;
      item = link([item], { href: item });
    } else if (ticks && !unclosedTicks.has(ticks)) {
      const end = matchAt(new RegExp(`(?<!\`)${ticks}(?!\`)`, "g"), text, at)?.index;
      if (end) {
        const code = text.slice(at, end).replaceAll("\n", " ");
        item = tree("code", [code[0] === " " && code.at(-1) === " " && /[^ ]/.test(code) ? code.slice(1, -1) : code]);
        at = end + ticks.length;
      } else unclosedTicks.add(ticks);
    } else if (open) {
      if (brackets.push({ isImage: open === "![", place: items.length, start: at }) > MAX_NESTING) brackets.shift();
    } else if (close && brackets.length) {
      const { isImage, place, start } = brackets.pop();
      const tail = linkTail(text, at, text.slice(start, token.index), definitions);
      if (tail && isWebAddress(tail.target.href)) {
        const label = withoutLinks(emphasize(items.splice(place).slice(1)));
        item = link(label.length ? label : [tail.target.href], tail.target);
        at += tail.length;
        if (!isImage) brackets = brackets.filter((bracket) => bracket.isImage);
      }
    }
    items.push(item);
  }
  return emphasize([...items, text.slice(at)]);
}

