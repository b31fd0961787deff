//! Tool calls and reasoning through each API, from a model that says what the test tells it to.

use super::*;
use shadelm::{
    Device, Engine, Math, Model, Options, Result,
    graph::{self, Backend, Capacity, Choice, Stats, Step, Timing},
    serve::{self, ServerSettings},
};
use std::{sync::mpsc, thread};

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const CALLS: &str = "\n<think>\nHm\n</think>\n\nWait\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"é\"}}\n</tool_call>\n\
    <tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"b\"}}\n</tool_call>";

/// It has one pick in a step, which gets the next token of the script.
struct Scripted(Box<dyn Backend>, mpsc::Receiver<u32>);

impl Backend for Scripted {
    fn collect(&mut self, choices: &mut Vec<Choice>) -> Result<()> {
        self.0.collect(choices)?;
        choices.iter_mut().for_each(|choice| choice.token = self.1.try_recv().unwrap_or(END_OF_TURN));
        Ok(())
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        self.0.submit(step)
    }

    fn capacity(&self) -> Capacity {
        self.0.capacity()
    }

    fn device(&self) -> &str {
        "scripted"
    }

    fn read(&mut self, _: graph::Value) -> Result<Option<Vec<f32>>> {
        Ok(None)
    }

    fn stats(&self) -> Stats {
        Stats::default()
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        Vec::new()
    }
}

/// Gives `test` a client, and a function that sets what the model says next.
fn with_script(test: impl FnOnce(&Client, &dyn Fn(&str))) {
    let server = serve::Server::bind("127.0.0.1:0", ServerSettings::default()).unwrap();
    let (client, stop, (script, tokens)) = (Client::new(server.address().unwrap()), server.stopper(), mpsc::channel());
    let thread = thread::spawn(move || {
        let tiny = TinyChat::new();
        let Model { graph, tokenizer, checkpoint, .. } = Model::open(&tiny.path(), &Options::default())?;
        let device = Device::Cpu { fallback: None }.load(&graph, &graph::Settings::new(Math::Exact, 64, 1, 4096))?;
        server.run(&mut Engine::new(Box::new(Scripted(device, tokens)), &graph, 1024, tokenizer, checkpoint.generation), |_| ())
    });
    test(&client, &|text| text.bytes().for_each(|byte| script.send(byte.into()).unwrap()));
    stop();
    thread.join().unwrap().unwrap();
}

fn parameters() -> Value {
    json!({"type": "object", "properties": {"a": {"type": "string"}}})
}

fn typed_events(client: &Client, path: &str, body: &Value) -> Vec<Value> {
    events(client.post(path, &with(body, json!({"stream": true})))).map(|data| serde_json::from_str(&data).unwrap()).collect()
}

/// The strings at `pointer` in all of `values`, joined.
fn joined<'a>(values: impl IntoIterator<Item = &'a Value>, pointer: &str) -> String {
    values.into_iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
}

/// The events' types, without repeats in a row.
fn kinds(events: &[Value]) -> String {
    let mut kinds = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap().trim_start_matches("response.")));
    kinds.dedup();
    kinds.join(" ")
}

/// The second turn of each API finds the first turn of the others in the cache, so all three make the same prompt.
#[test]
fn each_api_runs_a_tool_loop_and_a_later_turn_runs_only_its_new_tokens() {
    with_script(|client, say| {
        let tools = json!([{"type": "function", "function": {"name": "f", "parameters": parameters()}}]);
        let body = json!({"messages": said("Q"), "tools": tools});
        say(CALLS);
        let first = client.ask(CHAT, &body);
        let (choice, message) = (&first["choices"][0], &first["choices"][0]["message"]);
        assert_eq!([&message["reasoning_content"], &message["content"], &choice["finish_reason"]], ["Hm", "Wait", "tool_calls"]);
        let calls = message["tool_calls"].as_array().unwrap();
        assert_eq!(joined(calls, "/function/arguments"), r#"{"a": "é"}{"a": "b"}"#);
        assert!(calls[0]["id"] != calls[1]["id"] && joined(calls, "/function/name") == "ff");
        say(CALLS);
        let chunks = client.stream(CHAT, &body);
        assert_eq!((joined(parts(&chunks, 0), "/delta/reasoning_content"), text_of(&chunks, 0)), ("Hm".into(), "Wait".into()));
        let deltas = Vec::from_iter(parts(&chunks, 0).filter_map(|part| part["delta"]["tool_calls"].get(0)));
        assert_eq!(joined(deltas.iter().copied().filter(|call| call["index"] == 1), "/function/arguments"), r#"{"a": "b"}"#);
        assert!(deltas.len() > 10 && deltas.iter().filter(|call| call["id"].is_string()).count() == 2);

        let result = |call: &Value| json!({"role": "tool", "tool_call_id": call["id"], "content": "R"});
        let messages = json!([said("Q")[0], message, result(&calls[0]), result(&calls[1])]);
        let usage = client.ask(CHAT, &with(&body, json!({"messages": messages})))["usage"].take();
        let [before, prompt] = [&first["usage"]["total_tokens"], &usage["prompt_tokens"]].map(|count| count.as_u64().unwrap());
        assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], (before - 1) / 16 * 16);
        let cached = (prompt - 1) / 16 * 16;

        let body = json!({"input": "Q", "tools": [{"type": "function", "name": "f", "parameters": parameters()}]});
        say(CALLS);
        let output = client.ask(RESPONSES, &body)["output"].as_array().unwrap().clone();
        assert_eq!(joined(&output, "/type"), "reasoningmessagefunction_callfunction_call");
        let results =
            output[2..].iter().map(|call| json!({"type": "function_call_output", "call_id": call["call_id"], "output": "R"}));
        let input = Value::from_iter([said("Q")[0].clone()].into_iter().chain(output.clone()).chain(results));
        say("Done");
        let second = client.ask(RESPONSES, &with(&body, json!({"input": input})));
        assert_eq!([&second["output"][0]["content"][0]["text"], &second["status"]], ["Done", "completed"]);
        assert_eq!(
            [&second["usage"]["input_tokens"], &second["usage"]["input_tokens_details"]["cached_tokens"]],
            [prompt, cached]
        );

        let body = json!({"messages": said("Q"), "max_tokens": 500, "tools": [{"name": "f", "input_schema": parameters()}]});
        say(CALLS);
        let first = client.ask(MESSAGES, &body);
        let content = first["content"].as_array().unwrap();
        assert_eq!((&first["stop_reason"], &content[2]["input"]), (&json!("tool_use"), &json!({"a": "é"})));
        let results = content[2..].iter().map(|call| json!({"type": "tool_result", "tool_use_id": call["id"], "content": "R"}));
        let results = json!({"role": "user", "content": Value::from_iter(results)});
        let body = with(&body, json!({"messages": [said("Q")[0], {"role": "assistant", "content": content}, results]}));
        let usage = client.ask(MESSAGES, &body)["usage"].take();
        assert_eq!([&usage["input_tokens"], &usage["cache_read_input_tokens"]], [prompt - cached, cached]);
        assert_eq!(client.ask("/v1/messages/count_tokens", &body), json!({"input_tokens": prompt}));
    });
}

#[test]
fn the_newer_apis_stream_blocks_and_say_why_an_answer_ended() {
    with_script(|client, say| {
        let body = json!({"input": "Q", "tools": [{"type": "function", "name": "f", "parameters": parameters()}]});
        say(CALLS);
        let events = typed_events(client, RESPONSES, &body);
        let text =
            |stem| format!("output_item.added content_part.added {stem}.delta {stem}.done content_part.done output_item.done");
        let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
        let expected = format!("created in_progress {} {} {call} {call} completed", text("reasoning_text"), text("output_text"));
        assert_eq!((kinds(&events), joined(&events, "/delta")), (expected, r#"HmWait{"a": "é"}{"a": "b"}"#.into()));
        assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
        let done = events.iter().filter(|event| event["type"] == "response.output_item.done").map(|event| event["item"].clone());
        assert_eq!(Value::from_iter(done), events.last().unwrap()["response"]["output"]);
        say("ab");
        let cut = client.ask(RESPONSES, &json!({"input": "Q", "max_output_tokens": 2}));
        assert_eq!([&cut["status"], &cut["incomplete_details"]["reason"]], ["incomplete", "max_output_tokens"]);

        // A stop string does not count in the reasoning.
        say("<think>a!</think>b!");
        let events =
            typed_events(client, MESSAGES, &json!({"messages": said("Q"), "max_tokens": 99, "stop_sequences": ["?", "!"]}));
        let block = "content_block_start content_block_delta content_block_stop";
        assert_eq!(kinds(&events), format!("message_start {block} {block} message_delta message_stop"));
        let found = ["thinking", "text", "stop_reason", "stop_sequence"].map(|key| joined(&events, &format!("/delta/{key}")));
        assert_eq!(found, ["a!", "b", "stop_sequence", "!"]);
        let signed = events.iter().position(|event| event["delta"]["signature"].as_str().is_some_and(|text| !text.is_empty()));
        assert_eq!(events[signed.unwrap() + 1], json!({"type": "content_block_stop", "index": 0}));

        // Each byte is a token, so the reasoning ends with the tenth.
        let chat = json!({"messages": said("Q"), "max_tokens": 99});
        for (path, body, count) in [
            (CHAT, &chat, "/completion_tokens_details/reasoning_tokens"),
            (MESSAGES, &chat, "/output_tokens_details/thinking_tokens"),
            (RESPONSES, &json!({"input": "Q"}), "/output_tokens_details/reasoning_tokens"),
        ] {
            say("<think>aé</think>b");
            assert_eq!(client.ask(path, body)["usage"].pointer(count).unwrap(), 10, "{path}");
        }
    });
}

#[test]
fn a_full_context_is_told_from_the_token_limit_and_a_prompt_can_be_cached_without_an_answer() {
    let server = Server::start(&TinyChat::new().path(), "");
    let chat = |letter: &str, limit| json!({"messages": said(&letter.repeat(480)), "max_tokens": limit, "ignore_eos": true});
    let reasons = [2, 99].map(|limit| server.ask(MESSAGES, &chat("a", limit))["stop_reason"].take());
    assert_eq!(reasons, ["max_tokens", "model_context_window_exceeded"]);

    let message = server.ask(MESSAGES, &chat("b", 0));
    assert_eq!([&message["content"], &message["stop_reason"]], [&json!([]), &json!("max_tokens")]);
    let response = server.ask(RESPONSES, &json!({"input": "c".repeat(480), "prompt_cache_options": {"prewarm": true}}));
    assert_eq!([&response["output"], &response["status"]], [&json!([]), &json!("completed")]);
    for (reply, letter) in [(message, "b"), (response, "c")] {
        assert_eq!(reply["usage"]["output_tokens"], 0);
        assert_eq!(server.ask(MESSAGES, &chat(letter, 1))["usage"]["cache_read_input_tokens"], 496);
    }
}

/// Llama 2's format, like Gemma's and Mistral's templates, needs the roles to take turns.
#[test]
fn neighbouring_messages_of_one_role_are_one_turn() {
    let server = Server::start("shape:stories260k", "-t 0");
    let [user, assistant] = ["user", "assistant"].map(|role| move |text| json!({"role": role, "content": text}));
    let joined = json!([user("a\n\nb"), assistant("c\n\nd"), user("e")]);
    let expected = server.ask(CHAT, &json!({"messages": joined, "max_tokens": 1}))["usage"]["prompt_tokens"].take();
    let apart = json!([user("a"), user("b"), assistant("c"), assistant("d"), user("e")]);
    assert_eq!(server.ask("/v1/messages/count_tokens", &json!({"messages": apart}))["input_tokens"], expected);
    assert_eq!(server.ask(RESPONSES, &json!({"input": apart, "max_output_tokens": 1}))["usage"]["input_tokens"], expected);
}

#[test]
fn a_last_answer_is_continued_and_a_prompt_is_scored() {
    let model = TinyChat::new();
    let server = Server::start(&model.path(), "");
    let messages = json!([said("Q")[0], {"role": "assistant", "content": "1."}]);
    let expected = model.run("-t 0 -n 9 -i", &["<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n1."]);
    let body = json!({"messages": messages, "temperature": 0, "max_tokens": 9});
    assert_eq!(text_of(&[server.ask(CHAT, &body)], 0), expected["text"]);
    assert_eq!(server.ask(MESSAGES, &body)["content"][0]["text"], expected["text"]);
    let new_turn = server.ask(CHAT, &with(&body, json!({"continue_final_message": false})));
    assert_eq!(new_turn["usage"]["prompt_tokens"], numbers(&expected["prompt_ids"]).len() + 12);

    // Scoring what was generated gives the log-probabilities that it had then.
    let given = numbers(&expected["prompt_ids"]).len();
    let ids = Value::from_iter(["prompt_ids", "ids"].iter().flat_map(|key| expected[key].as_array().unwrap().clone()));
    let body = json!({"prompt": [[97], ids], "echo": true, "logprobs": 1, "max_tokens": 1, "logit_bias": {"257": 100}});
    for (body, new) in [(body.clone(), 1), (with(&body, json!({"max_tokens": 0})), 0)] {
        for replies in [server.stream(TEXT, &body), vec![server.ask(TEXT, &body)]] {
            let column = |index, key: &str| {
                Vec::from_iter(parts(&replies, index).flat_map(|part| part["logprobs"][key].as_array().unwrap().clone()))
            };
            let [logprobs, top] = ["token_logprobs", "top_logprobs"].map(|key| column(1, key));
            assert_eq!((logprobs.len(), column(0, "tokens").len()), (ids.as_array().unwrap().len() + new, 1 + new));
            assert_close(&logprobs[given..logprobs.len() - new].into(), &expected["logprobs"], 1e-4);
            let counts = Vec::from_iter(top[1..top.len() - new].iter().map(|top| top.as_object().unwrap().len()));
            assert!(logprobs[0].is_null() && counts.contains(&2) && counts[given - 1..].iter().all(|&count| count == 1));
            assert_eq!(text_of(&replies, 0), "a");
        }
    }
}

#[test]
fn the_newer_apis_refuse_by_name_and_have_the_same_limits() {
    let server = Server::start(&TinyChat::new().path(), "--api-key sesame");
    let send = |path, body: String| server.send("POST", path, &[("x-api-key", "sesame")], body);
    let input = |more| (RESPONSES, with(&json!({"input": "Q"}), more));
    let messages = |more| (MESSAGES, with(&json!({"messages": said("Q")}), more));
    let odd = json!({"type": "object", "properties": {"a": {"type": "colour"}}});
    for ((path, body), words) in [
        (input(json!({"previous_response_id": "a"})), "`previous_response_id`: this server stores nothing"),
        (input(json!({"tools": [{"type": "file_search"}]})), "`tools[0].type`"),
        (input(json!({"tools": [{"name": "f", "parameters": odd, "strict": true}]})), "`tools`: the tool `f` cannot be used"),
        (input(json!({"input": [{"role": "user", "content": [{"type": "input_image"}]}]})), "`input[0].content[0].type`"),
        (input(json!({"tools": [{"type": "namespace", "name": "a".repeat(129), "tools": []}]})), "`tools[0].name`"),
        (input(json!({"include": ["message.output_text.logprobs"]})), "`include`"),
        (input(json!({"input": "a".repeat(CONTEXT)})), "the context holds 512"),
        (input(json!({"text": {"format": {"type": "json_schema", "schema": odd}}})), "`text.format`"),
        (messages(json!({"tool_choice": {"type": "tool", "name": "f"}})), "`tool_choice`"),
        (messages(json!({"messages": [{"role": "user", "content": [{"type": "image"}]}]})), "`messages[0].content[0].type`"),
        (messages(json!({"stop_sequences": vec!["a"; 17]})), "`stop_sequences`"),
        (messages(json!({"system": "a".repeat(CONTEXT)})), "prompt is too long"),
        (messages(json!({"container": "a"})), "`container`"),
    ] {
        let error = body_of(send(path, body.to_string()), 400);
        assert!(error["error"]["message"].as_str().unwrap().contains(words), "{error}");
        assert_eq!(error["type"] == "error", path == MESSAGES);
    }
    for path in [RESPONSES, MESSAGES, "/v1/messages/count_tokens"] {
        body_of(server.post(path, &json!({})), 401);
        body_of(send(path, " ".repeat((4 << 20) + 1)), 413);
    }
    assert_eq!(body_of(server.post(MESSAGES, &json!({})), 401)["error"]["type"], "authentication_error");
    let listing = server.send("GET", "/v1/models", &[("anthropic-version", "2023-06-01")], ());
    assert_eq!(body_of(listing, 401)["error"]["type"], "authentication_error");
}

#[test]
fn what_coding_agents_send_is_taken() {
    with_script(|client, say| {
        let odd = json!({"type": "dict", "properties": {"a": {"type": "float", "enum": null}, "b": {"$ref": "#/none"}}});
        let inner = json!([{"type": "function", "name": "f", "parameters": odd}]);
        let tools = json!([{"type": "web_search"}, {"type": "namespace", "name": "mcp", "description": "", "tools": inner}]);
        let (body, cut) =
            (json!({"input": "Q", "tools": tools}), "\n<tool_call>\n{\"name\": \"mcp.f\", \"arguments\": {\"a\": 1");
        say(cut);
        let call = client.ask(RESPONSES, &with(&body, json!({"max_output_tokens": cut.len()})))["output"][0].take();
        assert_eq!([&call["namespace"], &call["name"], &call["arguments"]], ["mcp", "f", "{\"a\": 1"]);
        let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "It is not JSON"});
        client.ask(RESPONSES, &with(&body, json!({"input": [said("Q")[0], call, result]})));

        let tool = json!({"type": "function", "name": "f", "allowed_callers": ["direct"], "output_schema": parameters()});
        let include = ["reasoning.encrypted_content", "web_search_call.action.sources"];
        client.ask(RESPONSES, &json!({"input": "Q", "tools": [tool], "include": include, "reasoning": {"context": "auto"}}));
        client.ask(MESSAGES, &json!({"messages": said("Q"), "speed": "standard", "diagnostics": {"previous_message_id": null}}));

        let count = |system: Value| client.ask("/v1/messages/count_tokens", &json!({"system": system, "messages": said("Q")}));
        let blocks = ["x-anthropic-billing-header: cch=1;", "Be brief"].map(|text| json!({"type": "text", "text": text}));
        assert_eq!(count(json!(blocks)), count("Be brief".into()));
    });
}
