// A client of the server's own API, whose errors are words for a person.

import { byId } from "./dom.js";

/**
 * @typedef {{ id: string, context_length: number, type?: string }} Model
 * @typedef {{ role: string, content: string }} Message
 * @typedef {{ delta: { content?: string, reasoning_content?: string }, finish_reason?: string }} Choice
 * @typedef {{ choices: Choice[], usage?: { completion_tokens: number } }} Chunk
 */

export class ApiError extends Error {}

/** @type {Record<string, string>} */
const EXPLANATIONS = {
  401: "This server needs its key.",
  413: "This message is too long to send.",
  429: "The server is busy with other requests. Try again in a moment.",
  503: "The server cannot answer now. Try again in a moment.",
  context_length_exceeded: "This message is too long for the model. Edit it to make it shorter.",
};

const [unlock, key] = [byId("unlock", HTMLDialogElement), byId("key", HTMLInputElement)];
const savedKey = () => sessionStorage.getItem("apiKey");

/** @returns {Promise<boolean>} Whether a key was entered. */
function askForKey() {
  if (!unlock.open) {
    byId("wrong-key", HTMLElement).hidden = !savedKey();
    key.value = unlock.returnValue = "";
    unlock.showModal();
  }
  return new Promise((resolve) => {
    const closed = () => {
      const entered = unlock.returnValue === "entered";
      if (entered) sessionStorage.setItem("apiKey", key.value.trim());
      resolve(entered);
    };
    unlock.addEventListener("close", closed, { once: true });
  });
}

/**
 * Gets `path`, or posts `body` to it.
 * @param {string} path
 * @param {AbortSignal | undefined} signal
 * @param {object} [body]
 * @returns {Promise<Response>}
 */
async function call(path, signal, body) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (savedKey()) headers.set("Authorization", `Bearer ${savedKey()}`);
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal }).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && (await askForKey())) return call(path, signal, body);
  // A proxy's error may have any shape.
  const error = (await response.json().catch(() => null))?.error;
  const message = EXPLANATIONS[error?.code] ?? EXPLANATIONS[response.status] ?? error?.message;
  throw new ApiError(message ?? `The server answered with error ${response.status}.`);
}

/** @param {AbortSignal} [signal] */
export async function chatModels(signal) {
  /** @type {{ data: Model[] }} */
  const { data } = await (await call("v1/models", signal)).json();
  return data.filter((model) => model.type !== "embedding");
}

/**
 * The tokens of a chat's prompt.
 * @param {{ model: string, messages: Message[] }} request
 * @param {AbortSignal} signal
 * @returns {Promise<number>}
 */
export async function countTokens({ model, messages }, signal) {
  const system = messages.find((message) => message.role === "system");
  const body = { model, system: system?.content, messages: messages.filter((message) => message !== system) };
  return (await (await call("v1/messages/count_tokens", signal, body)).json()).input_tokens;
}

/**
 * The chunks of a streamed answer. It throws unless the answer is whole.
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* streamChat(request, signal) {
  const response = await call("v1/chat/completions", signal, { ...request, stream: true, stream_options: { include_usage: true } });
  const reader = (response.body ?? new ReadableStream()).pipeThrough(new TextDecoderStream()).getReader();
  const next = async () => (await reader.read().catch(() => undefined))?.value;
  let unfinished = "";
  for (let text = await next(); text !== undefined; text = await next()) {
    const lines = (unfinished + text).split(/\r?\n/);
    unfinished = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(`The answer broke off: ${chunk.error.message}.`);
      yield chunk;
    }
  }
  throw new ApiError("The answer broke off.");
}
