// Building and updating elements. Strings become text nodes, so a model's text cannot become markup.

const $ = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A double click's second half would land on whatever has moved under the pointer.
const smallButton = (label, act) =>
  element("button", { className: "small", onclick: (event) => event.detail > 1 || act(event.target) }, label);

// Keeps the text node, and with it the reader's selection, when the text only grows.
function setText(node, text) {
  const target = node instanceof Text ? node : node.firstChild ?? node.appendChild(new Text());
  if (!text.startsWith(target.data)) target.data = text;
  else if (text.length > target.length) target.appendData(text.slice(target.length));
}

// Makes `parent` hold `trees`, each a string or {tag, attributes, children}. Nodes that can stay do,
// so that a selection, a scrolled block or a pressed button survives the next token.
function patch(parent, trees) {
  let node = parent.firstChild;
  for (const tree of trees) {
    const isText = typeof tree === "string";
    const kind = isText ? undefined : JSON.stringify([tree.tag, tree.attributes]);
    if (!node || node.kind !== kind) {
      const fresh = isText ? new Text() : element(tree.tag, { kind });
      for (const [name, value] of Object.entries(tree.attributes ?? {})) fresh.setAttribute(name, value);
      if (node) node.replaceWith(fresh);
      else parent.append(fresh);
      node = fresh;
    }
    if (isText) setText(node, tree);
    else if (tree.tag !== "button" || !node.firstChild) patch(node, tree.children);
    node = node.nextSibling;
  }
  while (node?.isSameNode(parent.lastChild) === false) parent.lastChild.remove();
  node?.remove();
}

// Fills one of the boxes above the composer. `actions` maps labels to functions.
function showNotice(box, notice) {
  if (box.notice === notice) return;
  box.notice = notice;
  if (!notice) return box.replaceChildren();
  const { text, actions = {}, role = "alert", isError = role === "alert" } = notice;
  const buttons = Object.entries(actions).map(([label, act]) => smallButton(label, act));
  box.replaceChildren(element("p", { role, className: isError ? "error" : "" }, text), ...buttons);
}

// Over plain HTTP a browser offers only the old command.
function copyByCommand(text) {
  const focused = document.activeElement;
  const field = element("textarea", { value: text, readOnly: true, style: "position: fixed; top: 0; opacity: 0" });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}

async function copy(button, text) {
  if (!text) return;
  const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false) || copyByCommand(text);
  Object.assign(button, { ariaLive: "polite", textContent: isCopied ? "Copied" : "The browser refused to copy" });
  clearTimeout(button.timer);
  button.timer = setTimeout(() => (button.textContent = "Copy"), 2000);
}

// On a narrow screen, "chats" or "panel" takes the place of "chat".
function showView(view) {
  document.body.dataset.view = view;
  $("toggle-chats").ariaExpanded = view === "chats";
  $("toggle").ariaExpanded = view === "panel";
}

const isSendKey = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing;

