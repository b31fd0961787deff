// Runs language models on any GPU, or on the CPU. Generated from src/ffi by cbindgen.
//
// A function that fails returns -1 or NULL, and shadelm_last_error says why. Strings are UTF-8 and end in a zero byte.
// The library keeps no pointer that it is given. A model takes one call at a time, from any thread.

#ifndef SHADELM_H
#define SHADELM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
  // More tokens follow.
  SHADELM_FINISH_NONE,
  // An end token.
  SHADELM_FINISH_STOP,
  // The token limit or a full context.
  SHADELM_FINISH_LENGTH,
} ShadelmFinish;

// A model on a device, with its cache.
typedef struct ShadelmModel ShadelmModel;

// How to load a model. Zero or NULL in a field takes its default. The strings are those of the command line's flags.
typedef struct {
  // A tokenizer file or hub id, in place of the model's own.
  const char *tokenizer;
  // "auto", "gpu", "cpu", or an index or part of a name.
  const char *device;
  // A type to convert the matrices to, such as "q8".
  const char *weights;
  // "fast" or "exact".
  const char *math;
  // "auto", "baseline", or a list of variants.
  const char *kernels;
  // The most tokens in a sequence.
  size_t context;
  // The most sequences in one call; by default 1. `shadelm_embed` takes any number.
  size_t batch;
  // Bytes to plan against.
  uint64_t memory;
} ShadelmOptions;

// How to generate. All zeros is greedy, up to an end token or a full context.
typedef struct {
  // The most new tokens for each prompt; 0 is no limit.
  size_t max_tokens;
  // 0 takes a fresh seed.
  uint64_t seed;
  // 0 is greedy.
  float temperature;
  // 0 turns off this filter, and each of the next three.
  uint32_t top_k;
  float top_p;
  float min_p;
  float repeat_penalty;
  // Go on past an end token.
  bool ignore_eos;
} ShadelmSettings;

// What a loaded model has.
typedef struct {
  // The number of token ids, and of logits in a row.
  size_t vocab;
  size_t context;
  size_t batch;
  // The device, in words.
  const char *device;
  // The model's own sampling settings.
  ShadelmSettings settings;
} ShadelmInfo;

typedef struct {
  const uint32_t *ids;
  size_t count;
} ShadelmTokens;

// Tokens for one sequence of `shadelm_forward`.
typedef struct {
  // From 0 to the batch size less one.
  size_t sequence;
  // Where the first token goes: at the sequence's length to continue it, or earlier to drop what follows.
  size_t position;
  ShadelmTokens tokens;
} ShadelmFeed;

// One new token. It and its text last until the callback returns.
typedef struct {
  // The index of the prompt that it continues.
  size_t prompt;
  uint32_t token;
  // Before the penalty and the temperature.
  float logprob;
  // The whole characters that this token completes; empty without a tokenizer.
  const char *text;
  // Bytes in `text`, which may have zero bytes before the one that ends it.
  size_t text_length;
  ShadelmFinish finish;
} ShadelmOutput;

// Returns true to go on, and false to stop every prompt.
typedef bool (*ShadelmCallback)(const ShadelmOutput *output, void *user);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why the latest call that failed on this thread did, or "". It lasts until the next one fails.
const char *shadelm_last_error(void);

// Loads a file, a folder, a Hugging Face id or "shape:NAME". `options` may be NULL.
ShadelmModel *shadelm_open(const char *name, const ShadelmOptions *options);

// As `shadelm_open`, with the LoRA adapter in the folder `adapter` unless that is NULL.
ShadelmModel *shadelm_open_adapted(const char *name, const char *adapter, const ShadelmOptions *options);

// As `shadelm_open`, with more options. `params` is NULL, or a name and its value in turn, up to a NULL:
//
// - "adapter": the folder of a LoRA adapter.
// - "cache": the type of the KV cache, "f32", "f16" or "q8".
// - "embeddings": "true" makes a model of text give embeddings in its place. An embedding model always gives them.
ShadelmModel *shadelm_open_with(const char *name, const ShadelmOptions *options, const char *const *params);

// Frees a model that is in no other call. NULL is ignored.
void shadelm_free(ShadelmModel *model);

// The result lasts as long as the model.
const ShadelmInfo *shadelm_info(const ShadelmModel *model);

// Encodes a prompt, with the BOS that the model expects, or with `chat` as a user's message in its chat template.
//
// Returns the number of ids, and writes as many as fit in `capacity`. `ids` may be NULL if that is 0.
ptrdiff_t shadelm_tokenize(ShadelmModel *model, const char *text, bool chat, uint32_t *ids, size_t capacity);

// Runs `count` feeds as one batch. Each sequence stays in the cache for the next call.
//
// For each feed, `logits` gets the `vocab` logits that follow its last token and `best` gets the id of the largest.
// Either may be NULL. Feeds that are refused change nothing.
int shadelm_forward(ShadelmModel *model, const ShadelmFeed *feeds, size_t count, float *logits, uint32_t *best);

// Empties one of `shadelm_forward`'s sequences, and frees its part of the cache.
int shadelm_forget(ShadelmModel *model, size_t sequence);

// Continues `count` prompts as one batch, in the part of the cache that `shadelm_forward`'s sequences leave.
//
// Calls `callback` on this thread with each new token and `user`. With NULL `settings`, the model's own apply.
int shadelm_generate(ShadelmModel *model,
                     const ShadelmTokens *prompts,
                     size_t count,
                     const ShadelmSettings *settings,
                     ShadelmCallback callback,
                     void *user);

// The number of floats in one embedding, or 0 if the model gives text.
ptrdiff_t shadelm_embedding_size(const ShadelmModel *model);

// Embeds any number of texts, and writes `shadelm_embedding_size` floats for each to `vectors`.
//
// A text that is longer than the context is refused, or with `truncate` loses its end. A call that fails writes nothing.
int shadelm_embed(ShadelmModel *model,
                  const char *const *texts,
                  size_t count,
                  bool truncate,
                  float *vectors);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SHADELM_H */
