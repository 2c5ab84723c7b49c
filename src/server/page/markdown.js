// Markdown's blocks, as CommonMark has them, with GitHub's tables.

const FENCE = /^(`{3,}(?=[^`]*$)|~{3,})(.*)/;
const HEADING = /^(#{1,6})(?:[ \t]+(.*))?$/;
const UNDERLINE = /^(=+|-+)[ \t]*$/;
const RULE = /^([-*_])[ \t]*\1[ \t]*\1(?:\1|[ \t])*$/;
const ITEM = /^(?:([-*+])|(\d{1,9})([.)]))(?=[ \t]|$)/;
const DEFINITION = new RegExp(`${LABEL.source}:\\s*(?:${DESTINATION})(?:\\s+${TITLE})?[ \\t]*(?:\\n|$)`, "y");
const CODE_INDENT = 4;

// The rest of a line. A tab counts up to the next stop, and may be taken in part.
class Line {
  constructor(text) {
    [this.rest, this.column] = [text, 0];
  }

  get content() {
    return this.rest.replace(/^[ \t]+/, "");
  }

  get indent() {
    let column = this.column;
    for (const c of this.rest.match(/^[ \t]*/)[0]) column += c === "\t" ? 4 - (column % 4) : 1;
    return column - this.column;
  }

  skip(columns) {
    for (; columns > 0 && this.rest; columns--, this.column++) {
      const left = this.rest[0] === "\t" ? 3 - (this.column % 4) : 0;
      this.rest = " ".repeat(left) + this.rest.slice(1);
    }
  }

  skipQuoteMark() {
    if (this.indent >= CODE_INDENT || this.content[0] !== ">") return false;
    this.skip(this.indent + 1);
    this.skip(Math.min(this.indent, 1));
    return true;
  }
}

function cellsOf(row) {
  const cells = row.trim().replace(/^\|/, "").split(/(?<!\\)\|/);
  if (cells.length > 1 && !cells.at(-1)) cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

// The columns' alignments, if `row` is the rule under `head`.
function alignmentsOf(row, head) {
  if (!row.includes("|") || /[^-|: \t]/.test(row)) return null;
  const cells = cellsOf(row);
  if (cells.length !== cellsOf(head).length || !cells.every((cell) => /^:?-+:?$/.test(cell))) return null;
  return cells.map((cell) => (cell.endsWith(":") ? (cell[0] === ":" ? "center" : "right") : "left"));
}

// Models put fenced blocks inside one without lengthening its fence. CommonMark would close the outer
// block at the inner one's end, and leave the last fence open. Where only nesting pairs all the fences,
// this gives the line that closes the block opened at `start`.
function nestedEnd(lines, start, fence) {
  const column = lines[start].indexOf(fence);
  let [depth, end, later] = [1, undefined, 0];
  for (let at = start + 1; at < lines.length; at++) {
    if (!lines[at].startsWith(fence, column) || /[^ \t>]/.test(lines[at].slice(0, column))) continue;
    if (end) later++;
    else if (!(depth += /[^\s`~]/.test(lines[at].slice(column)) ? 1 : -1)) end = at;
  }
  return later % 2 ? undefined : end;
}

// Reads lines into blocks: {kind, first, last} with the numbers of their lines, and `children` or `lines`.
class BlockParser {
  constructor(text) {
    this.lines = text.replace(/\r?\n$/, "").split(/\r\n?|\n/);
    // The containers that are open, from the document down, and the block of text within the last.
    this.open = [{ kind: "document", children: [] }];
    this.leaf = null;
    this.lines.forEach((line, number) => {
      this.number = number;
      const isBlank = !line.trim();
      this.read(new Line(line));
      // A blank line that ends a list item is not part of it.
      const quote = this.open.findLastIndex(({ kind }) => kind === "quote");
      const isText = this.leaf?.kind === "fence" || !(isBlank || /^[>\s]*$/.test(line));
      for (const block of this.open.slice(0, isText ? undefined : quote + 1)) block.last = number;
      if (this.leaf && isText) this.leaf.last = number;
    });
  }

  continues(container, line) {
    if (container.kind === "quote") return line.skipQuoteMark();
    if (container.kind !== "item") return true;
    if (line.content ? line.indent < container.width : !container.children.length) return false;
    line.skip(container.width);
    return true;
  }

  // Closes what this line has not continued, and adds a block to what is left.
  add(block) {
    this.open.length = this.depth;
    const list = this.open.at(-1);
    if (list.kind === "list" && block.kind !== "item") this.open.pop();
    this.open.at(-1).children.push(Object.assign(block, { first: this.number, last: this.number }));
    if (block.children) this.open.push(block);
    [this.depth, this.leaf] = [this.open.length, block.lines ? block : null];
  }

  read(line) {
    this.depth = 1;
    while (this.depth < this.open.length && this.continues(this.open[this.depth], line)) this.depth++;
    const within = (kind) => this.leaf?.kind === kind && this.depth === this.open.length;
    if (within("fence")) return this.readFenced(line);
    if (within("code") && (!line.content || line.indent >= CODE_INDENT)) {
      line.skip(CODE_INDENT);
      return this.leaf.lines.push(line.rest);
    }
    while (line.content && line.indent < CODE_INDENT) {
      if (within("paragraph") && this.readUnderline(line.content)) return;
      if (this.startLeaf(line)) return;
      if (this.depth > MAX_NESTING) break;
      if (line.skipQuoteMark()) this.add({ kind: "quote", children: [] });
      else if (!this.startItem(line, within("paragraph"))) break;
    }
    if (!line.content) [this.open.length, this.leaf] = [this.depth, null];
    // A paragraph goes on even without its containers' marks.
    else if (this.leaf?.kind === "paragraph") this.leaf.lines.push(line.content);
    else if (line.indent >= CODE_INDENT) {
      line.skip(CODE_INDENT);
      this.add({ kind: "code", lines: [line.rest] });
    } else if (within("table")) this.leaf.lines.push(line.content);
    else this.add({ kind: "paragraph", lines: [line.content] });
  }

  readFenced(line) {
    const block = this.leaf;
    const [, fence, info] = (line.indent < CODE_INDENT && line.content.match(FENCE)) || [];
    const isLongEnough = fence?.startsWith(block.fence);
    if (isLongEnough && info.trim()) block.end ??= nestedEnd(this.lines, block.first, block.fence) ?? 0;
    if (isLongEnough && !info.trim() && this.number >= (block.end ?? 0)) {
      [block.last, this.leaf] = [this.number, null];
    } else {
      line.skip(Math.min(line.indent, block.indent));
      block.lines.push(line.rest);
    }
  }

  // A line that makes the paragraph above it a heading, or its last line a table's head.
  readUnderline(text) {
    const paragraph = this.leaf;
    if (UNDERLINE.test(text)) {
      Object.assign(paragraph, { kind: "heading", level: text[0] === "=" ? 1 : 2, last: this.number });
      this.leaf = null;
      return true;
    }
    const alignments = alignmentsOf(text, paragraph.lines.at(-1));
    if (alignments) this.add({ kind: "table", alignments, lines: [paragraph.lines.pop()] });
    return alignments;
  }

  startLeaf({ content, indent }) {
    const [, fence, info] = content.match(FENCE) ?? [];
    const [, level, title = ""] = content.match(HEADING) ?? [];
    if (fence) this.add({ kind: "fence", fence, indent, language: unescaped(info.trim().split(/\s/)[0]), lines: [] });
    else if (level) {
      this.add({ kind: "heading", level: level.length, lines: [title.trim().replace(/(^|[ \t])#+$/, "")] });
    } else if (RULE.test(content)) this.add({ kind: "rule" });
    else return false;
    return true;
  }

  startItem(line, interrupts) {
    const [marker, bullet, start, dot] = line.content.match(ITEM) ?? [];
    if (!marker) return false;
    const isEmpty = !line.content.slice(marker.length).trim();
    if (interrupts && (isEmpty || (start && Number(start) !== 1))) return false;
    const reach = line.indent + marker.length;
    line.skip(reach);
    const gap = isEmpty || line.indent > CODE_INDENT ? 1 : line.indent;
    line.skip(gap);
    const sign = bullet ?? dot;
    if (this.open[this.depth - 1].sign !== sign) this.add({ kind: "list", sign, start, children: [] });
    this.add({ kind: "item", width: reach + gap, children: [] });
    return true;
  }
}

// Moves the link definitions at the start of paragraphs into `definitions`.
function takeDefinitions(block, definitions) {
  block.children?.forEach((child) => takeDefinitions(child, definitions));
  if (block.kind !== "paragraph") return;
  const text = block.lines.join("\n");
  let at = 0;
  for (let found; (found = matchAt(DEFINITION, text, at)) && found[1].trim(); at += found[0].length) {
    const [key, target] = [labelKey(found[1]), linkTarget(...found.slice(2))];
    // What will not be a link, such as a footnote, stays as text.
    if (!isWebAddress(target.href)) break;
    if (!definitions.has(key)) definitions.set(key, target);
  }
  block.lines = [text.slice(at)];
}

function codeBlock(language, lines) {
  const caption = [tree("span", [language]), tree("button", ["Copy"], { class: "small" })];
  return tree("figure", [tree("figcaption", caption), tree("pre", [tree("code", [lines.join("\n")])])]);
}

function blockTrees(block, definitions, isTight = false) {
  const { kind, lines, children } = block;
  const spans = (text) => inline(text.trim(), definitions);
  const inner = (isTight) => children.flatMap((child) => blockTrees(child, definitions, isTight));
  switch (kind) {
    case "document": return inner();
    case "quote": return [tree("blockquote", inner())];
    case "item": return [tree("li", inner(isTight))];
    case "list": {
      const hasGap = (blocks) => blocks.some((next, at) => at && next.first > blocks[at - 1].last + 1 + !!next.alignments);
      const items = inner(!hasGap(children) && !children.some((item) => hasGap(item.children)));
      return [block.start ? tree("ol", items, { start: Number(block.start) }) : tree("ul", items)];
    }
    case "rule": return [tree("hr")];
    // The page's own title is the first level.
    case "heading": return [tree(`h${Math.min(block.level + 1, 6)}`, spans(lines.join("\n")))];
    case "fence": return [codeBlock(block.language, lines)];
    case "code": return [codeBlock("", lines.slice(0, lines.findLastIndex((line) => line.trim()) + 1))];
    case "table": return [tree("table", lines.map(cellsOf).map((cells, row) => {
      // GitHub drops cells beyond the head's, but that would hide what the model wrote.
      while (cells.length < block.alignments.length) cells.push("");
      const style = (column) => ({ style: `text-align: ${block.alignments[column] ?? "left"}` });
      return tree("tr", cells.map((cell, column) => tree(row ? "td" : "th", spans(cell), style(column))));
    }))];
    case "paragraph": return !lines[0] ? [] : isTight ? spans(lines[0]) : [tree("p", spans(lines[0]))];
  }
}

function markdown(text) {
  const [[root], definitions] = [new BlockParser(text).open, new Map()];
  takeDefinitions(root, definitions);
  return blockTrees(root, definitions);
}

