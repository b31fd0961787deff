//! `shadelm chat` with piped input. `scripts/check-server` tries it on a terminal.

use super::{tiny_chat::TinyChat, *};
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
