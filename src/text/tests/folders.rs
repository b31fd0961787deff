//! Folders whose files leave out a fact or contradict each other. `scripts/tokenizer_cases.py` has the ids from `transformers`.

use super::*;
use crate::model::Conversion;

/// The cases that give other ids as a GGUF file, in shadelm or in llama.cpp.
const NOT_IN_GGUF: [&str; 3] = ["a template with another named token", "Llama's class", "Llama's default tokens"];

static CASES: LazyLock<Value> = LazyLock::new(|| read_json(&fixture("tokenizers/cases.json")));

fn write(folder: &Path, name: &str, content: &Value) {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content.as_str().map_or_else(|| content.to_string(), String::from)).unwrap();
}

/// A folder with a tiny model's config, and the tokenizer's files of the case with this name.
fn folder_of(name: &str) -> TempDir {
    let (folder, case) =
        (TempDir::new().unwrap(), CASES["cases"].as_array().unwrap().iter().find(|case| case["name"] == name).unwrap());
    let mut files = case["files"].clone();
    let mut tokenizer = CASES["bases"][case["base"].as_str().unwrap()].as_object().unwrap().clone();
    tokenizer.extend(files["tokenizer.json"].as_object().unwrap().clone());
    (files["tokenizer.json"], files["config.json"]) = (tokenizer.into(), tiny_config(270));
    files.as_object().unwrap().iter().for_each(|(name, content)| write(folder.path(), name, content));
    folder
}

fn model_in(folder: &Path) -> Checkpoint {
    Checkpoint::initial(folder.to_str().unwrap(), 1).unwrap()
}

fn convert(model: &Checkpoint, out: &Path) -> Result<Checkpoint> {
    model.convert(out, &Conversion::default())?;
    Checkpoint::open(out.to_str().unwrap())
}

fn tokenizer_of(model: &Checkpoint) -> Tokenizer {
    Tokenizer::open(model, None).unwrap().unwrap()
}

#[test]
fn every_folder_gives_the_ids_of_transformers_before_and_after_conversion() {
    let texts: Vec<String> = serde_json::from_value(CASES["texts"].clone()).unwrap();
    let messages: Vec<Message> = serde_json::from_value(CASES["messages"].clone()).unwrap();
    for case in CASES["cases"].as_array().unwrap() {
        let name = case["name"].as_str().unwrap();
        let folder = folder_of(name);
        let model = model_in(folder.path());
        let mut copies = vec![convert(&model, &folder.path().join("copy")).unwrap()];
        match convert(&model, &folder.path().join("a.gguf")) {
            // GGUF has no key for a space before byte-level text, so there is no tokenizer to write.
            refused if name == "add_prefix_space, by class" => assert_refused(refused, &["pre_tokenizer"]),
            refused if NOT_IN_GGUF.contains(&name) => {
                assert_refused(refused, &["`Conversion::allow_tokenizer_change`"]);
                let (out, conversion) =
                    (folder.path().join("a.gguf"), Conversion { allow_tokenizer_change: true, ..Conversion::default() });
                model.convert(&out, &conversion).unwrap();
                // Only llama.cpp reads these with other ids.
                copies.extend(name.starts_with("Llama's").then(|| Checkpoint::open(out.to_str().unwrap()).unwrap()));
            }
            gguf => copies.extend([convert(gguf.as_ref().unwrap(), &folder.path().join("back")).unwrap(), gguf.unwrap()]),
        }
        for model in copies.iter().chain([&model]) {
            let tokenizer = tokenizer_of(model);
            let prompts = Vec::from_iter(texts.iter().map(|text| tokenizer.encode_prompt(text).unwrap()));
            let found = json!([prompts, tokenizer.encode_chat(&messages).unwrap(), tokenizer.eos]);
            assert_eq!(found, json!([case["prompts"], case["chat"], case["eos"]]), "{name}, as {}", model.name);
        }
    }
}

#[test]
fn a_setting_that_we_lack_is_refused_by_name() {
    for (key, value) in [("split_special_tokens", json!(true)), ("fast_tokenizer_files", json!(["tokenizer.4.0.json"]))] {
        let folder = folder_of("all files agree");
        write(folder.path(), "tokenizer_config.json", &json!({key: value}));
        assert_refused(Tokenizer::open(&model_in(folder.path()), None), &["tokenizer_config.json", key]);
    }
}

#[test]
fn a_vocabulary_that_we_do_not_read_is_named() {
    let folder = TempDir::new().unwrap();
    write(folder.path(), "tokenizer.model", &json!("pieces"));
    assert_refused(Tokenizer::load(folder.path().to_str().unwrap()), &["tokenizer.model", "save_pretrained"]);
}

#[test]
fn the_tokenizer_s_eos_and_the_tokens_that_llama_cpp_knows_end_a_text() {
    let folder = folder_of("stale EOS in the config");
    write(folder.path(), "added_tokens.json", &json!({"<|im_end|>": 265, "<|file_sep|>": 266, "<|eot_id|>": 267}));
    let model = model_in(folder.path());
    for model in [&model, &convert(&model, &folder.path().join("a.gguf")).unwrap()] {
        let (tokenizer, stated) = (tokenizer_of(model), Generation { end_tokens: vec![9], ..Generation::default() });
        // `<end>` is EOS, and `</s>` is known by its text. A model of 267 tokens lacks `<|eot_id|>`.
        assert_eq!(tokenizer.with_end_tokens(stated, 267).end_tokens, [9, 4, 2, 265, 266]);
        assert!(!tokenizer.encode_chat(&[Message::user("<|im_end|>")]).unwrap().contains(&265));
    }
}

#[test]
fn llama2c_s_own_file_gives_way_to_files_that_were_changed_after_it() {
    let source = TempDir::new().unwrap();
    write(source.path(), "config.json", &tiny_config(270));
    fs::write(source.path().join("tokenizer.bin"), tokenizer_bin()).unwrap();
    let (folder, chat) = (source.path().join("folder"), [Message::user("a")]);
    assert!(tokenizer_of(&convert(&model_in(source.path()), &folder).unwrap()).is_llama2c());
    for folder in [&folder, source.path()] {
        write(folder, "chat_template.jinja", &json!("{{ messages[0].content + eos_token }}"));
        assert_eq!(tokenizer_of(&model_in(folder)).encode_chat(&chat).unwrap(), [265, 2]);
    }
}

#[test]
fn an_adapter_s_files_lie_over_its_model_s() {
    let (base, own) = (folder_of("all files agree"), folder_of("a template only in its file"));
    let model = model_in(base.path());
    let gguf = convert(&model, &base.path().join("a.gguf")).unwrap();
    let assert_chat = |expected: &str| {
        for model in [&model, &gguf] {
            let source = TokenizerSource::of_adapter(own.path(), model.tokenizer.as_ref()).unwrap();
            let (adapted, out) = (Checkpoint { tokenizer: source, ..model.clone() }, TempDir::new().unwrap());
            for tokenizer in [&adapted, &convert(&adapted, out.path()).unwrap()].map(tokenizer_of) {
                assert_eq!(tokenizer.decode(&tokenizer.encode_chat(&[Message::user("a")]).unwrap()).unwrap(), expected);
            }
        }
    };
    assert_chat("U:a</s>A:");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::remove_file(own.path().join(name)).unwrap();
        assert_chat("U:a</s>A:");
    }
    assert_refused(TokenizerSource::of_adapter(own.path(), None), &["chat_template.jinja", "tokenizer.json"]);
    fs::remove_file(own.path().join("chat_template.jinja")).unwrap();
    write(own.path(), "special_tokens_map.json", &json!({"eos_token": "<end>"}));
    assert_chat("<s><turn>u\na<end><turn>a\n");
}

/// Each has two special tokens that no template writes, `<new>` and `<end>`.
static CHATTERS: LazyLock<Vec<[Tokenizer; 3]>> = LazyLock::new(|| {
    let templates = [
        "{% for m in messages %}<turn>{{ m.role[0] }}\n{{ m.content }}</s>{% endfor %}{{ '<turn>a\n' if add_generation_prompt }}",
        "{% for m in messages %}{{ m.content + ('</s>' if m.role == 'assistant' else '<turn>') }}{% endfor %}",
        // As Qwen3's does with reasoning, this one shortens the earlier answers.
        "{% for m in messages %}{{ (m.content if loop.last or m.role[0] != 'a' else m.content.split('é')[-1]) + '</s>' }}{% endfor %}",
        "{% for m in messages %}{{ (m.content + '</s>' if m.role == 'assistant' else loop.index ~ m.content ~ '<turn>') }}{% endfor %}",
    ];
    let cases = ["all files agree", "SentencePiece's own spaces", "Llama's class with no prefix"];
    let all = cases.iter().flat_map(|name| templates.map(|template| (folder_of(name), template)));
    let copies = |(folder, template): (TempDir, &str)| {
        write(folder.path(), "chat_template.jinja", &template.into());
        let model = model_in(folder.path());
        let gguf = convert(&model, &folder.path().join("a.gguf")).unwrap();
        [&model, &gguf, &convert(&gguf, &folder.path().join("back")).unwrap()].map(tokenizer_of)
    };
    all.map(copies).collect()
});

/// Up to 14 exchanges, which is enough for the linear way to encode them, with or without a system message.
fn chats() -> impl Strategy<Value = Vec<Message>> {
    let content = || "(a|b| |\n|é|<new>|<end>|\\{\\{){0,4}";
    (prop::option::of(content()), prop::collection::vec((content(), content()), 1..15)).prop_map(|(system, turns)| {
        let turns = turns.into_iter().flat_map(|(question, answer)| [Message::user(question), Message::assistant(answer)]);
        system.into_iter().map(Message::system).chain(turns).collect()
    })
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn a_chat_is_the_same_ids_in_a_prompt_in_training_and_in_every_format(chat in chats()) {
        let answers = Vec::from_iter((0..chat.len()).filter(|&index| chat[index].role == "assistant"));
        for [original, copies @ ..] in &*CHATTERS {
            let exchanges = |tokenizer: &Tokenizer| {
                tokenizer.encode_answers(&chat, &answers, None).unwrap().map(Result::unwrap).collect::<Vec<_>>()
            };
            let (trained, mut sequence) = (exchanges(original), Vec::<u32>::new());
            for (&index, Exchange { restarts, prompt, answer }) in answers.iter().zip(&trained) {
                sequence.truncate(if *restarts { 0 } else { usize::MAX });
                sequence.extend(prompt);
                for tokenizer in copies.iter().chain([original]) {
                    prop_assert_eq!(&tokenizer.encode_chat(&chat[..index]).unwrap(), &sequence);
                }
                sequence.extend(answer);
            }
            prop_assert!(copies.iter().all(|copy| exchanges(copy) == trained));
            // `transformers` encodes the finished chat as one text.
            let Some(chat::Chat::Template(template)) = original.chat.as_deref() else { unreachable!() };
            prop_assert_eq!(original.encode(&template.render(&chat, &ChatOptions::default(), false).unwrap()).unwrap(), sequence);
        }
    }
}
