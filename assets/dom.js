// Small helpers for the document. Text reaches the page only as text nodes, never as markup.

/**
 * The element with this id, which must be of this type.
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 */
export function byId(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new TypeError(`#${id} is no ${type.name}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/**
 * @param {string} label
 * @param {(button: HTMLButtonElement) => void} onClick
 */
export function button(label, onClick) {
  const node = element("button", "small", label);
  node.type = "button";
  node.addEventListener("click", () => onClick(node));
  return node;
}

/**
 * A button that copies some text, and says so for a moment.
 * @param {(button: HTMLButtonElement) => string} text
 */
export function copyButton(text) {
  return button("Copy", (node) => {
    // `navigator.clipboard` is missing on a page that a phone opens over plain HTTP.
    const field = node.appendChild(element("textarea", "unseen", text(node)));
    field.select();
    node.dataset.done = document.execCommand("copy") ? "Copied" : "Not copied";
    field.remove();
    node.focus();
    setTimeout(() => delete node.dataset.done, 1500);
  });
}

/**
 * Gives `target` the children of `source`. Nodes that have not changed stay, and so does a selection in them.
 * @param {Node} target
 * @param {Node} source
 */
export function patch(target, source) {
  const children = [...source.childNodes];
  children.forEach((child, index) => {
    const old = target.childNodes[index];
    if (!old) {
      target.appendChild(child);
    } else if (old instanceof Text && child instanceof Text && child.data.startsWith(old.data)) {
      old.appendData(child.data.slice(old.length));
    } else if (!old.cloneNode().isEqualNode(child.cloneNode())) {
      old.replaceWith(child);
    } else if (!old.isEqualNode(child)) {
      patch(old, child);
    }
  });
  [...target.childNodes].slice(children.length).forEach((extra) => extra.remove());
}

/**
 * Keeps the end of `content` in view as it grows, unless the reader has scrolled up. Returns a way to go back to the end.
 * @param {HTMLElement} scroller
 * @param {HTMLElement} content
 */
export function followEnd(scroller, content) {
  let [following, top] = [true, 0];
  scroller.addEventListener("scroll", () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    following = atEnd || (following && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  });
  const follow = () => following && scroller.scrollTo({ top: scroller.scrollHeight });
  const observer = new ResizeObserver(follow);
  [scroller, content].forEach((node) => observer.observe(node));
  return () => {
    following = true;
    follow();
  };
}
