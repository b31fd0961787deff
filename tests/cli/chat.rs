//! `shadelm chat` with piped input. `scripts/check-server` tries it on a terminal.

use super::{
    serve::{Server, client::CHAT},
    tiny_chat::{END_OF_TURN, TinyChat},
    *,
};
use serde_json::json;
use shadelm::{Engine, Math, Message, Options};

fn chat(model: &TinyChat, flags: &str, input: &str) -> Command {
    let mut command = shadelm(&format!("chat --device cpu --math exact {flags}"), &[&model.path()]);
    command.write_stdin(input);
    command
}

fn answers(command: &mut Command) -> Vec<Value> {
    stdout(command.arg("--json").assert()).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The greedy answer of an engine that has seen nothing else.
fn alone(model: &TinyChat, messages: &[Message], tokens: usize) -> String {
    let options = Options { device: "cpu".parse().unwrap(), math: Math::Exact, ..Options::default() };
    let mut engine = Engine::load(&model.path(), &options).unwrap();
    let mut request = engine.chat_request(messages).unwrap();
    (request.sampling, request.max_tokens) = (shadelm::Sampling::GREEDY, Some(tokens));
    engine.generate(request).unwrap().map(|output| output.unwrap().text).collect()
}

fn said(answer: &Value) -> Message {
    Message::assistant(answer["text"].as_str().unwrap())
}

#[test]
fn each_answer_sees_the_chat_so_far_and_finds_it_in_the_cache() {
    let model = TinyChat::new();
    let found = answers(&mut chat(&model, "-t 0 -n 10 -y Be-brief -i one", "\u{feff}two\r\n\r\n/clear\nthree\n/exit\nfour"));
    let [first, second, third] = &found[..] else { panic!("{found:?}") };
    let system = Message::system("Be-brief");
    assert_eq!(first["text"], model.run("--chat -t 0 -n 10 -y Be-brief -i one", &[])["text"]);
    assert_eq!(second["text"], alone(&model, &[system.clone(), Message::user("one"), said(first), Message::user("two")], 10));
    assert_eq!(third["text"], alone(&model, &[system, Message::user("three")], 10));
    assert!(second["cached_tokens"].as_u64().unwrap() + 16 > first["prompt_tokens"].as_u64().unwrap(), "{found:?}");
}

#[test]
fn a_conversation_is_the_same_ids_in_every_command() {
    let (model, mut random) = (TinyChat::new(), fastrand::Rng::with_seed(1));
    let [folder, gguf, data] = ["", ".gguf", ".jsonl"].map(|ending| model.path() + ending);
    shadelm("convert", &[&folder, &gguf]).assert().success();
    let server = Server::start(&folder, "");
    let mut text = || String::from_iter((0..5).map(|_| random.choice(["a", " ", "\n", "é", "<|im_", "{{", "\""]).unwrap())) + "?";
    for has_system in [false, true, false, true] {
        let (system, question) = (has_system.then(&mut text), text());
        let mut messages = Vec::from_iter(system.iter().map(Message::system).chain([Message::user(&question)]));
        let flags = Vec::from_iter(system.iter().flat_map(|system| ["-y", system]).chain(["-i", &question]));
        let ask = |command: &str, model: &str| {
            json(&format!("{command} --device cpu --math exact -t 0 -n 8"), &[&flags[..], &[model]].concat())
        };
        let (run, chat) = (ask("run --chat", &folder), ask("chat", &folder));
        let prompt = numbers(&run["prompt_ids"]);
        assert_eq!(ask("run --chat", &gguf)["prompt_ids"], run["prompt_ids"]);
        assert_eq!((&chat["prompt_tokens"], &chat["text"]), (&prompt.len().into(), &run["text"]));

        let reply = server.ask(CHAT, &json!({"messages": messages, "temperature": 0, "max_tokens": 8}));
        assert_eq!(
            (&reply["usage"]["prompt_tokens"], &reply["choices"][0]["message"]["content"]),
            (&prompt.len().into(), &run["text"])
        );

        // `train`, `eval` and `tokenize` share one reader.
        messages.push(Message::assistant("b"));
        fs::write(&data, json!({"messages": messages}).to_string()).unwrap();
        assert_eq!(
            numbers(&json("tokenize --data", &[&data, &folder])["ids"]),
            [prompt, vec![10.0, 98.0, END_OF_TURN.into()]].concat()
        );
    }
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_says_so() {
    let model = TinyChat::new();
    let questions = Vec::from_iter((0..9).map(|index| format!("question {index}")));
    let command = || chat(&model, "-t 0 -n 3 -y Be-brief --context 224", &questions.join("\n"));
    assert_fails(&mut command(), 0, &["the context is full: dropped the"]);
    let (mut messages, mut dropped) = (vec![Message::system("Be-brief")], 0);
    for (question, answer) in questions.iter().zip(answers(&mut command())) {
        let turns = answer["dropped_turns"].as_u64().unwrap() as usize;
        messages.drain(1..1 + 2 * turns);
        messages.push(Message::user(question));
        assert_eq!(answer["text"], alone(&model, &messages, 3));
        assert!(turns == 0 || messages.len() > 2, "the latest turn fits, so it should stay");
        messages.push(said(&answer));
        dropped += turns;
    }
    assert_eq!(dropped + messages.len() / 2, questions.len());
    assert_fails(&mut chat(&model, "--context 32", &"a".repeat(40)), 1, &["the context holds 32"]);
}

#[test]
fn the_model_s_text_cannot_control_the_terminal() {
    let model = TinyChat::new();
    let command = || chat(&model, "-t 50 -p 1 -s 1 -n 100 -i hi", "");
    let is_code = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    let (text, shown) = (said(&answers(&mut command())[0]).content, stdout(command().assert()));
    assert!(text.contains(is_code) && !shown.contains(is_code));
    assert_eq!(shown.replace('\u{fffd}', ""), text.replace(is_code, "").replace('\u{fffd}', "") + "\n");
}

#[test]
fn an_answer_ends_with_its_turn_even_if_the_config_names_another_end_token() {
    let model = TinyChat::new();
    let answer =
        |model: &str, seed: u32| json(&format!("run --device cpu --math exact --chat -t 50 -p 1 -s {seed} -i hi"), &[model]);
    let (seed, expected) =
        (1..20).map(|seed| (seed, answer(&model.path(), seed))).find(|(_, run)| run["finish"] == "stop").unwrap();
    assert_eq!(numbers(&expected["ids"]).last(), Some(&END_OF_TURN.into()));
    for name in ["config.json", "generation_config.json"] {
        let (path, mut settings) = (format!("{}/{name}", model.path()), read_json(format!("{}/{name}", model.path())));
        settings["eos_token_id"] = Value::Null;
        fs::write(path, settings.to_string()).unwrap();
    }
    let gguf = format!("{}.gguf", model.path());
    shadelm("convert", &[&model.path(), &gguf]).assert().success();
    assert!([model.path(), gguf].iter().all(|model| answer(model, seed)["ids"] == expected["ids"]));
}

#[test]
fn an_adapter_keeps_the_template_that_it_was_trained_with() {
    let model = TinyChat::new();
    let [base, tokenizer, data, adapter, merged] = ["", "-z", ".txt", "-lora", ".gguf"].map(|ending| model.path() + ending);
    shadelm("convert", &[&base, &tokenizer]).assert().success();
    fs::write(format!("{tokenizer}/chat_template.jinja"), "{{ messages[0].content }}?").unwrap();
    fs::write(&data, "Some words to take one step on.").unwrap();
    let train = "train --device cpu --lora 1 --seq 4 --batch 1 --steps 1 --val-every 0";
    shadelm(train, &[&base, "-z", &tokenizer, "--data", &data, "--out", &adapter]).assert().success();
    shadelm("convert", &[&base, &merged, "--adapter", &adapter]).assert().success();
    let prompt = |model: &[&str]| ids(&json("run --device cpu --chat -n 1 -i hi", model)["prompt_ids"]);
    assert_eq!([prompt(&[&base, "--adapter", &adapter]), prompt(&[&merged])], ["104,105,63"; 2]);
    assert_eq!(prompt(&[&base, "--adapter", &adapter, "-z", &base]), prompt(&[&base]));

    fs::copy(format!("{adapter}/adapter_config.json"), format!("{base}/adapter_config.json")).unwrap();
    assert_fails(&mut shadelm("run -i hi", &[&base]), 1, &["both a model and an adapter", "--adapter"]);
}

#[test]
fn a_base_model_gets_a_hint() {
    let model = TinyChat::new();
    fs::remove_file(format!("{}/tokenizer_config.json", model.path())).unwrap();
    assert_fails(&mut chat(&model, "", "hello"), 1, &["no chat template", "shadelm run", "SmolLM2"]);
}

#[test]
fn a_prompt_in_the_wrong_place_gets_a_hint() {
    for command in ["run", "chat"] {
        for words in [&["some text"][..], &["some", "text"], &["-p", "some text"]] {
            assert_fails(&mut shadelm(&format!("{command} shape:stories260k"), words), 2, &["a prompt goes after -i"]);
        }
    }
}

#[test]
fn reasoning_is_kept_apart_from_the_text_and_can_be_turned_off() {
    let model = TinyChat::new();
    let template = "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }}{% endfor %}\
        <think>{{ '</think>' if enable_thinking is false }}";
    fs::write(format!("{}/chat_template.jinja", model.path()), template).unwrap();
    let plain = |prompt: &str| model.run("-t 0 -n 6 -i", &[prompt])["text"].as_str().unwrap().trim().to_owned();
    let (thought, text) = (plain("|Q<think>"), plain("|Q<think></think>"));
    assert!(!thought.is_empty() && !text.is_empty());
    for command in ["run --chat", "chat"] {
        let command = format!("{command} --device cpu --math exact -t 0 -n 6 -i Q");
        for (flag, expected) in [("", [&*thought, ""]), ("--think on", [&thought, ""]), ("--think off", ["", &text])] {
            let answer = json(&format!("{command} {flag}"), &[&model.path()]);
            assert_eq!(["reasoning", "text"].map(|key| answer[key].as_str().unwrap().trim()), expected, "{command} {flag}");
        }
        assert_eq!(stdout(shadelm(&command, &[&model.path()]).assert()), "\n");
    }
    assert_fails(&mut shadelm("run --think on -i Q", &[&model.path()]), 2, &["--chat"]);
}
