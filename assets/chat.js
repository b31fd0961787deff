// The chat page: what each control does, and what the page shows of the open conversation.

import { answerTurn } from "./answer.js";
import { ApiError, chatModels } from "./api.js";
import { button, byId, element, followEnd } from "./dom.js";
import * as store from "./store.js";
import { TurnView } from "./turn.js";

/** @import { Conversation, Turn } from "./store.js" */

/** An answer is saved this often while it comes, in milliseconds. */
const SAVE_EVERY = 1000;

const [message, system] = ["message", "system"].map((id) => byId(id, HTMLTextAreaElement));
const [send, stop, reset] = ["send", "stop", "reset"].map((id) => byId(id, HTMLButtonElement));
const [log, chats, problem] = ["log", "chats", "problem"].map((id) => byId(id, HTMLElement));
const [settings, drawer] = ["settings", "drawer"].map((id) => byId(id, HTMLDialogElement));
const [picker, temperature] = [byId("model", HTMLSelectElement), byId("temperature", HTMLInputElement)];
const composer = byId("composer", HTMLFormElement);
const scrollToEnd = followEnd(byId("scroller", HTMLElement), log);

/** @type {Map<string, AbortController>} The answers in progress, by conversation. */
const running = new Map();
/** @type {WeakMap<Turn, TurnView>} */
const views = new WeakMap();
let current = store.newConversation();
let frame = 0;

/** @param {Conversation} conversation */
function save(conversation) {
  if (!store.save(conversation)) problem.textContent = "The browser has no room to save this chat. Delete some older ones.";
  sessionStorage.setItem("conversation", current.id);
  frame ||= requestAnimationFrame(draw);
}

/** @param {Conversation} conversation */
function open(conversation) {
  current = conversation;
  sessionStorage.setItem("conversation", current.id);
  message.value = current.draft;
  system.value = current.system;
  temperature.valueAsNumber = current.temperature ?? 1;
  draw();
  drawChats();
  scrollToEnd();
}

function draw() {
  frame = 0;
  const [{ turns }, isBusy] = [current, running.has(current.id)];
  const nodes = turns.map((turn, index) => {
    const actions = { onChange: () => save(current), onRetry: () => answer(current), onSend: sendEdit.bind(null, turn) };
    const view = views.get(turn) ?? new TurnView(turn, actions);
    views.set(turn, view);
    view.draw({ isLast: index === turns.length - 1, isBusy, droppedBefore: turns[index - 1]?.dropped?.turns ?? 0 });
    return view.node;
  });
  if (nodes.length !== log.children.length || nodes.some((node, index) => node !== log.children[index])) log.replaceChildren(...nodes);

  if ([...picker.options].some((option) => option.value === current.model)) picker.value = current.model;
  document.title = [picker.value, "shadelm"].filter(Boolean).join(" · ");
  byId("degrees", HTMLOutputElement).value = current.temperature?.toFixed(2) ?? "the model’s own";
  reset.hidden = current.temperature === undefined;
  send.disabled = !message.value.trim();
  [send.hidden, stop.hidden] = [isBusy, !isBusy];
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function drawChats() {
  const items = store.list().map((conversation) => {
    const title = (conversation.turns[0]?.question ?? conversation.draft).trim().slice(0, 80) || "New chat";
    const link = button(title, () => {
      drawer.close();
      open(conversation);
    });
    const remove = button("Delete", () => {
      if (!confirm(`Delete “${title}”?`)) return;
      running.get(conversation.id)?.abort();
      store.remove(conversation);
      open(conversation === current ? store.newConversation(current) : current);
    });
    link.ariaCurrent = String(conversation === current);
    remove.ariaLabel = `Delete ${title}`;
    return element("li", "", link, remove);
  });
  chats.replaceChildren(...items);
}

/**
 * The server may have been started again with other models, so this runs before every answer.
 * @param {AbortSignal} [signal]
 */
async function refreshModels(signal) {
  const models = await chatModels(signal);
  if (!models.length) throw new ApiError("This server has no model that can chat.");
  picker.replaceChildren(...models.map(({ id }) => new Option(id, id)));
  picker.disabled = models.length === 1;
  problem.textContent = "";
  draw();
  return models;
}

/**
 * Answers the last turn, or answers it again.
 * @param {Conversation} conversation
 */
async function answer(conversation) {
  const [turn, controller] = [conversation.turns[conversation.turns.length - 1], new AbortController()];
  const before = turn.answer;
  turn.answer = store.newAnswer();
  let savedAt = (conversation.updated = Date.now());
  save(conversation);
  running.set(conversation.id, controller);
  draw();
  scrollToEnd();
  message.focus();
  try {
    const models = await refreshModels(controller.signal);
    const model = models.find(({ id }) => id === conversation.model) ?? models[0];
    await answerTurn(conversation, turn, model, controller.signal, () => {
      frame ||= requestAnimationFrame(draw);
      if (Date.now() < savedAt + SAVE_EVERY) return;
      savedAt = Date.now();
      save(conversation);
    });
  } catch (error) {
    turn.answer.state = controller.signal.aborted ? "stopped" : "failed";
    if (!controller.signal.aborted) turn.answer.error = error instanceof ApiError ? error.message : "The server’s answer cannot be read.";
    // A try that brought nothing does not cost the answer that was there.
    if (before.text && !turn.answer.text) turn.answer = { ...before, error: turn.answer.error ?? before.error };
  }
  running.delete(conversation.id);
  if (store.list().includes(conversation)) save(conversation);
}

/** @param {string} question */
function ask(question) {
  current.turns.push({ question, answer: store.newAnswer() });
  answer(current);
}

/**
 * Asks another question in the place of `turn`. If later turns follow it, they stay as they are and a copy goes on.
 * @param {Turn} turn
 * @param {string} question
 */
function sendEdit(turn, question) {
  const earlier = current.turns.slice(0, current.turns.indexOf(turn));
  turn.edit = undefined;
  if (turn !== current.turns.at(-1)) {
    save(current);
    open(store.newConversation(current));
  }
  current.turns = structuredClone(earlier);
  ask(question);
}

/**
 * Makes each input of a control change the open conversation.
 * @param {HTMLElement} control
 * @param {() => Partial<Conversation>} change
 */
function bind(control, change) {
  control.addEventListener(control instanceof HTMLButtonElement ? "click" : "input", () => save(Object.assign(current, change())));
}

bind(message, () => ({ draft: message.value }));
bind(system, () => ({ system: system.value }));
bind(picker, () => ({ model: picker.value }));
bind(temperature, () => ({ temperature: temperature.valueAsNumber }));
bind(reset, () => ({ temperature: undefined }));
reset.addEventListener("click", () => (temperature.valueAsNumber = 1));

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const question = message.value;
  if (running.has(current.id) || !question.trim()) return;
  current.draft = message.value = "";
  ask(question);
});
message.addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter adds a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  composer.requestSubmit();
});
stop.addEventListener("click", (event) => {
  // The second click of a double click on Send lands here.
  if (event.detail < 2) running.get(current.id)?.abort();
  message.focus();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) running.get(current.id)?.abort();
});
byId("new", HTMLButtonElement).addEventListener("click", () => {
  if (current.turns.length) open(store.newConversation(current));
  message.focus();
});
for (const dialog of [settings, drawer]) {
  byId(`open-${dialog.id}`, HTMLButtonElement).addEventListener("click", () => {
    drawChats();
    dialog.showModal();
  });
  // Only the backdrop is the dialog itself, since its content fills it.
  dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
}
addEventListener("pagehide", () => {
  for (const conversation of store.list().filter(({ id }) => running.has(id))) {
    Object.assign(conversation.turns[conversation.turns.length - 1].answer, { state: "failed", error: "The answer broke off." });
    save(conversation);
  }
});

store.load(
  (id) => running.has(id),
  () => {
    const changed = store.list().find(({ id }) => id === current.id);
    if (changed && changed !== current) open(changed);
  },
);
const lastOpen = sessionStorage.getItem("conversation");
open(store.list().find(({ id }) => !lastOpen || id === lastOpen) ?? store.newConversation(store.list()[0]));
refreshModels().catch((error) => (problem.textContent = error.message));
