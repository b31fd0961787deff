// Turns Markdown into elements. It walks markdown-it's tokens, so HTML in the text stays text and no image is fetched.

import { copyButton, element } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

/** @import { Token } from "markdown-it" */

const parser = MarkdownIt({ html: false, linkify: true });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

/** @param {string} text */
export function markdown(text) {
  return build(parser.parse(text, {}));
}

/** @param {Token[]} tokens */
function build(tokens) {
  const root = document.createDocumentFragment();
  /** @type {ParentNode[]} */
  const open = [root];
  // The paragraphs of a tight list are hidden.
  for (const token of tokens.filter((token) => !token.hidden)) {
    if (token.nesting < 0) {
      open.pop();
    } else if (token.nesting > 0) {
      open.push(open[open.length - 1].appendChild(container(token)));
    } else {
      open[open.length - 1].append(leaf(token));
    }
  }
  return root;
}

/** @param {Token} token */
function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const node = document.createElement(token.tag);
  if (token.block) node.dir = "auto";
  if (node instanceof HTMLOListElement) node.start = Number(token.attrGet("start") ?? 1);
  // A table's cell has its alignment as a style, which the page's policy forbids as an attribute.
  node.className = String(token.attrGet("style") ?? "").replace("text-align:", "align-");
  return node;
}

/**
 * @param {Token} token
 * @returns {Node | string}
 */
function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children ?? []);
    case "fence":
    case "code_block":
      return codeBlock(token.info.trim().split(/\s/)[0], token.content.replace(/\n$/, ""));
    case "code_inline":
      return element("code", "", token.content);
    case "image":
      return Object.assign(link(token.attrGet("src")), { textContent: token.content || "image" });
    case "softbreak":
    case "hardbreak":
      return element("br", "");
    case "hr":
      return element("hr", "");
    default:
      return token.content;
  }
}

/** @param {string | number | null} href */
function link(href) {
  return Object.assign(element("a", ""), { href: String(href), target: "_blank", rel: "noreferrer" });
}

/**
 * @param {string} language
 * @param {string} code
 */
function codeBlock(language, code) {
  // The block may still grow, so the button reads it when it is pressed.
  const copy = copyButton((button) => button.closest("figure")?.querySelector("pre")?.textContent ?? "");
  return element("figure", "code", element("figcaption", "", element("span", "", language), copy), element("pre", "", code));
}
