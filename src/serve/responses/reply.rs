//! The replies of `/v1/responses`.

use crate::{
    Finish, Output,
    serve::{
        api_request::ApiRequest,
        blocks::{Block, Blocks, Change, Kind},
        error::ApiError,
        reply::{Events, Reply, TokenCounts, new_id},
    },
};
use axum::{
    Json,
    response::{IntoResponse, Response},
};
use jiff::Timestamp;
use serde_json::{Value, json};

pub struct ResponseReply {
    response: Value,
    blocks: Blocks,
    /// The number of events so far.
    sequence: usize,
    is_cut_short: bool,
}

impl ResponseReply {
    pub fn new(api_request: &ApiRequest) -> Self {
        let own = json!({
            "id": new_id("resp_"), "object": "response", "created_at": Timestamp::now().as_second(), "completed_at": null,
            "model": api_request.served.name, "status": "in_progress", "error": null, "incomplete_details": null,
            "output": [], "store": false, "usage": null,
        });
        let response = merged(own, api_request.shape.repeated.clone());
        Self { response, blocks: Blocks::default(), sequence: 0, is_cut_short: false }
    }

    fn send_response(&mut self, kind: &str, events: &mut Events) {
        send(events, &mut self.sequence, kind, json!({"response": self.response}));
    }
}

impl Reply for ResponseReply {
    fn start(&mut self, _: TokenCounts, events: &mut Events) {
        ["created", "in_progress"].into_iter().for_each(|kind| self.send_response(kind, events));
    }

    fn add(&mut self, _: usize, output: Output, events: &mut Events) {
        self.is_cut_short = output.finish == Some(Finish::Length);
        self.blocks.add(&output, |block, change| {
            if events.are_wanted() {
                for (kind, fields) in events_of(block, change, &self.response["tools"]) {
                    send(events, &mut self.sequence, &kind, merged(json!({"output_index": block.index}), fields));
                }
            }
        });
    }

    fn finish(&mut self, TokenCounts { prompt, cached, new, reasoning }: TokenCounts, events: &mut Events) -> Response {
        let output = Vec::from_iter(self.blocks.0.iter().map(|block| item(block, &self.response["tools"])));
        let usage = json!({
            "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": new, "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + new,
        });
        let (status, end) = match self.is_cut_short {
            true => ("incomplete", json!({"incomplete_details": {"reason": "max_output_tokens"}})),
            false => ("completed", json!({"completed_at": Timestamp::now().as_second()})),
        };
        self.response = merged(self.response.take(), merged(end, json!({"status": status, "output": output, "usage": usage})));
        self.send_response(status, events);
        Json(&self.response).into_response()
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        self.response["status"] = "failed".into();
        self.response["error"] = json!({"code": "server_error", "message": error.message});
        self.send_response("failed", events);
    }
}

fn send(events: &mut Events, sequence: &mut usize, kind: &str, fields: Value) {
    events.typed(merged(json!({"type": format!("response.{kind}"), "sequence_number": *sequence}), fields));
    *sequence += 1;
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

/// The kind and the fields of each event for one change.
fn events_of(block: &Block, change: Change, tools: &Value) -> Vec<(String, Value)> {
    let (stem, whole_key, extra) = match &block.kind {
        Kind::Reasoning => ("reasoning_text", "text", json!({"content_index": 0})),
        Kind::Text => ("output_text", "text", json!({"content_index": 0, "logprobs": []})),
        Kind::Call(name) => ("function_call_arguments", "arguments", function(name, tools)),
    };
    let inner = |kind: &str, fields| (kind.to_owned(), merged(merged(json!({"item_id": item_id(block)}), extra.clone()), fields));
    let part_event = |kind| part(block).map(|part| inner(kind, json!({"part": part})));
    let item_event = |kind: &str| Some((kind.to_owned(), json!({"item": item(block, tools)})));
    let events = match change {
        Change::Start => [item_event("output_item.added"), part_event("content_part.added"), None],
        Change::Delta(text) => [Some(inner(&format!("{stem}.delta"), json!({"delta": text}))), None, None],
        Change::Stop => [
            Some(inner(&format!("{stem}.done"), json!({whole_key: block.text}))),
            part_event("content_part.done"),
            item_event("output_item.done"),
        ],
    };
    events.into_iter().flatten().collect()
}

fn item_id(block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call(_) => "fc",
    };
    format!("{prefix}_{}", block.id)
}

fn part(block: &Block) -> Option<Value> {
    match block.kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": block.text})),
        Kind::Text => Some(json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": []})),
        Kind::Call(_) => None,
    }
}

/// A function's name as the call's `tools` have it, with its namespace if it is in one.
fn function(name: &str, tools: &Value) -> Value {
    let namespaces = tools.as_array().into_iter().flatten().filter(|tool| tool["type"] == "namespace");
    let within =
        |namespace: &str| Some(json!({"name": name.strip_prefix(namespace)?.strip_prefix('.')?, "namespace": namespace}));
    namespaces.filter_map(|tool| tool["name"].as_str()).find_map(within).unwrap_or_else(|| json!({"name": name}))
}

fn item(block: &Block, tools: &Value) -> Value {
    let content = Vec::from_iter(part(block).filter(|_| !block.text.is_empty()));
    let fields = match &block.kind {
        Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
        Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
        Kind::Call(name) => merged(
            json!({"type": "function_call", "call_id": format!("call_{}", block.id), "arguments": block.text}),
            function(name, tools),
        ),
    };
    merged(json!({"id": item_id(block), "status": block.status}), fields)
}
