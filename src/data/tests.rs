//! The same records in every container and form, and the files that a name stands for.

use super::{examples::tests::*, *};
use crate::testing::{assert_refused, fixture, seeded};
use anyhow::Result;
use proptest::prelude::*;
use serde_json::{Value, json};
use std::{fs, io::Write, path::Path, sync::Mutex};

fn settings(columns: &str) -> RecordSettings {
    let columns = columns.split(',').filter(|column| !column.is_empty()).map(|column| column.parse().unwrap());
    RecordSettings { columns: columns.collect(), too_long: None }
}

/// The examples with their trained parts in brackets, and then the notes.
fn shown(path: &Path, settings: &RecordSettings, longest: usize) -> Result<Vec<String>> {
    let (tokenizer, notes) = (&*TURN_TOKENIZER, Mutex::new(Vec::new()));
    let note = |note| notes.lock().unwrap().push(note);
    let reader = Reader { settings, longest, keeps_pairs: true, note: &note, ..Reader::new(Some(tokenizer), 300, &[]) };
    let Dataset::Examples(examples) = Dataset::read(path, &reader)? else { panic!("{} has no records", path.display()) };
    let all = examples.pieces(usize::MAX).flat_map(|piece| [Some(examples.get(piece.clone())), examples.rejected(piece)]);
    Ok(all.flatten().map(|example| bracketed(tokenizer, &example)).chain(notes.into_inner().unwrap()).collect())
}

fn read_with(settings: &RecordSettings, longest: usize, name: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<String>> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    shown(&folder.path().join(name), settings, longest)
}

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<String>> {
    read_with(&settings(""), usize::MAX, name, bytes)
}

fn of_record(columns: &str, record: &Value) -> Result<Vec<String>> {
    read_with(&settings(columns), usize::MAX, "a.jsonl", record.to_string())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut out = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    out.write_all(bytes).unwrap();
    out.finish().unwrap()
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn a_conversation_gives_the_same_ids_in_every_form() {
    let [system, user, answer] =
        [("system", "S"), ("user", "x\n\nz"), ("assistant", "4")].map(|(role, text)| message(role, text));
    let said = |from, value| json!({"from": from, "value": value});
    let forms = [
        ("", json!({"messages": [system, user, answer]})),
        ("", json!({"system": "S", "Messages": json!([user, answer]).to_string()})),
        ("", json!({"system": "S", "messages": [system, user, answer]})),
        ("", json!({"conversations": [said("system", "S"), said("Human", "x\n\nz"), said("gpt", "4")], "id": "a"})),
        ("", json!({"system_prompt": "S", "prompt": "x\n\nz", "completion": 4})),
        ("", json!({"prompt": [system, user], "completion": "4"})),
        ("", json!({"system": "S", "instruction": "x", "input": "z", "output": "4"})),
        ("", json!({"system": "S", "instruction": "x\n\nz", "context": "", "response": "4", "category": "sums"})),
        ("system=who,prompt=q,prompt=more,completion=a", json!({"who": "S", "Q": "x", "more": "z", "a": "4"})),
        ("completion=a", json!({"system": "S", "prompt": "x\n\nz", "a": "4"})),
    ];
    for (columns, record) in forms {
        assert_eq!(of_record(columns, &record).unwrap(), ["<s>s:S</s>|u:x\n\nz</s>|a:[4</s>]"], "{record}");
    }
}

#[test]
fn a_field_with_content_is_refused_until_the_columns_settle_it() {
    let record = json!({"prompt": "x", "completion": "y", "label": false, "category": "c"});
    assert_refused(of_record("", &record), &["`label` would be left out", "columns = prompt=prompt,completion=completion"]);
    assert_refused(of_record("completion=completion", &record), &["`label` would be left out"]);
    assert_refused(of_record("prompt=prompt,completion=answer", &record), &["no value for `answer`", "label"]);
    let [example, note] = of_record("prompt=prompt,completion=completion", &record).unwrap().try_into().unwrap();
    assert!(example == "<s>u:x</s>|a:[y</s>]" && note.ends_with(": category, label"), "{example} {note}");
    assert_refused("question=prompt".parse::<Column>(), &["`question` is no role", "completion"]);
}

#[test]
fn nothing_is_read_as_something_else() {
    let calling = |call| of_record("", &json!({"prompt": "x", "completion": {"role": "assistant", "tool_calls": [call]}}));
    assert!(calling(json!({"name": "w", "parameters": {"city": "Oslo"}})).unwrap()[0].contains("Oslo"));
    assert_refused(calling(json!({"name": "w", "kwargs": {"city": "Oslo"}})), &["`kwargs`"]);
    let saying = |parts| of_record("", &json!({"prompt": "x", "completion": {"role": "assistant", "content": parts}}));
    assert_eq!(saying(json!([{"text": "a"}, {"text": "b"}])).unwrap(), ["<s>u:x</s>|a:[a\nb</s>]"]);
    assert_refused(saying(json!([{"type": "reasoning", "text": "a"}])), &["`reasoning`"]);
    assert_refused(of_record("", &json!({"text": "not positive", "label": "positive"})), &["`label` would be left out"]);
    assert_refused(of_record("prompt=q,prompt=pasage,completion=a", &json!({"q": "x", "passage": "z", "a": "y"})), &["`pasage`"]);
    let in_cell = |cell: Value| read("a.tsv", format!("prompt\tcompletion\nx\t{cell}")).unwrap();
    assert_eq!(in_cell(message("assistant", "y")), ["<s>u:x</s>|a:[y</s>]"]);
    assert_eq!(in_cell(json!({"from": "Oslo"})), [r#"<s>u:x</s>|a:[{"from":"Oslo"}</s>]"#]);
    assert_refused(read("a.csv", "prompt, completion\n\"a\", \"b\""), &["line 2", "space before its opening quote"]);
}

#[test]
fn a_preference_pair_gives_the_same_ids_in_every_form() {
    let start = [message("user", "a"), message("assistant", "b"), message("user", "x")];
    let [good, bad] = ["y", "n"].map(|text| message("assistant", text));
    let [chosen, rejected] = [&good, &bad].map(|answer| [&start[..], std::slice::from_ref(answer)].concat());
    let forms = [
        json!({"prompt": start, "chosen": "y", "rejected": "n"}),
        json!({"prompt": start, "chosen": [good], "rejected": [bad]}),
        json!({"conversations": start, "chosen": good, "rejected": bad}),
        json!({"chosen": chosen, "rejected": rejected}),
        json!({"prompt": "a", "chosen": chosen, "rejected": rejected, "messages": chosen, "score_chosen": 8.5}),
        json!({"prompt": start, "chosen": chosen, "rejected": rejected}),
    ];
    for record in forms {
        assert_eq!(of_record("", &record).unwrap(), ["y", "n"].map(|text| format!("<s>u:a</s>|a:b</s>|u:x</s>|a:[{text}</s>]")));
    }
    assert_eq!(of_record("", &json!({"chosen": "Q: yes", "rejected": "Q: no"})).unwrap(), ["<s>Q: [yes</s>]", "<s>Q: [no</s>]"]);
    assert_refused(of_record("", &json!({"chosen": "yes", "rejected": "no"})), &["add the `prompt`"]);
    assert_refused(read("a.csv", "prompt,chosen,rejected,text\nx,y,n,\n,,,t\n"), &["mixes 1 preference pairs with 1"]);
}

#[test]
fn tool_calls_and_reasoning_are_trained_from_json_lines_sharegpt_and_parquet() {
    let found = shown(&fixture("records/chats.jsonl"), &settings(""), usize::MAX).unwrap();
    let (prompt, rest) = found[0].split_once("a:[").unwrap();
    assert!(prompt.contains("Does it.") && rest.contains("hm") && rest.contains(r#"{"a": 1, "b": -2.5}"#), "{}", found[0]);
    let parquet = fs::read(fixture("records/chats.parquet")).unwrap();
    assert_eq!(read("a", &parquet).unwrap(), found);
    assert_eq!(read("a.parquet.gz", gzip(&parquet)).unwrap(), found);

    let call = json!({"name": "add", "arguments": {"a": 1, "b": -2.5}}).to_string();
    let conversations = json!([
        {"from": "human", "value": "é 1"}, {"from": "function_call", "value": call, "thinking": "hm"},
        {"from": "observation", "value": "done"}, {"from": "gpt", "value": "ok"},
    ]);
    let record = json!({"conversations": conversations, "system": "Be brief.", "tools": r#"[{"name": "add", "description": "Does it."}]"#});
    assert_eq!(of_record("", &record).unwrap()[0], found[0]);
}

#[test]
fn a_parquet_dictionary_that_claims_more_values_than_it_holds_is_refused() {
    let mut parquet = fs::read(fixture("records/chats.parquet")).unwrap();
    // The first page's count of values, as Thrift writes 2³¹ − 1.
    parquet.splice(12..13, [0xfe, 0xff, 0xff, 0xff, 0x0f]);
    assert_refused(read("a.parquet", parquet), &["a.parquet", "16 bytes claims 2147483647 values"]);
}

#[test]
fn a_spreadsheet_s_export_gives_the_clean_file_s_ids() {
    let exports = [
        "prompt,completion\nx,y\n\"a, b\",c",
        "\u{feff}sep=;\r\nPrompt;COMPLETION\r\nx;y\r\n;\r\n\r\na, b;c\r\n",
        "My data,,\nfrom May,,\n,,\n,prompt,completion\n0,x,y\n,prompt,completion\n1,\"a, b\",c\n",
        "instruction\tinput\toutput\t\rx\t\ty\t\ra, b\t\tc\t\r",
        "| prompt | completion |\n|---|---|\n| x | y |\n| a, b | c |\n",
        "messages\n\"[{\"\"role\"\": \"\"user\"\", \"\"content\"\": \"\"x\"\"}, {\"\"from\"\": \"\"gpt\"\", \"\"value\"\": \"\"y\"\"}]\"\n\
         \"[{\"\"role\"\": \"\"user\"\", \"\"content\"\": \"\"a, b\"\"}, {\"\"from\"\": \"\"gpt\"\", \"\"value\"\": \"\"c\"\"}]\"",
    ];
    for export in exports {
        assert_eq!(read("a.csv", export).unwrap(), ["<s>u:x</s>|a:[y</s>]", "<s>u:a, b</s>|a:[c</s>]"], "{export}");
    }
    assert_eq!(read("a.csv", "text\na, b; c\n").unwrap(), ["<s>[a, b; c</s>]"]);
}

#[test]
fn a_bad_container_is_named_with_the_place_and_the_cause() {
    let (packed, long) = (gzip("{\"text\": \"a\"}\n".repeat(9).as_bytes()), "a".repeat(rows::MAX_ROW + (1 << 16)));
    let cases: [(&str, &[u8], &[&str]); 13] = [
        ("a.csv", b"prompt,completion\n\"a\nb\",c\n\nd,e,f\n", &["line 5", "3 cells", "double quotes"]),
        ("a.tsv", b"prompt\tcompletion\n\"Hi,\" he said\tb\n", &["line 2", "starts with a double quote"]),
        ("a.tsv", b"prompt\tcompletion\na\t\"b\nc\td\n", &["line 2", "starts with a double quote"]),
        ("a.csv", b"Title\nquestion;answer\na;b\n", &["line 3", r#"["question", "answer"]"#, "columns"]),
        ("a.csv", b"prompt,completion\r\na,\r\n", &["line 2", r#"values for ["prompt"]"#]),
        ("a.csv", b"text,text\na,b\n", &["two columns named `text`"]),
        ("a.csv", b"text\ncaf\xe9\n", &["line 2", "UTF-8"]),
        ("a.csv", b"messages\n\"[{'role': 'user'}]\"\n", &["line 2", "json.dumps"]),
        ("a.csv", &format!("text\n\"{long}").into_bytes(), &["line 2", "16 MiB"]),
        ("a.json", b"[{\"text\": \"a\"},\n {\"text\": \"b\"}", &["record 3", "EOF", "line 2"]),
        ("a.json", b"[{\"text\": \"a\"}, \"b\"]", &["record 2", "not a JSON object"]),
        ("a.json", b"[]", &["no examples"]),
        ("a.jsonl.gz", &packed[..packed.len() - 3], &["cannot read"]),
    ];
    for (name, bytes, says) in cases {
        assert_refused(read(name, bytes), &[&[name], says].concat());
    }
}

#[test]
fn long_examples_are_counted_skipped_or_truncated() {
    let file = "prompt,completion\nx,y\nx,a long answer\na long question,y\n";
    let read = |too_long| read_with(&RecordSettings { too_long, ..settings("") }, 12, "a.csv", file);
    assert_refused(read(None), &["a.csv, line 3", "2 of 3", "room for 12", "`Job::seq = 23`", "too_long = skip"]);
    let note = |skipped| format!("2 of 3 examples are longer than 12 tokens: {skipped} skipped, {} truncated", 2 - skipped);
    assert_eq!(read(Some(TooLong::Skip)).unwrap(), ["<s>u:x</s>|a:[y</s>]", &note(2)]);
    assert_eq!(read(Some(TooLong::Truncate)).unwrap(), ["<s>u:x</s>|a:[y</s>]", "<s>u:x</s>|a:[a lon]", &note(1)]);
}

fn names(sources: &[Source], root: &str) -> Vec<String> {
    sources.iter().map(|source| source.name.replace('\\', "/").strip_prefix(root).unwrap().to_owned()).collect()
}

#[test]
fn a_folder_gives_its_files_or_its_split() {
    let folder = tempfile::tempdir().unwrap();
    let find = |name: &str, files: &[&str], split| {
        let root = folder.path().join(name);
        for file in files.iter().map(|file| root.join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, if file.ends_with("empty.md") { "\n" } else { "words" }).unwrap();
        }
        let start = format!("{}/", root.display()).replace('\\', "/");
        Sources::find(&[root], split).map(|found| [&found.files, &found.validation].map(|files| names(files, &start).join(" ")))
    };
    let notes = ["README.md", "b/test.md", ".git/HEAD", "empty.md"];
    assert_eq!(find("[a]", &notes, Split::Train).unwrap(), ["README.md b/test.md empty.md", ""]);
    let [first, second, note] = shown(&folder.path().join("[a]"), &settings(""), 9).unwrap().try_into().unwrap();
    assert!(first == "w[ords]" && first == second && note.contains("passed over") && note.ends_with("empty.md"), "{note}");

    let splits = ["README.md", "train.jsonl.gz", "valid.jsonl", "test.jsonl"];
    assert_eq!(find("b", &splits, Split::Train).unwrap(), ["train.jsonl.gz", "valid.jsonl"]);
    assert_eq!(find("b", &[], Split::Test).unwrap(), ["test.jsonl", ""]);
    assert_refused(find("b", &["more.csv"], Split::Train), &["more.csv", "no split", "pattern"]);
    assert_refused(find("c", &["all.csv", "dev-tools.csv"], Split::Train), &["dev-tools.csv", "no train split"]);
    assert_refused(find("e", &["train_a-00-of-01.csv", "train_b-00-of-01.csv"], Split::Train), &["train_a, train_b"]);
    assert_eq!(find("f", &["a.csv", "run/training.json", "run/best/config.json"], Split::Train).unwrap(), ["a.csv", ""]);
    assert_refused(find("d", &["en/train.csv", "fr/train.csv"], Split::Train), &["several data sets", "en, fr"]);
}

#[cfg(feature = "hub")]
#[test]
fn a_data_set_on_the_hub_gives_only_the_files_that_are_read() {
    let files = ["README.md", "data/train-0.csv", "data/train-1.csv", "data/validation-0.csv", "data/test-0.csv"];
    let mut mock = crate::hub::mock::Mock::new(files.map(|name| (name, format!("text\n{name}"))));
    let find = |hub: &crate::hub::Hub, path: &str| {
        let mut found = Sources::default();
        found.add_repository(hub, &format!("hf://datasets/{path}"), Split::Train).map(|()| found)
    };
    let Sources { files: train, validation, .. } = find(&mock.hub, "owner/tiny").unwrap();
    assert_eq!(names(&[&train[..], &validation].concat(), "hf://datasets/owner/tiny/"), files[1..4]);
    assert_eq!(mock.server().names_sent(), files[1..4]);
    let path = train[0].path.clone().unwrap();
    assert!(path.starts_with(mock.hub.cache.join("datasets--owner--tiny")), "{}", path.display());
    assert_eq!(shown(&path, &settings(""), 9).unwrap(), ["<s>[data/train-0.csv</s>]"]);

    assert_eq!(names(&find(&mock.hub, "owner/tiny@v1/data/test*").unwrap().files, "hf://datasets/owner/tiny@v1/"), files[4..]);
    assert_refused(find(&mock.hub, "owner/tiny/other"), &["no such file", "data/test-0.csv"]);
    assert_refused(find(&mock.hub, "owner/absent"), &["owner/absent", "data set"]);
    mock.hub.offline = true;
    assert_eq!(find(&mock.hub, "owner/tiny").unwrap().files.len(), 2);
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn every_container_gives_the_same_ids(
        rows in prop::collection::vec(["[ab][a ,;\t\"'é\n]{0,6}", "[ab][a ,;\t\"'é\n]{0,6}"], 1..4), separator in "[,;\t]", crlf: bool,
    ) {
        let records = Vec::from_iter(rows.iter().map(|[prompt, completion]| json!({"prompt": prompt, "completion": completion})));
        let lines = String::from_iter(records.iter().map(|record| format!("{record}\n")));
        let expected = Vec::from_iter(rows.iter().map(|[prompt, completion]| format!("<s>u:{prompt}</s>|a:[{completion}</s>]")));
        let mut table = csv::WriterBuilder::new().delimiter(separator.as_bytes()[0]).from_writer(Vec::new());
        table.write_record(["prompt", "completion"]).unwrap();
        rows.iter().for_each(|row| table.write_record(row).unwrap());
        let table = String::from_utf8(table.into_inner().unwrap()).unwrap().replace('\n', if crlf { "\r\n" } else { "\n" });
        let (start, end) = lines.as_bytes().split_at(lines.len() / 2);
        let files = [
            ("a.json", format!("\u{feff}{:#}", json!(records)).into_bytes()),
            ("a.json", String::from_iter(records.iter().map(|record| format!("{record:#}\n"))).into_bytes()),
            ("a.gz", [gzip(start), gzip(end)].concat()),
            ("a.csv.zst", zstd::encode_all(table.as_bytes(), 1).unwrap()),
            ("a", table.into_bytes()),
        ];
        for (name, bytes) in files {
            prop_assert_eq!(&read(name, bytes).unwrap(), &expected, "{}", name);
        }
    }

    #[test]
    fn a_cut_parquet_file_is_refused(length in 5..2000usize) {
        assert_refused(read("a", &fs::read(fixture("records/chats.parquet")).unwrap()[..length]), &["not a whole Parquet file"]);
    }
}
