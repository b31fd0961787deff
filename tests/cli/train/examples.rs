//! JSON Lines through `train`, `eval` and `tokenize`.

use super::*;
use serde_json::json;

const MODEL: &str = "shape:stories260k";

fn records() -> Vec<String> {
    let chat = |turns: &[&str]| {
        let roles = ["user", "assistant"].iter().cycle();
        json!({"messages": Vec::from_iter(turns.iter().zip(roles).map(|(content, role)| json!({"role": role, "content": content})))})
    };
    let others = [json!({"prompt": "2+2", "completion": "4"}), json!({"text": "plain words"})];
    [chat(&["hi", "a rather long answer"]), chat(&["a long question, this", "no", "why", "so"])]
        .iter()
        .chain(&others)
        .map(Value::to_string)
        .collect()
}

fn write(out: &Out, name: &str, lines: &[String]) -> String {
    fs::write(out.beside(name), lines.join("\n")).unwrap();
    out.beside(name)
}

#[test]
fn a_packed_step_has_the_loss_of_its_examples_one_by_one() {
    let (files, records) = (Out::new(), records());
    let eval = |lines: &[String]| json("eval --device cpu --math exact --data", &[&write(&files, "some.jsonl", lines), MODEL]);
    let alone = Vec::from_iter(records.chunks(1).map(eval).map(|line| ["loss", "tokens"].map(|key| line[key].as_f64().unwrap())));
    assert_eq!(Vec::from_iter(alone.iter().map(|[_, tokens]| *tokens)), [22.0, 8.0, 3.0, 10.0]);
    let mean = json!([alone.iter().map(|[loss, tokens]| loss * tokens).sum::<f64>() / 43.0]);
    assert_close(&json!([eval(&records)["loss"]]), &mean, 1e-5);

    let data = write(&files, "all.jsonl", &records);
    let norms = ["cpu --batch 4", "cpu --batch 1 --accumulate 4", "cpu --batch 3 --accumulate 9", "gpu --batch 2 --accumulate 2"]
        .map(|flags| {
            let out = Out::new();
            shadelm(&format!("train {MODEL} --math exact --lora 2 --device {flags}"), &["--data", &data, "--out", &out.path()])
                .assert()
                .success();
            assert_close(&out.metrics("loss"), &mean, 1e-5);
            out.metrics("grad_norm")
        });
    norms.iter().for_each(|norm| assert_ratios(norm, &norms[0], 1e-4));
}

#[test]
fn a_run_first_shows_its_counts_and_one_example() {
    let out = Out::new();
    let data = write(&out, "chats.jsonl", &records()[..2].iter().cycle().take(41).cloned().collect::<Vec<_>>());
    let run = shadelm("train --device cpu --steps 1 --sample-every 1", &[MODEL, "--data", &data, "--out", &out.path()])
        .assert()
        .success();
    let said = String::from_utf8_lossy(&run.get_output().stderr);
    for words in [
        "39 examples with 606 trained tokens",
        "2 examples for validation",
        "| assistant:⟦ a rather long answer\n",
        "sample after",
    ] {
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn nothing_is_cut_silently_and_a_bad_record_stops_the_run_before_it_starts() {
    let (out, mut records) = (Out::new(), records());
    let train = |flags: &str, data: &str| {
        shadelm(&format!("train {MODEL} --device cpu --steps 1 {flags}"), &["--data", data, "--out", &out.path()])
    };
    let data = write(&out, "a.jsonl", &records);
    assert_fails(&mut train("--seq 45", &data), 1, &["a.jsonl, line 2", "too long", "room for 45", "--seq"]);
    assert_fails(&mut shadelm("eval --seq 45 --data", &[&data, MODEL]), 1, &["a.jsonl, line 2", "too long"]);
    assert_fails(
        &mut shadelm("tokenize --data", &[&data, MODEL, "--out", &out.beside("a.bin")]),
        1,
        &["cannot mark the answers"],
    );
    records.push("{\"text\": 'no'}".into());
    assert_fails(&mut train("", &write(&out, "b.jsonl", &records)), 1, &["b.jsonl, line 5", "column 10"]);
    assert!(!Path::new(&out.path()).exists());

    assert_fails(&mut train("--seq 4", &write(&out, "c.txt", &records[3..4])), 0, &["1 texts are longer", "10 trained tokens"]);
}

#[test]
#[ignore = "needs the reference data"]
fn smollm2_s_chat_loss_matches_pytorch() {
    let (data, expected) = (reference("smollm2/chat.jsonl"), read_json(reference("smollm2/chat_loss.json")));
    for device in DEVICES {
        // A software GPU takes a tenth of a second for each token, so it gets the first example.
        let (windows, expected) = if in_full(device) { (6, &expected) } else { (1, &expected["examples"][0]) };
        let found = json(&format!("eval {SMOLLM2} --device {device} --math exact --windows {windows} --data"), &[&data]);
        assert_eq!(found["tokens"], expected["tokens"]);
        assert_ratios(&json!([found["loss"]]), &json!([expected["loss"]]), 1e-4);
    }
    let out = Out::new();
    shadelm(
        &format!("train {SMOLLM2} --device cpu --math exact --lora 16 --batch 6 --sample-every 0"),
        &["--data", &data, "--out", &out.path()],
    )
    .assert()
    .success();
    assert_ratios(&out.metrics("loss"), &json!([expected["loss"]]), 1e-4);
}

#[test]
fn every_command_takes_a_table_on_standard_input_with_columns() {
    let (out, table) = (Out::new(), "Q;A\n2+2;4\nand a much longer question;no\n");
    let run = |command: &str| {
        let mut command = shadelm(&format!("{command} {MODEL} --json --data - --columns prompt=q,completion=a --seq 30"), &[]);
        command.write_stdin(table);
        command
    };
    let clean = json("tokenize --data", &[&write(&out, "a.jsonl", &records()[2..3]), MODEL]);
    assert_eq!(column(&stdout(run("tokenize --too-long skip").assert()), "ids")[0], clean["ids"]);
    assert_eq!(column(&stdout(run("eval --device cpu --too-long skip").assert()), "tokens")[0], 3);
    let train = |flags: &str| run(&format!("train --device cpu --sample-every 0 --out {} {flags}", out.path()));
    assert_fails(&mut train(""), 1, &["standard input, line 3", "1 of 2", "--seq 46", "--too-long skip"]);
    assert_fails(&mut train("--too-long truncate"), 0, &["1 skipped, 0 truncated", "1 examples with 3 trained tokens"]);
}

/// The Parquet library panics on this byte.
#[test]
fn a_damaged_parquet_file_gives_an_error_alone() {
    let mut file = fs::read(fixture("records/chats.parquet")).unwrap();
    file[332] = 58;
    assert_fails(shadelm("tokenize --data -", &[MODEL]).write_stdin(file), 1, &["standard input is damaged"]);
}
