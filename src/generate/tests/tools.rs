//! Random logits, and scripted ones, write tool calls in every family's syntax.

use super::*;
use crate::{
    ChatOptions, Finish, Message, Sampling, ToolChoice,
    generate::{Grammar, Schemas, request_state::RequestState, sequence::PickOwner},
    graph::Choice,
    model::{Checkpoint, Config, build},
    testing::fixture,
    text::{
        Tokenizer,
        chat::{
            AnswerParser, Delta,
            parser_tests::{FAMILIES, Family, joined, parse, tools},
        },
        tests::byte_level_json,
    },
};
use serde_json::{Value, json};

const VOCAB: usize = 288;
const END: u32 = 258;
/// Tokens from id 260 on, with which random text soon opens and closes things. The last two overshoot a mark.
const MARKS: [&str; 12] = [
    "<|\"|>",
    "\n</parameter>\n",
    "<|end|>",
    "<channel|>",
    "[/THINK]",
    "\"}",
    "',",
    "<think>",
    "</think>",
    "<tool_call>",
    "<tool_call>!",
    "</think>!",
];

fn tokenizer(family: &Family) -> Tokenizer {
    let mut file: Value = serde_json::from_slice(&byte_level_json()).unwrap();
    let model = file["added_tokens"][1].clone();
    for (text, id) in MARKS.iter().zip(260..) {
        let mut token = model.clone();
        (token["id"], token["content"], token["special"]) = (id.into(), (*text).into(), (id == 260).into());
        file["added_tokens"].as_array_mut().unwrap().push(token);
    }
    family.tokenizer(file.to_string().as_bytes())
}

fn writer(device: &Device, family: &Family, shortcuts: bool) -> Engine {
    writer_of(&bigrams(Tensor::random(VOCAB, VOCAB, -1.0..1.0, 2)), device, family, shortcuts)
}

fn writer_of(graph: &Graph, device: &Device, family: &Family, shortcuts: bool) -> Engine {
    let policy = policy(8, shortcuts);
    let backend = device.load(graph, &policy.settings(graph, Math::Exact, 64, 512)).unwrap();
    let generation = Generation { end_tokens: vec![END], ..Generation::default() };
    Engine::new(backend, graph, 512, Some(tokenizer(family)), generation).with_policy(policy)
}

/// A request whose prompt is one token, as a bigram model needs no more.
fn request(engine: &Engine, options: &ChatOptions, seed: u64) -> Request {
    let closers = "\"'}])".bytes().map(u32::from).chain([END]).chain(260..260 + MARKS.len() as u32);
    let (logit_bias, sampling) = (closers.map(|id| (id, 3.0)).collect(), Sampling { temperature: 1.0, ..Sampling::GREEDY });
    Request { prompt: vec![65], logit_bias, sampling, seed, ..engine.chat_request_with(&[Message::user("Q")], options).unwrap() }
}

fn answer(outputs: &[Output]) -> Value {
    joined(outputs.iter().cloned().map(|Output { reasoning, text, tool_calls, .. }| Delta { reasoning, text, tool_calls }))
}

fn offering(tools: Value, tool_choice: ToolChoice) -> ChatOptions {
    ChatOptions { tools: serde_json::from_value(tools).unwrap(), tool_choice, ..ChatOptions::default() }
}

fn booking(tool_choice: ToolChoice) -> ChatOptions {
    let guest = json!({
        "type": "object", "required": ["name"],
        "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 1, "maximum": 99}},
    });
    let properties = json!({
        "room": {"enum": ["it's", "b", 7]}, "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "day": {"type": "string", "format": "date"}, "note": {"type": ["string", "null"]}, "paid": {"type": "boolean"},
        "guests": {"type": "array", "items": {"$ref": "#/$defs/guest"}, "minItems": 1, "maxItems": 2},
    });
    let parameters = json!({"properties": properties, "required": ["room", "guests"], "$defs": {"guest": guest}});
    offering(
        json!([{"function": {"name": "book", "parameters": parameters, "strict": true}}, {"function": {"name": "booked"}}]),
        tool_choice,
    )
}

#[track_caller]
fn assert_fits_booking(call: &Value) {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let guest = |guest: &Value| {
        text(&guest["name"]).chars().count() <= 6 && guest.get("age").is_none_or(|age| (1..=99).contains(&age.as_i64().unwrap()))
    };
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "room" => [json!("it's"), json!("b"), json!(7)].contains(value),
        "code" => text(value).len() == 2 && text(value).chars().all(|letter| ('A'..='C').contains(&letter)),
        "day" => text(value).len() == 10 && text(value).split('-').all(|part| part.parse::<u16>().is_ok()),
        "note" => value.is_string() || value.is_null(),
        "paid" => value.is_boolean(),
        "guests" => value.as_array().is_some_and(|guests| (1..=2).contains(&guests.len()) && guests.iter().all(guest)),
        _ => false,
    };
    let is_booking = call[0] == "book" && call[1].get("room").and(call[1].get("guests")).is_some();
    assert!(*call == json!(["booked", {}]) || is_booking && call[1].as_object().unwrap().iter().all(fits), "{call}");
}

#[test]
fn two_hundred_required_calls_fit_their_schemas_in_every_syntax() {
    for family in &FAMILIES {
        let (mut engine, mut bookings) = (writer(&DEVICES[0], family, true), 0);
        let requests = Vec::from_iter((1..=25).map(|seed| request(&engine, &booking(ToolChoice::Required), seed)));
        for outputs in run(&mut engine, &requests) {
            let (answer, ids) = (answer(&outputs), Vec::from_iter(tokens(&outputs).into_iter().filter(|&id| id != END)));
            let written = engine.tokenizer().unwrap().decode(&ids).unwrap();
            assert_eq!(answer, parse(requests[0].answer_format.as_ref().unwrap(), false, [&*written]));
            let calls = answer[2].as_array().unwrap();
            match outputs.last().unwrap().finish.unwrap() {
                Finish::Length => assert_eq!(outputs.len(), 511),
                finish => {
                    assert!(finish == Finish::ToolCalls && answer[1] == "" && !calls.is_empty(), "{written}");
                    calls.iter().for_each(assert_fits_booking);
                    bookings += calls.iter().filter(|call| call[0] == "book").count();
                }
            }
        }
        assert!(bookings >= 3, "{bookings} in the syntax of {}", family.answer);
    }
}

/// Feeds a text byte by byte as if it were sampled. Returns the answer, and the part of the text that had no mask.
fn replay(family: &Family, options: &ChatOptions, schema: Option<Value>, text: &str) -> (Value, String) {
    let tokenizer = family.tokenizer(&byte_level_json());
    let messages = [Message::user("Q")];
    let format = tokenizer.answer_format(&messages, options, &tokenizer.encode_chat_with(&messages, options).unwrap()).unwrap();
    let parser = Some(AnswerParser::new(format.clone(), schema.is_some()));
    let guide = Schemas::new(&tokenizer, VOCAB, &[END]).unwrap().compile(&Grammar { schema, format: Some(format) }, || true);
    let mut state = RequestState { ends_at_eos: true, stream: Some(tokenizer.stream(&[])), parser, ..RequestState::ids(999) };
    state.set_grammar(guide.unwrap()).unwrap();
    let (mut outputs, mut free) = (Vec::<Output>::new(), Vec::new());
    for token in text.bytes().map(u32::from).chain([END]) {
        match &state.mask {
            _ if token == END && outputs.last().unwrap().finish.is_some() => break,
            Some(mask) => assert!(mask[token as usize / 32] >> (token % 32) & 1 == 1, "{:?}", &text[outputs.len()..]),
            None => free.push(token as u8),
        }
        let owner = PickOwner { request: RequestId(0), position: 0, cached: 0 };
        outputs.push(state.process_token(owner, Choice { token, logprob: 0.0 }, &[], &[END]).unwrap().unwrap());
    }
    (answer(&outputs), String::from_utf8(free).unwrap())
}

#[test]
fn a_family_s_own_way_to_call_is_allowed_and_nothing_before_it_is_masked() {
    for family in &FAMILIES {
        let (answer, free) = replay(family, &tools(), None, family.answer);
        assert_eq!(answer, family.expected());
        assert!(family.answer.starts_with(&free) && !free.contains('🦀') && free.contains(answer[1].as_str().unwrap()), "{free}");
    }
}

#[test]
fn a_schema_binds_only_what_follows_the_reasoning() {
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]});
    for (family, before, free) in [
        (0, "<think>\nHm {\n</think>\n\n", "\nHm {\n</think>"),
        (0, "", ""),
        (1, "Hm {</think>", "Hm {</think>"),
        (5, "<|channel|>analysis<|message|>Hm {<|end|><|start|>assistant<|channel|>final<|message|>", "Hm {<|end|>"),
        (7, "", ""),
    ] {
        for options in [ChatOptions::default(), tools()] {
            let found = replay(&FAMILIES[family], &options, Some(schema.clone()), &format!("{before}{{\"a\": 1}}"));
            assert_eq!(found, (json!([if free.is_empty() { "" } else { "Hm {" }, "{\"a\": 1}", []]), free.into()));
        }
    }
}

/// A GPU has steps in flight when a call opens, and a draft runs ahead too. Some tokens here overshoot the mark.
#[test]
fn a_call_that_opens_in_free_text_is_the_same_however_far_the_device_ran_ahead() {
    let options = ChatOptions { parallel_tool_calls: Some(false), ..booking(ToolChoice::Auto) };
    let answers = [(0, false), (0, true), (1, true)].map(|(device, shortcuts)| {
        let mut engine = writer(&DEVICES[device], &FAMILIES[0], shortcuts);
        let requests = Vec::from_iter((1..=16).map(|seed| {
            let schema = (seed % 2 == 0).then(|| json!({"enum": ["yes"]}));
            Request { schema, max_tokens: Some(if device == 0 { 150 } else { 40 }), ..request(&engine, &options, seed) }
        }));
        run(&mut engine, &requests)
    });
    let (mut calls, mut thoughts) = (0, 0);
    for (index, outputs) in answers[0].iter().enumerate() {
        assert_eq!(tokens(outputs), tokens(&answers[1][index]));
        assert_eq!(tokens(&outputs[..outputs.len().min(40)]), tokens(&answers[2][index]));
        let answer = answer(outputs);
        match outputs.last().unwrap().finish.unwrap() {
            Finish::ToolCalls => {
                assert_eq!(answer[2].as_array().unwrap().len(), 1);
                assert_fits_booking(&answer[2][0]);
                calls += 1;
            }
            Finish::Stop => assert!(index % 2 == 0 || answer[1] == "\"yes\"", "{answer}"),
            Finish::Length => {}
        }
        thoughts += usize::from(answer[0] != "");
    }
    assert!(calls >= 3 && thoughts >= 3, "{calls} calls and {thoughts} thoughts");
}

#[test]
fn a_call_that_opens_does_not_run_the_prompt_again() {
    let mut engine = writer(&DEVICES[1], &FAMILIES[0], false);
    let request = request(&engine, &booking(ToolChoice::Auto), 1);
    let request = Request { prompt: vec![65; 7 * 64], logit_bias: vec![(269, 50.0)], max_tokens: Some(3), ..request };
    assert_eq!(run(&mut engine, &[request])[0][0].token, 269);
    assert!(engine.steps() <= 7 + 4, "{} steps", engine.steps());
}

/// Scoring never rewinds, so it is the reference. The prompts end all around the end of a page.
#[test]
fn a_sequence_that_goes_back_for_a_call_keeps_its_pages_and_its_state_right() {
    for (name, devices) in [("hf-llama3", &DEVICES[..]), ("hf-lfm3", &DEVICES[..1])] {
        let widen = |config: Config| Config::from_json(&config.to_json()?.with(Some(json!({"vocab_size": VOCAB}).into())));
        let graph = build(&Checkpoint::initial_with(fixture(name).to_str().unwrap(), 1, widen).unwrap()).unwrap();
        let mut scorer = writer_of(&graph, &DEVICES[0], &FAMILIES[0], false);
        for (device, shortcuts) in devices.iter().flat_map(|device| [(device, false), (device, true)]) {
            let mut engine = writer_of(&graph, device, &FAMILIES[0], shortcuts);
            // The first opens a call, and the second overshoots the mark and is sampled again.
            let requests = Vec::from_iter([269, 270].into_iter().flat_map(|mark| (30..34).map(move |end| (mark, end))).map(
                |(mark, end)| {
                    let request = request(&engine, &booking(ToolChoice::Auto), end.into());
                    Request { prompt: (0..end).collect(), logit_bias: vec![(mark, 6.0)], max_tokens: Some(8), ..request }
                },
            ));
            for (outputs, request) in run(&mut engine, &requests).iter().zip(&requests) {
                scorer.add_scoring([request.prompt.clone(), tokens(outputs)].concat()).unwrap();
                let scores = Vec::from_iter(std::iter::from_fn(|| scorer.next_output().unwrap()));
                for (output, score) in outputs.iter().zip(&scores[request.prompt.len() - 1..]) {
                    assert!((output.logprob - score.logprob).abs() < 1e-4, "{name} on {}", engine.device());
                    assert!(output.token != 270 && output.cached < request.prompt.len());
                }
            }
        }
    }
}

#[test]
fn tool_choice_can_name_a_call_or_forbid_one() {
    let mut engine = writer(&DEVICES[0], &FAMILIES[0], true);
    let [named, forbidden] = [ToolChoice::Function("booked".into()), ToolChoice::None].map(|choice| {
        let mut request = request(&engine, &booking(choice), 1);
        (request.logit_bias, request.max_tokens) = (vec![(269, 9.0)], Some(60));
        run(&mut engine, &[request]).remove(0)
    });
    assert_eq!(answer(&named), json!(["", "", [["booked", {}]]]));
    assert!(answer(&forbidden)[2] == json!([]) && !tokens(&forbidden).contains(&269));
    let chat = |options| engine.chat_request_with(&[Message::user("Q")], &options);
    assert_refused(chat(booking(ToolChoice::Function("b".into()))), &["`b`", "not among the tools"]);
    assert_refused(chat(offering(json!([]), ToolChoice::Required)), &["no tools"]);
    assert_refused(chat(offering(json!([{"name": "a b"}]), ToolChoice::Auto)), &["\"a b\"", "ASCII"]);
    assert_refused(chat(offering(json!([{"name": "a"}, {"name": "a"}]), ToolChoice::Auto)), &["two tools", "`a`"]);
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_refused_only_in_a_strict_tool() {
    for family in &FAMILIES[..4] {
        let mut engine = writer(&DEVICES[0], family, true);
        let mut add = |schema: &Value, strict: bool| {
            let defs = json!({"c": {"anyOf": [{"$ref": "#/$defs/c"}, {"type": "null"}]}});
            let parameters = json!({"properties": {"a": schema}, "required": ["a"], "$defs": defs});
            let tools = json!([{"name": "good"}, {"name": "odd", "parameters": parameters, "strict": strict}]);
            engine.add(request(&engine, &offering(tools, ToolChoice::Auto), 1))
        };
        for schema in [
            json!({"type": "string", "pattern": "^(?!a)"}),
            json!({"type": "string", "format": "colour"}),
            json!({"type": "array", "uniqueItems": true}),
            json!({"type": "integer", "min": 1}),
            json!({"type": "float"}),
            json!({"type": "object", "required": "b"}),
            json!({"$ref": "#/$defs/b"}),
        ] {
            add(&schema, false).unwrap();
            assert_refused(add(&schema, true), &["the tool `odd` cannot be used"]);
        }
        add(&json!({"$ref": "#/$defs/c"}), true).unwrap();
    }
}
