// Gets the answer to a conversation's last turn.

import { countTokens, streamChat } from "./api.js";

/**
 * @import { Message, Model } from "./api.js"
 * @import { Conversation, Turn } from "./store.js"
 */

/** The prompt may take this much of the context. The rest is left for the answer. */
const PROMPT_SHARE = 0.75;

/**
 * Fills the answer of `turn` as it comes, and calls `onChange` after each piece.
 * @param {Conversation} conversation
 * @param {Turn} turn
 * @param {Model} model
 * @param {AbortSignal} signal
 * @param {() => void} onChange
 */
export async function answerTurn(conversation, turn, model, signal, onChange) {
  const messages = await fit(conversation, turn, model, signal);
  const request = { model: model.id, messages, temperature: conversation.temperature, cache_salt: conversation.id };
  const { answer } = turn;
  let [firstAt, isFull] = [0, false];
  for await (const { choices, usage } of streamChat(request, signal)) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    if (content || reasoning) {
      answer.text += content ?? "";
      answer.reasoning += reasoning ?? "";
      // A chunk is nearly always one token. The true count comes last.
      answer.tokens++;
      firstAt ||= performance.now();
      answer.seconds = (performance.now() - firstAt) / 1000;
    }
    answer.tokens = usage?.completion_tokens ?? answer.tokens;
    isFull ||= choices[0]?.finish_reason === "length";
    onChange();
  }
  answer.state = isFull ? "full" : "done";
}

/**
 * The messages for `turn`, without the oldest turns if they leave no room for the answer.
 * @param {Conversation} conversation
 * @param {Turn} turn
 * @param {Model} model
 * @param {AbortSignal} signal
 * @returns {Promise<Message[]>}
 */
async function fit({ system, turns }, turn, { id, context_length: context }, signal) {
  const history = turns.filter((other) => other !== turn && other.answer.state !== "failed" && other.answer.text);
  // Starting where the last turn did lets the server reuse its cache.
  const before = history.at(-1)?.dropped;
  let dropped = before?.context === context ? before.turns : 0;
  for (;;) {
    const messages = [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...history.slice(dropped).flatMap(({ question, answer }) => [
        { role: "user", content: question },
        { role: "assistant", content: answer.text },
      ]),
      { role: "user", content: turn.question },
    ];
    if (dropped >= history.length || (await countTokens({ model: id, messages }, signal)) <= PROMPT_SHARE * context) {
      turn.dropped = { turns: dropped, context };
      return messages;
    }
    // What is kept has to run again, so half of the turns go at once.
    dropped += Math.ceil((history.length - dropped) / 2);
  }
}
