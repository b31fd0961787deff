//! Folders in which one file is damaged: models, adapters, tokenizers, data and saved runs.

use super::{mutate::Mutator, pick, run};
use crate::{
    Device, DeviceChoice, Model, Options,
    data::{Dataset, Reader, write_shard},
    format::{gguf, gguf_split},
    hub::Id,
    model::Conversion,
    testing::{cases, fixture},
    text::{
        Message, Tokenizer, TokenizerSource,
        chat::{tests::with_template, tool_tests::PLAIN},
        tests::{byte_level_json, sentencepiece_json, tokenizer_bin},
        tokenizer_files::{self, Lexicon, llama2c, llmc},
    },
    train::{Job, Trainer},
};
use anyhow::Result;
use serde_json::json;
use std::{
    fs,
    io::Write,
    path::{Component, Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};
use tempfile::TempDir;

/// Each file's path within the folder, and its bytes.
type Folder = Vec<(PathBuf, Vec<u8>)>;

fn folder(files: &[(&str, &[u8])]) -> Folder {
    files.iter().map(|&(name, bytes)| (name.into(), bytes.into())).collect()
}

/// Leaves out the files of expected values, which no parser reads.
fn read_folder(root: &Path) -> Folder {
    let is_expected = |path: &Path| {
        let stem = path.file_stem().unwrap().to_str().unwrap();
        ["expected", "embeddings", "grads", "tokens", "train", "train-muon", "unbroken"].contains(&stem)
    };
    let paths = glob::glob(&format!("{}/**/*", glob::Pattern::escape(root.to_str().unwrap()))).unwrap().map(Result::unwrap);
    let files = paths.filter(|path| path.is_file() && !is_expected(path));
    files.map(|path| (path.strip_prefix(root).unwrap().into(), fs::read(&path).unwrap())).collect()
}

/// `read` gets a copy of one of the `seeds` with one file damaged, as its folder and its first file.
fn damage(quick: u64, sources: &str, seeds: &[Folder], read: impl Fn(&Path, &Path) -> Result<()>) {
    let mutator = Mutator::new(sources);
    run(quick, |rng| {
        let (seed, mut copy) = (pick(rng, seeds), TempDir::new().unwrap());
        let damaged = &pick(rng, seed).0;
        for (name, bytes) in seed {
            let path = copy.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, if name == damaged { mutator.file(rng, name, bytes) } else { bytes.clone() }).unwrap();
        }
        // After a panic or a kill, the copy stays.
        eprintln!("damaged {}", copy.path().join(damaged).display());
        copy.disable_cleanup(true);
        let result = read(copy.path(), &copy.path().join(&seed[0].0));
        copy.disable_cleanup(false);
        result.map(|()| String::new())
    });
}

fn name(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn on_cpu() -> Options {
    Options { device: DeviceChoice::Cpu, ..Options::default() }
}

/// A model that opens must also run and convert, or say why not.
fn use_model(path: &Path, options: &Options) -> Result<()> {
    let (model, device) = Model::open_with_device(name(path), options)?;
    model.checkpoint.summary(options.math);
    let mut engine = model.load(&device, options)?;
    if model.embeds() {
        return engine.embed(&["a b"]).map(drop);
    }
    let request = crate::Request { max_tokens: Some(2), seed: 1, ..engine.request(vec![0, 0, 0]) };
    engine.generate(request)?.try_for_each(|output| output.map(drop))?;
    let out = TempDir::new()?;
    let convert = |name| model.merged(None).convert(&out.path().join(name), &Conversion::default()).map(drop);
    ["a.gguf", "a"].map(convert).into_iter().collect()
}

fn models(file: &str) -> Vec<Folder> {
    let mut names = cases(file);
    names.sort();
    names.iter().map(|name| read_folder(&fixture(name))).collect()
}

const MODEL_SOURCES: &str =
    "model/family/*.rs model/architecture/**/*.rs model/storage/**/*.rs text/generation.rs text/embedding.rs";

#[test]
fn gguf_files() {
    let seeds = [models("model.gguf"), vec![read_folder(&fixture("gguf-split"))]].concat();
    damage(60, MODEL_SOURCES, &seeds, |_, file| {
        let listed = gguf::list(&fs::read(file)?.into());
        use_model(file, &on_cpu()).and(listed).map(drop)
    });
}

#[test]
fn hugging_face_folders() {
    damage(60, MODEL_SOURCES, &models("config.json"), |folder, _| use_model(folder, &on_cpu()));
}

#[test]
fn older_programs_checkpoints() {
    damage(60, "model/storage/legacy/*.rs", &models("model.bin"), |_, file| use_model(file, &on_cpu()));
}

#[test]
fn gpt_weights_folders() {
    let seed = read_folder(&fixture("gpt_weights/gpt_weights"));
    damage(10, "model/storage/legacy/*.rs", &[seed], |folder, _| use_model(folder, &on_cpu()));
}

#[test]
fn adapters() {
    let seeds = ["embedding", "grown", "head", "new", "ranks", "tied", "untied"];
    let mut seeds = Vec::from(seeds.map(|name| read_folder(&fixture("tuning").join(name))));
    let (base, own) = (Model::open(name(&fixture("tuning/base")), &on_cpu()).unwrap().checkpoint, TempDir::new().unwrap());
    crate::model::Adapter::initial(&base, 2, 4.0, &[], 1).unwrap().write(own.path(), &base).unwrap();
    seeds.push(read_folder(own.path()));
    damage(30, "model/adapter/*.rs", &seeds, |folder, _| {
        use_model(&fixture("tuning/base"), &Options { adapter: Some(folder.into()), ..on_cpu() })
    });
}

#[test]
fn tokenizers() {
    let beside = |json: &[u8], class: &str| {
        let decoder = json!({"262": {"content": "<x>", "special": true, "lstrip": true, "rstrip": true}});
        let settings = json!({
            "tokenizer_class": class, "bos_token": "<s>", "eos_token": {"content": "</s>"}, "legacy": true,
            "chat_template": [{"name": "default", "template": PLAIN}], "added_tokens_decoder": decoder,
        });
        folder(&[("tokenizer.json", json), ("tokenizer_config.json", settings.to_string().as_bytes())])
    };
    let mut seeds = vec![
        beside(&byte_level_json(), "GPT2Tokenizer"),
        beside(&sentencepiece_json(), "LlamaTokenizer"),
        folder(&[("tokenizer.json", &sentencepiece_json())]),
        folder(&[("tokenizer.json", &fs::read(fixture("embed-bert/tokenizer.json")).unwrap())]),
        folder(&[("tokenizer.bin", &tokenizer_bin())]),
        folder(&[
            ("tokenizer.json", &byte_level_json()),
            ("special_tokens_map.json", br#"{"eos_token": "</s>", "additional_special_tokens": ["<x>"]}"#),
            ("added_tokens.json", br#"{"<x>": 260}"#),
        ]),
    ];
    let to_gguf = |lexicon: &Lexicon| {
        let (mut writer, mut bytes) = (gguf::Writer::default(), Vec::new());
        tokenizer_files::gguf::write(Some(lexicon), lexicon.tokens.len(), &mut writer);
        writer.key(tokenizer_files::gguf::EOS, 2u32);
        writer.finish(&mut bytes).map(|()| bytes)
    };
    let mut with_end = Lexicon::bytes();
    with_end.tokens.extend([("ab".into(), tokenizer_files::Kind::Normal), ("<e>".into(), tokenizer_files::Kind::Control)]);
    seeds.push(folder(&[(llmc::NAME, &llmc::to_bytes(&with_end).unwrap())]));
    for (file, bytes) in [("a.json", byte_level_json()), ("a.json", sentencepiece_json()), ("a.bin", tokenizer_bin())] {
        let path = TempDir::new().unwrap();
        fs::write(path.path().join(file), bytes).unwrap();
        let lexicon = TokenizerSource::File(path.path().join(file)).lexicon().unwrap();
        seeds.push(folder(&[("a.gguf", &to_gguf(&lexicon).unwrap())]));
    }
    damage(100, "text/*.rs text/tokenizer_files/*.rs", &seeds, |_, file| {
        const TEXT: &str = " a aab<s> é\u{301}🦀 <x>\n\n12 </s>▁b ";
        let tokenizer = Tokenizer::load(name(file))?;
        let texts =
            [tokenizer.encode_prompt(TEXT), tokenizer.encode_continuation(TEXT), tokenizer.encode_chat(&[Message::user(TEXT)])];
        texts.iter().flatten().try_for_each(|ids| tokenizer.decode(ids).map(drop))?;
        crate::generate::Schemas::new(&tokenizer, tokenizer.size() + 1, &[])?;
        let lexicon = TokenizerSource::File(file.into()).lexicon()?;
        let _ = [llama2c::to_bytes(&lexicon), llmc::to_bytes(&lexicon), to_gguf(&lexicon)];
        lexicon.to_json().map(drop)
    });
}

fn damage_data(quick: u64, seeds: &[(&str, &[u8])]) {
    let tokenizer = with_template(&byte_level_json(), PLAIN.into(), None);
    let seeds = Vec::from_iter(seeds.iter().map(|&seed| folder(&[seed])));
    damage(quick, "data/*.rs data/rows/*.rs", &seeds, |_, file| {
        match Dataset::read(file, &Reader { keeps_pairs: true, ..Reader::new(Some(&tokenizer), 300, &[]) })? {
            Dataset::Tokens(tokens) => assert!(tokens.get(0..tokens.len()).all(|id| id < 300)),
            Dataset::Examples(examples) => {
                for piece in examples.pieces(16) {
                    let both = [Some(examples.get(piece.clone())), examples.rejected(piece)];
                    assert!(both.iter().flatten().all(|example| example.trained.contains(&true)));
                }
            }
        }
        Ok(())
    });
}

#[test]
fn records() {
    let [chats, pairs] = ["records/chats.jsonl", "tuning/pairs.jsonl"].map(|name| fs::read(fixture(name)).unwrap());
    let (ask, answer) = (json!({"from": "human", "value": "a"}), json!({"from": "gpt", "value": "b", "weight": 1}));
    let list =
        json!([{"instruction": "a", "input": "b", "output": "c"}, {"text": "d", "id": 1}, {"conversations": [ask, answer]}]);
    let whole =
        json!([{"chosen": [ask, answer], "rejected": [ask, answer], "system": "s"}, {"chosen": "ab c", "rejected": "ab d"}]);
    let [list, whole] = [list, whole].map(|json| json.to_string().into_bytes());
    damage_data(
        200,
        &[("a.jsonl", &chats), ("a.jsonl", &pairs), ("a.json", &list), ("a.json", &whole), ("a", &chats), ("a", &list)],
    );
}

#[test]
fn tables() {
    let plain = b"\xef\xbb\xbfTitle\r\n\r\n,prompt,completion\r\n0,\"a, \"\"b\"\"\",c\r\n1,d,\"e\r\nf\"\r\n";
    let nested = br#"messages;id
"[{""role"": ""user"", ""content"": ""a""}, {""role"": ""assistant"", ""content"": ""b""}]";1"#;
    let (ruled, tabs) = (b"| text | id |\n|---|---|\n| a b | 1 |\n", b"text\tid\ra\t1\rb\t2\r");
    damage_data(200, &[("a.csv", plain), ("a", plain), ("a.csv", nested), ("a.csv", ruled), ("a.tsv", tabs), ("a", tabs)]);
}

#[test]
fn shards_and_packed_data() {
    let out = TempDir::new().unwrap();
    let shard = |vocab| write_shard(&out.path().join("a"), &[1, 2, 299], vocab).map(|()| fs::read(out.path().join("a")).unwrap());
    let (text, mut gzip) = (b"{\"text\": \"a b\"}\n", flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    gzip.write_all(text).unwrap();
    damage_data(
        200,
        &[
            ("a.bin", &shard(300).unwrap()),
            ("a.bin", &shard(1 << 17).unwrap()),
            ("a.bin", &[1, 0, 7, 0, 9, 1]),
            ("a.txt", b"One line,\r\nand another.\n"),
            ("a.gz", &gzip.finish().unwrap()),
            ("a.zst", &zstd::encode_all(&text[..], 1).unwrap()),
        ],
    );
}

#[test]
fn parquet() {
    damage_data(100, &[("a.parquet", &fs::read(fixture("records/chats.parquet")).unwrap())]);
}

#[test]
fn saved_runs() {
    let (base, out, options) = (fixture("hf-gpt2"), TempDir::new().unwrap(), on_cpu());
    let device = Device::open(&options.device, &options.kernels).unwrap();
    let train = |options: &Options, job: &Job| {
        let (model, stop) = (Model::open(name(&base), options)?, AtomicBool::new(false));
        Trainer::new(model, &device, options, job)?.run(&stop, |event| {
            stop.fetch_or(matches!(event, crate::train::Event::Measured { .. }), Ordering::Relaxed);
        })
    };
    let settings = json!({"steps": 9, "batch": 2, "seq": 8, "val-every": 1, "val-batches": 1, "data": [base.join("tokens.bin")]});
    let job = Job { out: out.path().into(), ..serde_json::from_value(settings).unwrap() };
    train(&options, &job).unwrap();
    let mut seed = read_folder(out.path());
    seed.retain(|(name, _)| {
        name.extension().is_some_and(|ending| ["json", "jsonl", "state", "safetensors"].contains(&ending.to_str().unwrap()))
    });
    damage(10, "train/*.rs", &[seed], |folder, _| {
        let (_, saved, resumed) = Job { out: folder.into(), ..Job::default() }.resumed(&options)?;
        // A damaged name must not lead to other files, or to the hub.
        let (data, val, chat_template) = (job.data.clone(), Vec::new(), None);
        train(&Options { tokenizer: None, adapter: None, ..saved }, &Job { data, val, chat_template, ..resumed })
    });
}

#[test]
fn names() {
    let seeds = ["a/b@v1:Q4_K_M", "https://hf.co/a/b/blob/refs/pr/1/c%2Fd.gguf?x", "hf://a/b:c/d-00002-of-00003.gguf"];
    let mutator = Mutator::new("hub/id.rs format/gguf_split.rs");
    run(2000, |rng| {
        let seed = *pick(rng, &seeds);
        let text = mutator.text(rng, seed);
        assert!(gguf_split::part_names(&text).is_none_or(|names| !names.is_empty()));
        let Some(Id { repo, revision, file }) = Id::parse(&text) else { anyhow::bail!("no id") };
        for path in [repo, revision].iter().chain(&file) {
            assert!(Path::new(path).components().all(|part| matches!(part, Component::Normal(_))), "{text} leaves its folder");
        }
        Ok(text)
    });
}
