// One turn on the page: the question, the answer, and their buttons.

import { button, copyButton, element, patch } from "./dom.js";
import { markdown } from "./markdown.js";

/**
 * @import { Answer, Turn } from "./store.js"
 * @typedef {{ onChange: () => void, onRetry: () => void, onSend: (question: string) => void }} Actions
 */

/** @type {Partial<Record<Answer["state"], string>>} */
const ENDINGS = { full: "the context is full", stopped: "stopped" };

export class TurnView {
  #turn;
  #notice = element("p", "notice");
  #question = element("p", "user");
  #field = element("textarea", "");
  #summary = element("summary", "");
  #reasoning = element("div", "text");
  #details = element("details", "reasoning", this.#summary, this.#reasoning);
  #text = element("div", "text");
  #error = element("p", "error");
  #stats = element("span", "stats");
  /** @type {Map<HTMLElement, string>} The Markdown that each element shows. */
  #shown = new Map();

  /**
   * @param {Turn} turn
   * @param {Actions} actions
   */
  constructor(turn, { onChange, onRetry, onSend }) {
    this.#turn = turn;
    /** @param {string | undefined} text */
    const setEdit = (text) => {
      turn.edit = text;
      onChange();
    };
    this.#question.textContent = turn.question;
    this.#question.dir = this.#field.dir = "auto";
    this.#field.ariaLabel = "Edited message";
    this.#field.value = turn.edit ?? "";
    this.#field.addEventListener("input", () => setEdit(this.#field.value));
    this.#error.role = "alert";

    this.edit = button("Edit", () => {
      setEdit((this.#field.value = turn.question));
      requestAnimationFrame(() => this.#field.focus());
    });
    this.resend = button("Send edit", () => this.#field.value.trim() && onSend(this.#field.value));
    this.retry = button("", onRetry);
    this.copy = copyButton(() => turn.answer.text);
    this.asked = element("div", "asked", this.#question, element("div", "actions", copyButton(() => turn.question), this.edit));
    this.editor = element("div", "editor", this.#field, element("div", "actions", button("Cancel", () => setEdit(undefined)), this.resend));
    const actions = element("div", "actions", this.#stats, this.copy, this.retry);
    this.article = element("article", "assistant", this.#details, this.#text, this.#error, actions);
    this.node = element("section", "turn", this.#notice, this.asked, this.editor, this.article);
  }

  /**
   * @param {{ isLast: boolean, isBusy: boolean, droppedBefore: number }} place `isBusy` if any turn is being answered.
   */
  draw({ isLast, isBusy, droppedBefore }) {
    const { answer, edit, dropped } = this.#turn;
    const [isRunning, count] = [answer.state === "running", dropped?.turns ?? 0];
    const which = count === 1 ? "oldest turn" : `${count} oldest turns`;
    setText(this.#notice, count > droppedBefore ? `The context is full, so the model no longer sees the ${which}.` : "");
    this.asked.hidden = edit !== undefined;
    this.editor.hidden = edit === undefined;
    this.edit.disabled = this.resend.disabled = isBusy;

    this.article.ariaBusy = String(isRunning);
    this.#details.hidden = !answer.reasoning;
    setText(this.#summary, isRunning && !answer.text ? "Thinking…" : "Reasoning");
    this.#show(this.#reasoning, answer.reasoning);
    this.#show(this.#text, answer.text);
    setText(this.#error, answer.error ?? "");
    setText(this.#stats, isRunning && !answer.tokens ? "Waiting for the server…" : stats(answer));
    this.copy.hidden = isRunning || !answer.text;
    this.retry.hidden = isRunning || !isLast;
    setText(this.retry, answer.error || !answer.text ? "Retry" : "Regenerate");
  }

  /**
   * @param {HTMLElement} node
   * @param {string} text
   */
  #show(node, text) {
    if (this.#shown.get(node) !== text) patch(node, markdown(text));
    this.#shown.set(node, text);
  }
}

/**
 * @param {HTMLElement} node
 * @param {string} text
 */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** @param {Answer} answer */
function stats({ tokens, seconds, state }) {
  const count = tokens && `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  const speed = seconds > 0 && tokens > 1 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`;
  return [count, speed, ENDINGS[state]].filter(Boolean).join(" · ");
}
