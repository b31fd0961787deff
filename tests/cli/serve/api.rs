//! What the endpoints take and give.

use super::*;
use std::collections::HashSet;

#[test]
fn both_endpoints_give_what_run_gives_streamed_or_not() {
    let model = TinyChat::new();
    let server = Server::start(&model.path(), "--name tiny/chat");
    let flags = "-i hello -n 24 -s 7 -t 1.5 --top-k 50 -p 0.95 --min-p 0.001 --repeat-penalty 1.3";
    let settings = json!({
        "model": "any", "max_tokens": 24, "seed": 7, "temperature": 1.5, "top_k": 50, "top_p": 0.95, "min_p": 0.001,
        "repeat_penalty": 1.3, "stream_options": {"include_usage": true},
    });
    for (path, prompt, more, objects) in [
        (TEXT, json!({"prompt": "hello"}), "", ["text_completion"; 2]),
        (CHAT, json!({"messages": said("hello")}), "--chat", ["chat.completion", "chat.completion.chunk"]),
    ] {
        let (body, expected) = (with(&settings, prompt), model.run(&format!("{flags} {more}"), &[]));
        let [given, new] = ["prompt_ids", "ids"].map(|key| numbers(&expected[key]).len());
        for (replies, object) in [vec![server.ask(path, &body)], server.stream(path, &body)].iter().zip(objects) {
            assert_eq!(text_of(replies, 0), expected["text"]);
            let reasons = parts(replies, 0).map(|part| &part["finish_reason"]);
            assert_eq!(Vec::from_iter(reasons.skip_while(|reason| reason.is_null())), [&expected["finish"]]);
            assert!(replies.iter().all(|r| r["object"] == object && r["model"] == "tiny/chat" && r["id"] == replies[0]["id"]));
            let usage = &replies.last().unwrap()["usage"];
            assert_eq!(["prompt_tokens", "completion_tokens", "total_tokens"].map(|key| &usage[key]), [given, new, given + new]);
        }
    }
    let chunks = server.stream(CHAT, &json!({"messages": said("hello"), "max_completion_tokens": 1}));
    assert_eq!((chunks.len(), &chunks[0]["choices"][0]["delta"]["role"], chunks[1].get("usage")), (2, &json!("assistant"), None));

    let listed = body_of(server.get("/v1/models"), 200)["data"][0].take();
    assert_eq!((&listed["id"], &listed["context_length"]), (&json!("tiny/chat"), &json!(CONTEXT)));
    assert_eq!(body_of(server.get("/v1/models/tiny/chat"), 200), listed);
    error_of(server.get("/v1/models/other"), 404, "no model `other`");
    error_of(server.get("/v1/models/%FF"), 400, "UTF-8");
    error_of(server.post("/chat/completions", &json!({})), 404, "at /chat/completions; the API has /v1/chat/completions");
    error_of(server.get(CHAT), 405, "method");
}

#[test]
fn every_spelling_of_a_request_means_the_same() {
    let model = TinyChat::new();
    let server = Server::start(&model.path(), "");
    let greedy = json!({"temperature": 0, "max_tokens": 12});
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]},
        {"role": "user", "content": "hi", "name": "ann"},
    ]);
    let neutral = json!({
        "messages": messages, "tools": [], "tool_choice": "none", "user": "u", "metadata": {"a": "b"}, "store": false, "n": 1,
        "stop": null, "seed": null, "logit_bias": {}, "presence_penalty": 0, "frequency_penalty": 0.0, "logprobs": false,
        "response_format": {"type": "text"}, "modalities": ["text"], "audio": null, "stream": false, "unheard_of": null,
    });
    let body = format!("\u{feff}{:#}\r\n", with(&greedy, neutral));
    let reply = body_of(server.send("POST", CHAT, &[], body), 200);
    assert_eq!(text_of(&[reply], 0), model.run("--chat -i hi -t 0 -n 12 -y", &["Be\nbrief"])["text"]);

    let [ab, c] = ["ab", "c"].map(|prompt| model.run("-t 0 -n 12 -i", &[prompt])["text"].take());
    assert_ne!(ab, c);
    for (prompt, expected) in
        [(json!([97, 98]), vec![&ab]), (json!(["ab", "c"]), vec![&ab, &c]), (json!([[99], [97, 98]]), vec![&c, &ab])]
    {
        let reply =
            [server.ask(TEXT, &with(&greedy, json!({"prompt": prompt, "n": 2, "best_of": 2, "echo": false, "suffix": ""})))];
        (0..2 * expected.len()).for_each(|index| assert_eq!(text_of(&reply, index), *expected[index / 2], "{prompt}"));
        assert_eq!(reply[0]["usage"]["prompt_tokens"], 1 + expected.len());
    }
}

#[test]
fn every_seed_repeats_and_no_two_choices_share_one() {
    let server = Server::start(&TinyChat::new().path(), "");
    let texts = |seed: &Value, streamed| {
        let body = json!({"prompt": "a", "seed": seed, "n": 3, "temperature": 5, "ignore_eos": true});
        let replies = if streamed { server.stream(TEXT, &body) } else { vec![server.ask(TEXT, &body)] };
        [0, 1, 2].map(|index| text_of(&replies, index))
    };
    let mut seen = HashSet::new();
    for seed in [json!(0), json!(1), json!(2), json!(-1), json!(i64::MIN), Value::Null] {
        let found = texts(&seed, false);
        assert_eq!(found == texts(&seed, true), !seed.is_null(), "{seed}");
        assert!(found.into_iter().all(|text| seen.insert(text)), "{seed}");
    }
}

#[test]
fn characters_and_stop_strings_stream_whole_across_tokens() {
    let model = TinyChat::new();
    let server = Server::start(&model.path(), "");
    let body = json!({"prompt": "a", "seed": 3, "temperature": 50, "top_p": 1, "max_tokens": 300, "ignore_eos": true});
    let bytes =
        numbers(&model.run("-i a -s 3 -t 50 -p 1 -n 300 --ignore-eos", &[])["ids"]).into_iter().flat_map(|id| match id as u32 {
            256 => b"<|im_start|>".to_vec(),
            END_OF_TURN => b"<|im_end|>".to_vec(),
            byte => vec![byte as u8],
        });
    let whole = String::from_utf8_lossy(&Vec::from_iter(bytes)).into_owned();
    assert_eq!(text_of(&server.stream(TEXT, &body), 0), whole);

    // Each byte is a token, so this stop string spans at least four, and one of its characters spans two.
    let (at, _) = whole.char_indices().find(|&(at, letter)| at > 0 && !letter.is_ascii() && letter != '\u{fffd}').unwrap();
    let stop = String::from_iter(whole[at..].chars().take(3));
    for (stop, text, reason) in [(stop.clone(), &whole[..at], "stop"), (stop + "never", &whole, "length")] {
        let body = with(&body, json!({"stop": [stop]}));
        for replies in [server.stream(TEXT, &body), vec![server.ask(TEXT, &body)]] {
            assert_eq!((&*text_of(&replies, 0), &parts(&replies, 0).last().unwrap()["finish_reason"]), (text, &json!(reason)));
        }
    }
}

#[test]
fn log_probabilities_come_in_each_endpoint_s_shape() {
    let model = TinyChat::new();
    let server = Server::start(&model.path(), "");
    let expected = model.run("--chat -i hi -t 0 -n 8 --logits", &[]);
    let mut logits = numbers(&expected["last_logits"]);
    logits.sort_by(|a, b| b.total_cmp(a));
    let total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
    let best = Value::from_iter(logits[..3].iter().map(|logit| logit - total));
    let column = |rows: &[Value], key| Value::from_iter(rows.iter().map(|row| row[key].clone()));
    let joined = |replies: &[Value], key| {
        Vec::from_iter(parts(replies, 0).filter_map(|part| part["logprobs"][key].as_array()).flatten().cloned())
    };

    let body = json!({"messages": said("hi"), "temperature": 0, "max_tokens": 8, "logprobs": true, "top_logprobs": 3});
    for replies in [server.stream(CHAT, &body), vec![server.ask(CHAT, &body)]] {
        let content = joined(&replies, "content");
        assert_close(&column(&content, "logprob"), &expected["logprobs"], 1e-4);
        assert_eq!(Value::from_iter(content.iter().map(|token| token["bytes"][0].clone())), expected["ids"]);
        assert_close(&column(content[0]["top_logprobs"].as_array().unwrap(), "logprob"), &best, 1e-4);
    }

    let body = json!({"prompt": expected["prompt_ids"], "temperature": 0, "max_tokens": 8, "logprobs": 3});
    for replies in [server.stream(TEXT, &body), vec![server.ask(TEXT, &body)]] {
        let [tokens, logprobs, top, offsets] =
            ["tokens", "token_logprobs", "top_logprobs", "text_offset"].map(|key| joined(&replies, key));
        assert_close(&logprobs.clone().into(), &expected["logprobs"], 1e-4);
        assert!(
            (0..8).all(|at| top[at][tokens[at].as_str().unwrap()] == logprobs[at] && top[at].as_object().unwrap().len() == 3)
        );
        assert!(offsets.len() == 8 && offsets[0] == 0 && offsets.is_sorted_by_key(Value::as_u64));
    }

    // The end token counts as a token, and is no part of the text.
    let reply = server.ask(CHAT, &json!({"messages": said("hi"), "logprobs": true, "logit_bias": {"257": 100}}));
    let choice = &reply["choices"][0];
    assert_eq!((&choice["logprobs"]["content"], &choice["finish_reason"]), (&json!([]), &json!("stop")));
    assert_eq!(reply["usage"]["completion_tokens"], 1);
}

#[test]
fn an_answer_fits_its_schema() {
    let server = Server::start(&TinyChat::new().path(), "");
    let ask = |schema| {
        let format = json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
        server.post(CHAT, &json!({"messages": said("hi"), "seed": 1, "response_format": format}))
    };
    let schema = json!({"type": "object", "properties": {"a": {"const": "é"}}, "required": ["a"], "additionalProperties": false});
    assert_eq!(serde_json::from_str::<Value>(&text_of(&[body_of(ask(schema), 200)], 0)).unwrap(), json!({"a": "é"}));
    error_of(ask(json!({"type": "colour"})), 400, "schema");
}

#[test]
fn what_we_lack_or_cannot_read_is_refused_by_name() {
    let server = Server::start(&TinyChat::new().path(), "");
    let (chat, text) = (json!({"messages": said("hi")}), json!({"prompt": "hi"}));
    let refused = |path, body: &Value, param: &str| {
        assert_eq!(error_of(server.post(path, body), 400, &format!("`{param}`"))["param"], param);
    };
    let wrong = json!([
        {"tools": 1}, {"tool_choice": "required"}, {"modalities": ["text", "audio"]}, {"echo": 1},
        {"suffix": "end"}, {"best_of": 2}, {"reasoning_effort": 1}, {"mirostat": 2}, {"n": 0}, {"n": 129}, {"stream": "yes"},
        {"temperature": -1}, {"temperature": 1e300}, {"top_p": 1.5}, {"top_k": -2}, {"min_p": 2}, {"repeat_penalty": 0},
        {"max_tokens": 0}, {"max_completion_tokens": -1}, {"presence_penalty": 3}, {"seed": 0.5}, {"logprobs": 21},
        {"top_logprobs": 2}, {"stop": ""}, {"stop": vec!["a"; 17]}, {"stop": "a".repeat(257)}, {"logit_bias": {"a": 1}},
        {"logit_bias": {"1": 101}}, {"logit_bias": {"258": 1}}, {"cache_prompt": false}, {"response_format": "json"},
    ]);
    for change in wrong.as_array().unwrap() {
        let param = change.as_object().unwrap().keys().next().unwrap();
        refused(CHAT, &with(&chat, change.clone()), param);
        refused(TEXT, &with(&text, change.clone()), param);
    }
    for (message, param) in [
        (json!({"role": "function", "content": "4"}), "role"),
        (json!({"role": "user"}), "content"),
        (json!({"role": "assistant", "tool_calls": [{}]}), "tool_calls"),
        (json!({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}), "content[0].type"),
    ] {
        refused(CHAT, &json!({"messages": [message]}), &format!("messages[0].{param}"));
    }
    let large = json!({"type": "json_schema", "json_schema": {"schema": {"const": "a".repeat(1 << 16)}}});
    refused(CHAT, &with(&chat, json!({"response_format": large})), "response_format.json_schema.schema");
    refused(CHAT, &with(&chat, json!({"response_format": {"type": "regex"}})), "response_format.type");
    let bare = json!({"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}});
    error_of(server.post(CHAT, &with(&chat, bare)), 400, "under the key `schema`");
    let tool =
        |key: &str| json!({"max_tokens": 1, "tools": [{"type": "function", "function": {"name": "f", key: {"type": "object"}}}]});
    for key in ["paramters", "input_schema"] {
        refused(CHAT, &with(&chat, tool(key)), &format!("tools[0].function.{key}"));
    }
    server.ask(CHAT, &with(&chat, tool("return")));
    refused(CHAT, &json!({"messages": []}), "messages");
    refused(CHAT, &text, "messages");
    refused(TEXT, &json!({"prompt": [1, "a"]}), "prompt");
    refused(TEXT, &json!({"prompt": ["a", "b"], "n": 65}), "prompt");

    error_of(server.post(TEXT, &json!({"prompt": [[1], [258]], "max_tokens": 500, "stream": true})), 400, "258 is out of range");
    error_of(server.post(TEXT, &json!({"prompt": []})), 400, "`prompt`: the prompt is empty");
    refused(TEXT, &json!({"prompt": [258], "echo": true, "max_tokens": 0}), "prompt");
    for body in ["", "[]", "{\"prompt\": ", &format!("{{\"metadata\": {}", "[".repeat(100_000))] {
        error_of(server.send("POST", TEXT, &[], body), 400, "not a JSON object");
    }
    server.wait_until_idle();
}

#[test]
fn a_prompt_past_the_context_and_a_body_past_the_limit_are_refused() {
    let server = Server::start(&TinyChat::new().path(), "");
    let long = |tokens: usize| json!({"prompt": "a".repeat(tokens), "ignore_eos": true});
    let error = error_of(server.post(TEXT, &long(CONTEXT + 1)), 400, "513 tokens, but the context holds 512");
    assert_eq!(error["code"], "context_length_exceeded");
    // Only a prompt that was not tokenized is measured in bytes or messages.
    assert_eq!(error_of(server.post(TEXT, &long(100_000)), 400, "100000 bytes")["code"], "context_length_exceeded");
    error_of(server.post(CHAT, &json!({"messages": said(&"a".repeat(100_000))})), 400, "100000 bytes");
    error_of(server.post(CHAT, &json!({"messages": vec![&said("")[0]; CONTEXT + 1]})), 400, "513 messages");
    let answer = json!({"role": "assistant", "content": "{}", "parsed": {}});
    server.ask(CHAT, &json!({"messages": [said("a")[0], answer, said("b")[0]], "max_tokens": 1}));
    let reply = server.ask(TEXT, &long(CONTEXT - 3));
    assert_eq!((&reply["choices"][0]["finish_reason"], &reply["usage"]["total_tokens"]), (&json!("length"), &json!(CONTEXT)));

    let padded = |bytes: usize| long(1).to_string() + &" ".repeat(bytes - long(1).to_string().len());
    body_of(server.send("POST", TEXT, &[], padded(4 << 20)), 200);
    error_of(server.send("POST", TEXT, &[], padded((4 << 20) + 1)), 413, "4194304 bytes");
    // In chunks, with no length stated, from a client that reads nothing until it has sent everything.
    let chunked = ureq::SendBody::from_owned_reader(std::io::Cursor::new(padded(32 << 20)));
    error_of(server.send("POST", TEXT, &[], chunked), 413, "4194304 bytes");
}
