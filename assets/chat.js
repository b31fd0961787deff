// The chat page: a client of the server's own API. Text reaches the page only through `textContent`.

const $ = (id) => document.getElementById(id);
const savedKey = () => sessionStorage.getItem("apiKey");

/** User and assistant in turn. */
let turns = [];
/** The tokens that the turns took after the last whole answer, and the most that they may. */
let used = 0;
let context = Infinity;
/** The model's own, until the slider moves. */
let temperature;
/** Stops the answer in progress, if there is one. */
let answering = null;

function element(tag, className, textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent, dir: "auto" });
}

/** Makes a change to the log, and keeps its end in view unless the reader has scrolled away. */
function following(change) {
  const scroller = $("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function showError(error) {
  const message = error instanceof TypeError ? "The server cannot be reached." : error.message;
  following(() => ($("error").textContent = message.replace(`\`${error.param}\`: `, "")));
}

/** Resolves to whether a key was entered. */
function askForKey() {
  if (savedKey()) $("unlock-hint").textContent = "That key is wrong. Enter the one that the server was started with.";
  $("key").value = "";
  $("unlock").returnValue = "";
  $("unlock").showModal();
  return new Promise((resolve) => {
    const closed = () => {
      const entered = $("unlock").returnValue === "entered";
      if (entered) sessionStorage.setItem("apiKey", $("key").value.trim());
      resolve(entered);
    };
    $("unlock").addEventListener("close", closed, { once: true });
  });
}

/** Keeps this tab's prompts in the server's cache apart from those of everyone else. */
const cacheSalt = crypto.getRandomValues(new Uint32Array(4)).join("-");

/** Calls the API, and throws the error that it answers with. */
async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (savedKey()) headers.Authorization = `Bearer ${savedKey()}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && (await askForKey())) return call(path, options);
  const body = await response.json().catch(() => ({ error: { message: `The server answered ${response.status}.` } }));
  throw Object.assign(new Error(), body.error);
}

/** The chunks of a streamed answer. */
async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The answer broke off.");
}

/** Starts the answer to `question`, without the oldest turns if the context is full. */
async function start(question, signal) {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  // What is kept has to run again, so half of the turns go at once.
  const more = (dropped) => dropped + Math.ceil((turns.length / 2 - dropped) / 2);
  for (let dropped = used > 0.75 * context ? more(0) : 0; ; dropped = more(dropped)) {
    const messages = [...system, ...turns.slice(2 * dropped), question];
    const body = JSON.stringify({ messages, temperature, cache_salt: cacheSalt, stream: true, stream_options: { include_usage: true } });
    try {
      return { response: await call("v1/chat/completions", { method: "POST", body, signal }), dropped };
    } catch (error) {
      if (error.code !== "context_length_exceeded" || 2 * dropped >= turns.length) throw error;
    }
  }
}

/** An answer on the page, as it grows. */
class Answer {
  text = "";
  tokens = 0;
  end = "";
  node = element("article", "assistant");
  #body = this.node.appendChild(element("div", "text"));
  #stats = this.node.appendChild(element("p", "stats"));
  #firstAt;
  #lastAt;
  #frame;

  constructor() {
    this.node.ariaBusy = "true";
  }

  take({ choices: [choice], usage }) {
    if (choice?.delta.content) {
      this.text += choice.delta.content;
      // A chunk is nearly always one token. The true count comes last.
      this.tokens++;
      this.#lastAt = performance.now();
      this.#firstAt ??= this.#lastAt;
    }
    if (choice?.finish_reason === "length") this.end = "the context is full";
    if (usage) this.tokens = usage.completion_tokens;
    this.#frame ??= requestAnimationFrame(() => following(() => this.#draw()));
  }

  finish() {
    following(() => this.#draw());
    this.node.ariaBusy = "false";
  }

  #draw() {
    this.#frame = undefined;
    // Every other piece lies between fences, and is code.
    const pieces = this.text.split(/^ *```[\w+#-]* *$/m);
    pieces.forEach((piece, index) => {
      const block = this.#body.children[index] ?? this.#body.appendChild(element(index % 2 ? "pre" : "p", ""));
      const shown = index % 2 ? piece.replace(/^\n|\n$/g, "") : piece.trim();
      if (block.textContent !== shown) block.textContent = shown;
      block.hidden = !shown;
    });
    // What began as a fence may turn out to be none.
    while (this.#body.children.length > pieces.length) this.#body.lastChild.remove();
    const seconds = (this.#lastAt - this.#firstAt) / 1000;
    const count = this.tokens && `${this.tokens} ${this.tokens === 1 ? "token" : "tokens"}`;
    const speed = seconds > 0 && `${((this.tokens - 1) / seconds).toFixed(1)} tokens/s`;
    this.#stats.textContent = [count, speed, this.end].filter(Boolean).join(" · ");
  }
}

async function send(content) {
  const [question, asked, answer] = [{ role: "user", content }, element("p", "user", content), new Answer()];
  $("log").append(asked, answer.node);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  answering = new AbortController();
  $("message").value = "";
  updateComposer();
  try {
    const { response, dropped } = await start(question, answering.signal);
    if (dropped) {
      [turns, used] = [turns.slice(2 * dropped), 0];
      const which = dropped === 1 ? "oldest turn" : `${dropped} oldest turns`;
      following(() => asked.before(element("p", "notice", `The context is full, so the model no longer sees the ${which}.`)));
    }
    for await (const chunk of chunks(response)) {
      answer.take(chunk);
      used = chunk.usage?.total_tokens ?? used;
    }
  } catch (error) {
    if (error.name === "AbortError") {
      answer.end = "stopped";
    } else {
      showError(error);
      if (!answer.text) {
        // Nothing came of the message, so it goes back to be sent again.
        asked.remove();
        answer.node.remove();
        $("message").value ||= content;
      }
    }
  }
  answer.finish();
  if (answer.node.isConnected) turns.push(question, { role: "assistant", content: answer.text });
  answering = null;
  updateComposer();
}

function updateComposer() {
  const message = $("message");
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
  $("send").disabled = !message.value.trim();
  $("send").hidden = Boolean(answering);
  $("stop").hidden = !answering;
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (answering || !$("message").value.trim()) return;
  $("error").textContent = "";
  send($("message").value);
});
$("message").addEventListener("input", updateComposer);
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("stop").addEventListener("click", () => {
  answering?.abort();
  $("message").focus();
});
$("clear").addEventListener("click", () => {
  answering?.abort();
  [turns, used] = [[], 0];
  $("log").replaceChildren();
  $("error").textContent = "";
  $("message").focus();
});
$("temperature").addEventListener("input", () => {
  temperature = $("temperature").valueAsNumber;
  $("degrees").textContent = temperature.toFixed(2);
});

updateComposer();
try {
  const { data: [model] } = await (await call("v1/models")).json();
  context = model.context_length;
  $("model").textContent = model.id;
  document.title = `${model.id} · shadelm`;
} catch (error) {
  showError(error);
}
