//! The C library: a shell on [`Engine`]. cbindgen makes `include/shadelm.h` from it, comments included.
//!
//! Every pointer that C passes is null or as that header describes it. The `unsafe` blocks here rest on that alone.
#![expect(unsafe_code, reason = "C calls in with raw pointers")]

mod boundary;
mod types;

use crate::{Engine, Feed, Message, Model, Options, generate::RequestId};
use anyhow::{Context, Result, anyhow, ensure};
use boundary::{c_string, guard, items, status};
use std::{
    ffi::{CString, c_char, c_int, c_void},
    ptr,
    sync::{Mutex, MutexGuard, TryLockError},
};
use types::{ShadelmCallback, ShadelmFeed, ShadelmInfo, ShadelmOptions, ShadelmOutput, ShadelmSettings, ShadelmTokens};

/// The most texts in one call. A larger count is more likely a negative number.
const MAX_TEXTS: usize = 1 << 30;
const BATCH: &str = "the model's `batch` option";

/// A model on a device, with its cache.
pub struct ShadelmModel {
    engine: Mutex<Engine>,
    info: ShadelmInfo,
    /// 0 if the model gives text.
    embedding_size: usize,
    /// What `info.device` points to.
    _device: CString,
}

impl ShadelmModel {
    /// Waiting would never end if the caller is this model's own callback.
    fn engine(&self) -> Result<MutexGuard<'_, Engine>> {
        self.engine.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => anyhow!("the model is in another call"),
            TryLockError::Poisoned(_) => anyhow!("the model had an internal error; free it and open it again"),
        })
    }

    fn check_sequence(&self, sequence: usize) -> Result<()> {
        ensure!(sequence < self.info.batch, "there is no sequence {sequence} in a batch of {}", self.info.batch);
        Ok(())
    }

    unsafe fn ids<'a>(&self, tokens: &'a ShadelmTokens) -> Result<&'a [u32]> {
        unsafe { items(tokens.ids, tokens.count, "ids", self.info.context, "the context") }
    }
}

unsafe fn present<'a>(model: *const ShadelmModel) -> Result<&'a ShadelmModel> {
    unsafe { model.as_ref() }.context("`model` is null")
}

/// Why the latest call that failed on this thread did, or "". It lasts until the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn shadelm_last_error() -> *const c_char {
    boundary::last_error()
}

/// Loads a file, a folder, a Hugging Face id or "shape:NAME". `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_open(name: *const c_char, options: Option<&ShadelmOptions>) -> *mut ShadelmModel {
    unsafe { shadelm_open_with(name, options, ptr::null()) }
}

/// As `shadelm_open`, with the LoRA adapter in the folder `adapter` unless that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_open_adapted(
    name: *const c_char,
    adapter: *const c_char,
    options: Option<&ShadelmOptions>,
) -> *mut ShadelmModel {
    let params = [c"adapter".as_ptr(), adapter, ptr::null()];
    unsafe { shadelm_open_with(name, options, if adapter.is_null() { ptr::null() } else { params.as_ptr() }) }
}

/// As `shadelm_open`, with more options. `params` is NULL, or a name and its value in turn, up to a NULL:
///
/// - "adapter": the folder of a LoRA adapter.
/// - "cache": the type of the KV cache, "f32", "f16" or "q8".
/// - "embeddings": "true" makes a model of text give embeddings in its place. An embedding model always gives them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_open_with(
    name: *const c_char,
    options: Option<&ShadelmOptions>,
    params: *const *const c_char,
) -> *mut ShadelmModel {
    let model = guard(|| {
        let mut options: Options = options.map(|options| unsafe { options.read() }).transpose()?.unwrap_or_default();
        let embeddings = unsafe { types::read_params(params, &mut options) }?;
        let (model, device) = Model::open_with_device(unsafe { boundary::text(name, "name") }?, &options)?;
        let model = if embeddings { model.for_embeddings() } else { model };
        let engine = model.load(&device, &options)?;
        let (device, settings) = (c_string(engine.device()), ShadelmSettings::new(engine.request(Vec::new()).sampling));
        let (vocab, context, embedding_size) = (engine.vocab(), engine.context(), engine.embedding_size().unwrap_or(0));
        let info = ShadelmInfo { vocab, context, batch: options.batch, device: device.as_ptr(), settings };
        Ok(Box::new(ShadelmModel { engine: Mutex::new(engine), info, embedding_size, _device: device }))
    });
    model.map_or(ptr::null_mut(), Box::into_raw)
}

/// Frees a model that is in no other call. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_free(model: *mut ShadelmModel) {
    guard(|| {
        drop((!model.is_null()).then(|| unsafe { Box::from_raw(model) }));
        Ok(())
    });
}

/// The result lasts as long as the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_info(model: *const ShadelmModel) -> *const ShadelmInfo {
    guard(|| Ok(&raw const unsafe { present(model) }?.info)).unwrap_or_default()
}

/// Encodes a prompt, with the BOS that the model expects, or with `chat` as a user's message in its chat template.
///
/// Returns the number of ids, and writes as many as fit in `capacity`. `ids` may be NULL if that is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_tokenize(
    model: *mut ShadelmModel,
    text: *const c_char,
    chat: bool,
    ids: *mut u32,
    capacity: usize,
) -> isize {
    let count = guard(|| {
        let (engine, text) = (unsafe { present(model) }?.engine()?, unsafe { boundary::text(text, "text") }?);
        let prompt = if chat { engine.chat_request(&[Message::user(text)]) } else { engine.text_request(text) }?.prompt;
        if capacity > 0 {
            ensure!(!ids.is_null(), "`ids` is null");
            unsafe { ids.copy_from(prompt.as_ptr(), prompt.len().min(capacity)) };
        }
        Ok(prompt.len().cast_signed())
    });
    count.unwrap_or(-1)
}

/// Runs `count` feeds as one batch. Each sequence stays in the cache for the next call.
///
/// For each feed, `logits` gets the `vocab` logits that follow its last token and `best` gets the id of the largest.
/// Either may be NULL. Feeds that are refused change nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_forward(
    model: *mut ShadelmModel,
    feeds: *const ShadelmFeed,
    count: usize,
    logits: *mut f32,
    best: *mut u32,
) -> c_int {
    status(|| {
        let model = unsafe { present(model) }?;
        let feeds = unsafe { items(feeds, count, "feeds", model.info.batch, BATCH) }?.iter().map(|feed| {
            model.check_sequence(feed.sequence)?;
            Ok(Feed { sequence: feed.sequence, position: feed.position, tokens: unsafe { model.ids(&feed.tokens) }? })
        });
        let predictions = model.engine()?.forward(&feeds.collect::<Result<Vec<_>>>()?)?;
        for (index, prediction) in predictions.iter().enumerate() {
            if !logits.is_null() {
                unsafe { logits.add(index * model.info.vocab).copy_from(prediction.logits.as_ptr(), prediction.logits.len()) };
            }
            if !best.is_null() {
                unsafe { best.add(index).write(prediction.token) };
            }
        }
        Ok(())
    })
}

/// Empties one of `shadelm_forward`'s sequences, and frees its part of the cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_forget(model: *mut ShadelmModel, sequence: usize) -> c_int {
    status(|| {
        let model = unsafe { present(model) }?;
        model.check_sequence(sequence)?;
        model.engine()?.forget(sequence);
        Ok(())
    })
}

/// Continues `count` prompts as one batch, in the part of the cache that `shadelm_forward`'s sequences leave.
///
/// Calls `callback` on this thread with each new token and `user`. With NULL `settings`, the model's own apply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_generate(
    model: *mut ShadelmModel,
    prompts: *const ShadelmTokens,
    count: usize,
    settings: Option<&ShadelmSettings>,
    callback: ShadelmCallback,
    user: *mut c_void,
) -> c_int {
    status(|| {
        let (model, callback) = (unsafe { present(model) }?, callback.context("`callback` is null")?);
        let (mut engine, settings) = (model.engine()?, *settings.unwrap_or(&model.info.settings));
        let mut requests = Vec::<RequestId>::new();
        let mut run = || {
            for (index, prompt) in unsafe { items(prompts, count, "prompts", model.info.batch, BATCH) }?.iter().enumerate() {
                let added = unsafe { model.ids(prompt) }.and_then(|ids| {
                    let mut request = engine.request(ids.to_vec());
                    request.max_tokens = Some(settings.max_tokens).filter(|&limit| limit > 0);
                    (request.sampling, request.seed, request.ignore_eos) =
                        (settings.sampling(), settings.seed, settings.ignore_eos);
                    engine.add(request)
                });
                requests.push(added.with_context(|| format!("prompt {index}"))?);
            }
            while let Some(output) = engine.next_output()? {
                let text = output.text + "\0";
                let output = ShadelmOutput {
                    prompt: requests.partition_point(|&request| request < output.request),
                    token: output.token,
                    logprob: output.logprob,
                    text: text.as_ptr().cast(),
                    text_length: text.len() - 1,
                    finish: output.finish.into(),
                };
                if !unsafe { callback(&output, user) } {
                    break;
                }
            }
            Ok(())
        };
        let result = run();
        requests.into_iter().for_each(|request| engine.cancel(request));
        result
    })
}

/// The number of floats in one embedding, or 0 if the model gives text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_embedding_size(model: *const ShadelmModel) -> isize {
    guard(|| Ok(unsafe { present(model) }?.embedding_size.cast_signed())).unwrap_or(-1)
}

/// Embeds any number of texts, and writes `shadelm_embedding_size` floats for each to `vectors`.
///
/// A text that is longer than the context is refused, or with `truncate` loses its end. A call that fails writes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shadelm_embed(
    model: *mut ShadelmModel,
    texts: *const *const c_char,
    count: usize,
    truncate: bool,
    vectors: *mut f32,
) -> c_int {
    status(|| {
        let (model, texts) = unsafe { (present(model)?, items(texts, count, "texts", MAX_TEXTS, "one call")?) };
        ensure!(!vectors.is_null(), "`vectors` is null");
        let texts = texts.iter().enumerate().map(|(index, &text)| unsafe { boundary::text(text, &format!("texts[{index}]")) });
        for (index, vector) in model.engine()?.embed_with(&texts.collect::<Result<Vec<_>>>()?, truncate)?.iter().enumerate() {
            unsafe { vectors.add(index * vector.len()).copy_from(vector.as_ptr(), vector.len()) };
        }
        Ok(())
    })
}
