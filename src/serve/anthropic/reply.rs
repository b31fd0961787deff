//! The replies of `/v1/messages`.

use crate::{
    Finish, Output,
    serve::{
        api_request::ApiRequest,
        blocks::{Block, Blocks, Change, Kind, Status},
        error::ApiError,
        reply::{Events, Reply, TokenCounts, new_id},
    },
};
use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

pub struct MessageReply {
    message: Value,
    blocks: Blocks,
    max_tokens: Option<usize>,
    finish: Option<Finish>,
}

impl MessageReply {
    pub fn new(api_request: &ApiRequest) -> Self {
        let message = json!({
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": api_request.served.name, "content": [],
            "stop_reason": null, "stop_sequence": null,
        });
        Self { message, blocks: Blocks::default(), max_tokens: api_request.requests[0].max_tokens, finish: None }
    }
}

impl Reply for MessageReply {
    fn start(&mut self, counts: TokenCounts, events: &mut Events) {
        self.message["usage"] = usage(counts);
        events.typed(json!({"type": "message_start", "message": self.message}));
    }

    fn add(&mut self, _: usize, output: Output, events: &mut Events) {
        self.blocks.add(&output, |block, change| {
            if events.are_wanted() {
                send(block, change, events);
            }
        });
        if output.finish.is_some() {
            (self.finish, self.message["stop_sequence"]) = (output.finish, output.stop_string.into());
        }
    }

    fn finish(&mut self, counts: TokenCounts, events: &mut Events) -> Response {
        self.message["stop_reason"] = Value::from(match self.finish {
            Some(Finish::Length) if self.max_tokens != Some(counts.new) => "model_context_window_exceeded",
            Some(Finish::Length) | None => "max_tokens",
            Some(Finish::ToolCalls) => "tool_use",
            Some(Finish::Stop) if self.message["stop_sequence"].is_string() => "stop_sequence",
            Some(Finish::Stop) => "end_turn",
        });
        let delta = json!({"stop_reason": self.message["stop_reason"], "stop_sequence": self.message["stop_sequence"]});
        events.typed(json!({"type": "message_delta", "delta": delta, "usage": usage(counts)}));
        events.typed(json!({"type": "message_stop"}));
        self.message["content"] = self.blocks.0.iter().map(content).collect();
        self.message["usage"] = usage(counts);
        Json(&self.message).into_response()
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.typed(error_body(error));
    }
}

fn send(block: &Block, change: Change, events: &mut Events) {
    let index = block.index;
    let delta = |kind: &str, key: &str, text: &str| json!({"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}});
    if matches!((change, &block.kind), (Change::Stop, Kind::Reasoning)) {
        events.typed(delta("signature_delta", "signature", signature(block)));
    }
    events.typed(match (change, &block.kind) {
        (Change::Start, _) => json!({"type": "content_block_start", "index": index, "content_block": content(block)}),
        (Change::Delta(text), Kind::Reasoning) => delta("thinking_delta", "thinking", text),
        (Change::Delta(text), Kind::Text) => delta("text_delta", "text", text),
        (Change::Delta(text), Kind::Call(_)) => delta("input_json_delta", "partial_json", text),
        (Change::Stop, _) => json!({"type": "content_block_stop", "index": index}),
    });
}

/// The server never checks it, but to clients a block of thinking without one is unfinished, and cannot be sent back.
fn signature(block: &Block) -> &str {
    if block.status == Status::InProgress { "" } else { &block.id }
}

fn content(block @ Block { id, kind, text, .. }: &Block) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": signature(block)}),
        Kind::Text => json!({"type": "text", "text": text}),
        // Arguments that the token limit cut short are not JSON.
        Kind::Call(name) => {
            let input = serde_json::from_str(text).unwrap_or(json!({}));
            json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input})
        }
    }
}

/// Anthropic counts the cached tokens apart from the rest of the prompt.
fn usage(TokenCounts { prompt, cached, new, reasoning }: TokenCounts) -> Value {
    json!({
        "input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0,
        "output_tokens": new, "output_tokens_details": {"thinking_tokens": reasoning},
    })
}

pub fn error_body(error: &ApiError) -> Value {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Anthropic has no codes, so its clients know a full context by these words.
    let start = if error.code == Some("context_length_exceeded") { "prompt is too long: " } else { "" };
    json!({"type": "error", "error": {"type": kind, "message": format!("{start}{}", error.message)}})
}
