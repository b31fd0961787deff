use super::*;
use crate::{
    data::{
        Dataset,
        rows::{CHUNK, MAX_ROW},
    },
    testing::{assert_refused, read_json, reference, seeded},
    text::{Message, Tokenizer, chat::tests::with_template, tests::*},
};
use proptest::prelude::*;
use serde_json::{Value, json};
use std::{path::Path, sync::LazyLock};

const TURNS: &str = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}|{% endfor %}\
    {% if add_generation_prompt %}a:{% endif %}";

fn templated(template: &str) -> Tokenizer {
    with_template(&byte_level_json(), template.into(), None)
}

pub static TURN_TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| templated(TURNS));

fn read_file(path: &Path, reader: &Reader) -> Result<Examples> {
    let Dataset::Examples(examples) = Dataset::read(path, reader)? else { panic!("{} has no records", path.display()) };
    Ok(examples)
}

fn read_within(longest: usize, tokenizer: &Tokenizer, file: &[u8]) -> Result<Examples> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("data.jsonl");
    std::fs::write(&path, file).unwrap();
    read_file(&path, &Reader { longest, ..Reader::new(Some(tokenizer), 1 << 20, &[]) })
}

fn read(tokenizer: &Tokenizer, file: impl ToString) -> Vec<Example> {
    let examples = read_within(usize::MAX, tokenizer, file.to_string().as_bytes()).unwrap();
    examples.pieces(usize::MAX).map(|piece| examples.get(piece)).collect()
}

/// An example with its trained parts in brackets.
pub fn bracketed(tokenizer: &Tokenizer, example: &Example) -> String {
    let mark = |(text, trained)| if trained { format!("[{text}]") } else { text };
    example.runs(tokenizer).unwrap().into_iter().map(mark).collect()
}

fn marked(tokenizer: &Tokenizer, record: Value) -> Vec<String> {
    read(tokenizer, record).iter().map(|example| bracketed(tokenizer, example)).collect()
}

fn chat(turns: &[&str]) -> Value {
    let messages =
        turns.iter().zip(["user", "assistant"].iter().cycle()).map(|(content, role)| json!({"role": role, "content": content}));
    json!({"messages": Vec::from_iter(messages)})
}

#[test]
fn an_answer_follows_its_own_prompt_where_a_finished_chat_is_written_otherwise() {
    let reasoning =
        templated(&TURNS.replace("m.content", "m.content.split('</think>')[-1]").replace("%}a:", "%}a:<think>{{ '\\n' }}"));
    assert_eq!(
        marked(&reasoning, chat(&["x", "<think>\nhm</think>y", "z", "so</think>w"])),
        ["<s>u:x</s>|a:<think>\n[hm</think>y</s>]", "<s>u:x</s>|a:y</s>|u:z</s>|a:<think>\n[so</think>w</s>]"]
    );
    assert_refused(read_within(99, &reasoning, chat(&["x", "y"]).to_string().as_bytes()), &["line 1", "</think>"]);

    // Mistral's put the system message in the last turn, and only if that is the user's.
    let moving = templated(&TURNS.replace("m.content", "('S' if loop.last and m.role == 'user' else ' ') + m.content | trim"));
    assert_eq!(marked(&moving, chat(&["x", "y\n"])), ["<s>u:Sx</s>|a:[ y</s>]"]);

    let unlike = templated(&TURNS.replace("%}a:", "%}b:"));
    assert_refused(
        read_within(99, &unlike, chat(&["x", "y"]).to_string().as_bytes()),
        &["right after the prompt", "ends in \"</s>|b:\"", "has \"</s>|a:y"],
    );
}

#[test]
fn the_loss_falls_on_each_answer_and_its_end_token() {
    let tokenizer = templated(TURNS);
    assert_eq!(marked(&tokenizer, chat(&["x", "y", "z", "", "unanswered"])), ["<s>u:x</s>|a:[y</s>]|u:z</s>|a:[</s>]"]);
    assert_eq!(marked(&tokenizer, json!({"prompt": "x", "completion": "y", "id": 7})), ["<s>u:x</s>|a:[y</s>]"]);

    let mut record = chat(&["x", "y", "z", "w"]);
    let lists = json!({"prompt": record["messages"].as_array().unwrap()[..3], "completion": [record["messages"][3]]});
    record["messages"][1]["weight"] = 0.into();
    record["messages"][2] = json!({"role": "User", "content": [{"type": "text", "text": "z"}], "name": null});
    for record in [record, lists] {
        assert_eq!(marked(&tokenizer, record), ["<s>u:x</s>|a:y</s>|u:z</s>|a:[w</s>]"]);
    }
}

#[test]
fn a_special_token_in_a_message_is_that_token() {
    let [example] = read(&templated(TURNS), chat(&["x<s>", "<s>y"])).try_into().unwrap();
    assert_eq!(example.ids.iter().filter(|&&id| id == 257).count(), 3);
    assert_eq!(example.trained.iter().filter(|&&trained| trained).count(), 3);
}

#[test]
fn a_template_that_rewrites_earlier_turns_gives_each_answer_its_own_example() {
    let forgets = TURNS.replace("m.content", "m.content if loop.last else m.content.split('>')[-1]");
    let expected = ["<s>u:x</s>|a:[why>y</s>]", "<s>u:x</s>|a:y</s>|u:z</s>|a:[how>w</s>]"];
    assert_eq!(marked(&templated(&forgets), chat(&["x", "why>y", "z", "how>w"])), expected);
}

#[test]
fn a_template_with_no_end_token_gets_the_model_s() {
    let tokenizer = templated("{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}a:");
    assert_eq!(marked(&tokenizer, chat(&["x", "y"])), ["u:x a:[y </s>]"]);
}

#[test]
fn a_chat_ends_with_a_token_that_stops_the_model() {
    let (tokenizer, file) = (templated(TURNS), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, chat(&["x", "y", "z", "w"]).to_string()).unwrap();
    for (end_tokens, expected) in [([0, 258].as_slice(), [121, 258, 119, 258].as_slice()), (&[0], &[121, 258, 119, 258, 0])] {
        let examples = read_file(file.path(), &Reader::new(Some(&tokenizer), 259, end_tokens)).unwrap();
        let [piece] = Vec::from_iter(examples.pieces(99)).try_into().unwrap();
        let Example { ids, trained } = examples.get(piece);
        assert_eq!(Vec::from_iter(ids.into_iter().zip(trained).filter_map(|(id, trained)| trained.then_some(id))), expected);
    }
}

#[test]
fn a_base_model_takes_text_and_plain_completions() {
    for file in [byte_level_json(), sentencepiece_json()] {
        let tokenizer = with_template(&file, Value::Null, None);
        let shown = |record| marked(&tokenizer, record)[0].replace("<s> ", "<s>").replace("[ b", "[b");
        assert_eq!(shown(json!({"text": "b\u{2028}a"})), "<s>[b\u{2028}a</s>]");
        assert_eq!(shown(json!({"text": "b</s>"})), "<s>[b</s>]");
        assert_eq!(shown(json!({"prompt": "b ", "completion": "a"})), "<s>b [a</s>]");
        assert_refused(read_within(99, &tokenizer, chat(&["x", "y"]).to_string().as_bytes()), &["line 1", "no chat template"]);
        assert_refused(read_within(99, &tokenizer, br#"{"system": "a", "prompt": "b", "completion": "a"}"#), &["`system`"]);
    }
}

#[test]
fn llama_2_s_format_trains_its_answers() {
    let tokenizer = load(&[("tokenizer.bin", &tokenizer_bin())]).unwrap();
    let [example] = read(&tokenizer, chat(&["b", "a", "b", "a"])).try_into().unwrap();
    let trained = example.ids.iter().zip(&example.trained).filter(|(_, trained)| **trained).map(|(id, _)| *id);
    assert_eq!(Vec::from_iter(trained), [265, 2, 265, 2]);
}

#[test]
fn a_bad_record_is_named_with_its_line_and_cause() {
    let cases = [
        (r#"{"text": "a"#, "not valid JSON"),
        (r#"[{"text": "a"}]"#, "one list of objects"),
        (r#"{"body": "a"}"#, r#"values for ["body"]"#),
        (r#"{"text": 5}"#, "not a string"),
        (r#"{"text": ""}"#, "empty"),
        (r#"{"prompt": "a", "completion": []}"#, "no message of the assistant's"),
        (r#"{"messages": [{"role": "user", "content": "a"}]}"#, "no message of the assistant's"),
        (r#"{"messages": [{"role": "assistant", "content": "a"}]}"#, "answers nothing"),
        (r#"{"messages": [{"role": "judge", "content": "a"}]}"#, "`judge`"),
        (r#"{"messages": [{"role": "user"}]}"#, "message 1: its `content`"),
        (r#"{"messages": [{"role": "assistant", "tool_calls": [{}]}]}"#, "needs the `name`"),
        (r#"{"messages": [{"role": "user", "content": "a", "name": "b"}]}"#, "`name` is not supported"),
        (r#"{"messages": [], "tools": [{}]}"#, "`tools`"),
        (r#"{"messages": [], "completion": "a"}"#, "`completion` would be left out"),
        (r#"{"prompt": "a", "input": "b", "context": "c", "completion": "d"}"#, "`input` and `context` would be left out"),
        (r#"{"prompt": "a", "completion": "b", "label": false}"#, "`label` would be left out"),
        (r#"{"prompt": "a", "response": "b", "text": "a"}"#, "`response` would be left out"),
        (r#"{"source": "le chat", "valid": 1, "text": "the cat"}"#, "`source` and `valid` would be left out"),
        (r#"{"messages": [{"role": "user", "content": "a", "content": "b"}]}"#, "`content` is given twice"),
        (&format!(r#"{{"text": {}}}"#, "[".repeat(200)), "recursion"),
        (&" ".repeat(MAX_ROW + 1), "limit of 16 MiB"),
    ];
    let tokenizer = templated(TURNS);
    for (line, says) in cases {
        let file = format!("{{\"text\": \"fine\"}}\r\n\r\n{line}\n{{\n");
        assert_refused(read_within(19, &tokenizer, file.as_bytes()), &["data.jsonl, line 3", says]);
    }
    assert_refused(read_within(19, &tokenizer, b"\xff\xfe{\0"), &["line 1", "UTF-8"]);
    assert_refused(read_within(19, &tokenizer, b"\n \n"), &["no examples"]);
}

#[test]
fn metadata_and_fields_that_are_empty_or_repeated_lose_nothing() {
    let tokenizer = templated(TURNS);
    let text = json!({"instruction": "x", "input": "", "output": "y\n", "text": "x: y", "URL": "a b", "meta": {"a": 1}});
    assert_eq!(marked(&tokenizer, text), ["<s>[x: y</s>]"]);
    let record =
        json!({"prompt": "x", "prompt_id": 7, "source": "my-set", "tools": [], "messages": chat(&["x", "y"])["messages"]});
    assert_eq!(marked(&tokenizer, record), ["<s>u:x</s>|a:[y</s>]"]);
}

#[test]
fn a_file_of_several_chunks_keeps_its_order_and_its_line_numbers() {
    let (tokenizer, texts) = (templated(TURNS), ["a", "b", "c"]);
    let file = texts.map(|text| format!("{{\"text\": \"{text}\", \"meta\": \"{}\"}}\n", " ".repeat(CHUNK / 2))).concat();
    assert_eq!(Vec::from_iter(read(&tokenizer, &file).iter().map(|example| example.ids[1])), [97, 98, 99]);
    assert_refused(read_within(99, &tokenizer, (file + "{").as_bytes()), &["line 4", "one whole object on each line"]);
}

#[test]
fn a_held_clock_gives_the_same_tokens_on_another_day() {
    let mut tokenizer = templated(&format!("{{{{ strftime_now('%Y') }}}}{TURNS}"));
    let now = tokenizer.hold_clock(None).unwrap().unwrap();
    tokenizer.hold_clock(Some(&format!("1999{}", &now[4..]))).unwrap();
    assert_eq!(marked(&tokenizer, chat(&["x", "y"])), ["1999<s>u:x</s>|a:[y</s>]"]);
    assert_eq!(templated(TURNS).hold_clock(None).unwrap(), None);
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_file_reads_the_same_however_it_was_saved(
        texts in prop::collection::vec("[ab \n\r\u{2028}é]{1,9}", 1..5), mark in "\u{feff}?", between in "( ?\r?\n){1,3}|\r", last in "\r?",
    ) {
        let (tokenizer, lines) = (templated(TURNS), Vec::from_iter(texts.iter().map(|text| json!({"text": text}).to_string())));
        let expected = texts.iter().map(|text| Example::of_text(&[tokenizer.encode_prompt(text).unwrap(), vec![258]].concat()));
        prop_assert_eq!(read(&tokenizer, format!("{mark}{}{last}", lines.join(&(between + &mark)))), Vec::from_iter(expected));
    }

    #[test]
    fn each_answer_follows_the_tokens_that_ask_for_it_at_inference(turns in prop::collection::vec("[ab \n]{0,4}", 2..7), pieces: bool) {
        let tokenizer = with_template(&if pieces { sentencepiece_json() } else { byte_level_json() }, TURNS.replace(':', ": ").into(), None);
        let record = chat(&Vec::from_iter(turns.iter().map(String::as_str)));
        let messages: Vec<Message> = serde_json::from_value(record["messages"].clone()).unwrap();
        let examples = read(&tokenizer, record);
        let prompts = examples.iter().flat_map(|Example { ids, trained }| {
            (1..ids.len()).filter(|&at| trained[at] && !trained[at - 1]).map(|at| ids[..at].to_vec())
        });
        let asked = (1..turns.len()).step_by(2).map(|at| tokenizer.encode_chat(&messages[..at]).unwrap());
        prop_assert_eq!(Vec::from_iter(prompts), Vec::from_iter(asked));
    }

    #[test]
    fn the_pieces_of_a_long_text_train_each_token_once(text in "[a-z]{1,40}", seq in 1..9usize) {
        let examples = read_within(1, &templated(TURNS), json!({"text": text}).to_string().as_bytes()).unwrap();
        let pieces = Vec::from_iter(examples.pieces(seq));
        prop_assert!(pieces.iter().all(|piece| (2..=seq + 1).contains(&piece.len())));
        prop_assert_eq!(examples.count_trained(&pieces), text.len() + 1);
        let targets = pieces.into_iter().flat_map(|piece| examples.get(piece).ids.split_off(1));
        prop_assert!(targets.eq(text.bytes().map(u32::from).chain([258])));
    }
}

#[test]
#[ignore = "needs the reference data"]
fn smollm2_s_masks_are_those_of_transformers() {
    let tokenizer = Tokenizer::load("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let found = read(&tokenizer, std::fs::read_to_string(reference("smollm2/chat.jsonl")).unwrap());
    let expected = read_json(&reference("smollm2/chat_loss.json"));
    let expected = expected["examples"].as_array().unwrap().iter().map(|example| {
        let (mut ids, mut mask) = (ids_of(&example["ids"]), ids_of(&example["mask"]));
        // The newline after the last end token neither is trained nor comes before anything that is.
        assert_eq!((ids.pop(), mask.pop()), (Some(198), Some(0)));
        Example { ids, trained: mask.iter().map(|&mark| mark == 1).collect() }
    });
    assert_eq!(found, Vec::from_iter(expected));
}
