//! `run --prompts`

use super::*;

const SHAPE: &str = "shape:stories260k";

/// Calls `run` with the flags that name a file of this content.
fn on_file<T>(name: &str, content: impl AsRef<[u8]>, run: impl FnOnce(&[&str]) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, content).unwrap();
    run(&["--prompts", path.to_str().unwrap()])
}

fn binary(words: &[i32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[test]
fn each_prompt_of_a_batch_gives_what_it_gives_alone() {
    let (model, all) = (fixture("hf-llama3"), read_json(fixture("hf-llama3/expected.json"))["prompt_ids"].clone());
    // The context of 64 ends the long ones early, so they finish out of order.
    let prompts = [1, 37, 17, 36, 5].map(|length| Value::from(all.as_array().unwrap()[..length].to_vec()));
    let flags = "run --math exact -s 9 -t 1.5 --repeat-penalty 1.2 -n 40 --logits";
    let alone = prompts.each_ref().map(|prompt| json(&format!("{flags} --device cpu --ids {}", ids(prompt)), &[&model]));
    for device in DEVICES {
        let found = on_file("ids", prompts.each_ref().map(Value::to_string).join("\n"), |file| {
            json_lines(&format!("{flags} --device {device} --batch 3"), &[file, &[&model]].concat())
        });
        assert_eq!(found.len(), alone.len());
        for (found, alone) in found.iter().zip(&alone) {
            ["prompt_ids", "ids", "finish"]
                .into_iter()
                .for_each(|key| assert_eq!(found[key], alone[key], "{key} on the {device}"));
            assert_close(&found["last_logits"], &alone["last_logits"], 1e-3);
        }
    }
}

#[test]
fn lines_of_text_print_as_they_do_alone_however_the_file_was_saved() {
    let flags = format!("run {SHAPE} --device cpu --math exact -s 2 -n 9");
    let alone = ["[1] See above", " é, too", "[2]"].map(|text| stdout(shadelm(&flags, &["-i", text]).assert())).concat();
    for content in ["[1] See above\n é, too\n[2]\n", "\u{feff}\r\n[1] See above\r\n \r\n é, too\r\n\r\n[2]"] {
        assert_eq!(on_file("prompts.txt", content, |file| stdout(shadelm(&flags, file).assert())), alone);
    }
}

#[test]
fn a_column_of_records_gives_each_rows_text() {
    let flags = format!("run {SHAPE} --device cpu -n 1");
    let alone = ["two\nlines; é", "7"].map(|text| json(&flags, &["-i", text])["prompt_ids"].clone());
    let run = |name, content: &str, columns| {
        on_file(name, content, |file| shadelm(&format!("{flags} --json --columns {columns}"), file).assert())
    };
    let table = "\u{feff}No;Ticket;Answer\r\n1;\"two\r\nlines; é\";a\r\n;;\r\n2;7;\r\n";
    for (name, content) in [("a.csv", table), ("a.jsonl", "{\"ticket\": \"two\\nlines; é\"}\n{\"ticket\": 7}")] {
        let lines = stdout(run(name, content, "prompt=ticket,completion=answer"));
        assert_eq!(
            Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["prompt_ids"].clone())),
            alone
        );
    }
    for (name, columns, words) in [
        ("a.csv", "prompt=answer", "line 5: it has no value for `answer`"),
        ("a.csv", "prompt=ticket,prompt=typo", "no record has a value for `typo`"),
        ("a.csv", "prompt=ticket,system=no", "must name the prompts"),
        ("a.csv", "completion=answer", "must name the prompts"),
    ] {
        let stderr = String::from_utf8(run(name, table, columns).failure().stdout("").get_output().stderr.clone()).unwrap();
        assert!(stderr.contains(words), "{stderr}");
    }
}

#[test]
fn every_file_of_ids_gives_the_same_prompts_and_finite_speeds() {
    let pretty = "\u{feff}[\r\n  [1, 2, 3],\r\n  [\r\n4, 5, 6]\r\n]\r\n";
    for content in [b"[1,2,3]\n\n[4,5,6]".to_vec(), pretty.into(), binary(&[2, 3, 1, 2, 3, 4, 5, 6])] {
        let found = on_file("prompts", content, |file| json_lines(&format!("run {SHAPE} --device cpu -n 1"), file));
        assert_eq!(found.iter().map(|line| ids(&line["prompt_ids"])).collect::<Vec<_>>(), ["1,2,3", "4,5,6"]);
        assert!(found.iter().all(|line| line["prefill_tok_s"].as_f64() > Some(0.0) && line["decode_tok_s"] == 0.0));
    }
}

#[test]
fn many_more_prompts_than_a_batch_come_out_in_order() {
    let content: String = (0..3000).map(|index| format!("[{}, {}]\n", index / 100, index % 100)).collect();
    let found = on_file("ids", content, |file| json_lines(&format!("run {SHAPE} --device cpu -n 3 --batch 4"), file));
    let indices = found.iter().map(|line| numbers(&line["prompt_ids"])).map(|ids| ids[0] * 100.0 + ids[1]);
    assert!(indices.eq((0..3000).map(f64::from)));
}

#[test]
fn a_bad_prompt_is_named_before_any_runs() {
    let cases: [(&str, Vec<u8>, &[&str]); 16] = [
        ("a.txt", "fine\n\nthis one is longer than the context\n".into(), &["line 3", "the context holds 16"]),
        ("a.txt", b"fine\ncaf\xe9\n".into(), &["line 2", "UTF-8"]),
        ("a.txt", b"\xff\xfea\0b\0c\0d\0".into(), &["UTF-8"]),
        ("a.txt", "\n \n".into(), &["no prompts"]),
        ("a.txt", "[1]\n[2, 99999]\n[3]".into(), &["line 2", "token id 99999"]),
        ("a.txt", "[1]\n[]\n".into(), &["line 2", "empty"]),
        ("a.txt", "[[1],\n[-2],\n[3]]".into(), &["line 2", "token id"]),
        ("a.txt", "[[1],\n[99999],\n[3]]".into(), &["line 2", "token id 99999"]),
        ("a.jsonl", "{\"prompt\": \"hello\"}".into(), &["line 1", "an array of token ids"]),
        ("a.txt", "{\"prompt\": \"hello\"}".into(), &["line 1", "an array of token ids"]),
        ("a.txt", "[\"hello\", \"there\"]".into(), &["line 1", "one prompt a line"]),
        ("a.csv", "prompt\n\"two\nlines\"\n".into(), &["is a table", "one prompt a line"]),
        ("a.txt", "id;prompt\n1;hello\n".into(), &["is a table"]),
        ("a.bin", binary(&[2, 1, 5, -1]), &["prompt 2", "out of range"]),
        ("a.bin", binary(&[2, i32::MAX, 5]), &["whole openelm_prompt.bin"]),
        ("a.bin", binary(&[1, 1, 5, 6]), &["more than 1 prompts"]),
    ];
    for (name, content, words) in cases {
        on_file(name, content, |file| {
            let mut command = shadelm(&format!("run {SHAPE} --device cpu --context 16 --batch 1"), file);
            assert_fails(&mut command, 1, &[words, &[name]].concat());
            command.assert().stdout("");
        });
    }
    on_file("a.txt", "[1]", |file| assert_fails(&mut shadelm(&format!("run {SHAPE} --chat"), file), 1, &["--chat needs text"]));
}

#[test]
#[ignore = "needs the reference data"]
fn chat_wraps_each_line() {
    let (flags, lines) = (format!("run {SMOLLM2} --device cpu --math exact --chat -y Brief. -t 0 -n 6"), ["Hi", "Name a fruit."]);
    let found = on_file("a.txt", lines.join("\n"), |file| stdout(shadelm(&flags, file).assert()));
    assert_eq!(found, lines.map(|line| stdout(shadelm(&flags, &["-i", line]).assert())).concat());
}
