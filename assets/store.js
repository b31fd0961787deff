// The conversations, which this browser keeps. Each has its own key, so two tabs do not overwrite each other's.

/**
 * @typedef {object} Answer
 * @property {"running" | "done" | "full" | "stopped" | "failed"} state
 * @property {string} text
 * @property {string} reasoning
 * @property {number} tokens
 * @property {number} seconds From the first token to the last.
 * @property {string} [error]
 *
 * @typedef {object} Turn
 * @property {string} question
 * @property {Answer} answer
 * @property {string} [edit] The new text of the question, while it is being edited.
 * @property {{ turns: number, context: number }} [dropped] The oldest turns that did not fit in a context of that size.
 *
 * @typedef {object} Conversation
 * @property {string} id It is random, so it also keeps the prompts in the server's cache apart from other people's.
 * @property {number} updated
 * @property {string} model
 * @property {string} system
 * @property {number} [temperature] The model's own if it is missing.
 * @property {string} draft
 * @property {Turn[]} turns
 */

const PREFIX = "shadelm.conversation.";

/** @type {Map<string, Conversation>} */
const conversations = new Map();
/** @type {WeakSet<Conversation>} Those that another tab was answering when they were read. */
const answeredElsewhere = new WeakSet();

const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** @returns {Answer} */
export function newAnswer() {
  return { state: "running", text: "", reasoning: "", tokens: 0, seconds: 0 };
}

/**
 * A conversation with the settings of another. It is kept once it has been saved.
 * @param {Conversation} [like]
 * @returns {Conversation}
 */
export function newConversation(like) {
  return { model: "", system: "", ...like, id: newId(), updated: Date.now(), draft: "", turns: [] };
}

/** The latest first. */
export function list() {
  return [...conversations.values()].sort((a, b) => b.updated - a.updated);
}

/**
 * Returns whether the browser took it. If not, it lasts only as long as the page.
 * @param {Conversation} conversation
 */
export function save(conversation) {
  // The other tab would save over this change, so it goes into a copy.
  if (answeredElsewhere.delete(conversation)) {
    read(conversation.id);
    conversation.id = newId();
  }
  conversations.set(conversation.id, conversation);
  try {
    localStorage.setItem(PREFIX + conversation.id, JSON.stringify(conversation));
    return true;
  } catch {
    return false;
  }
}

/** @param {Conversation} conversation */
export function remove({ id }) {
  conversations.delete(id);
  localStorage.removeItem(PREFIX + id);
}

/** @param {string} id */
function read(id) {
  /** @type {Conversation | null} */
  const conversation = JSON.parse(localStorage.getItem(PREFIX + id) ?? "null");
  if (!conversation) return void conversations.delete(id);
  for (const { answer } of conversation.turns.filter((turn) => turn.answer.state === "running")) {
    Object.assign(answer, { state: "failed", error: "This answer is unfinished. Another tab may still be writing it." });
    answeredElsewhere.add(conversation);
  }
  conversations.set(id, conversation);
}

/**
 * Reads every conversation, and calls `onChange` when another tab has changed one that is not `busy` here.
 * @param {(id: string) => boolean} busy
 * @param {() => void} onChange
 */
export function load(busy, onChange) {
  /** @param {(string | null)[]} keys */
  const ids = (keys) => keys.flatMap((key) => (key?.startsWith(PREFIX) ? [key.slice(PREFIX.length)] : []));
  ids(Object.keys(localStorage)).forEach(read);
  addEventListener("storage", ({ key }) => {
    ids([key]).filter((id) => !busy(id)).forEach(read);
    onChange();
  });
}
