use super::{Container::*, *};
use crate::testing::seeded;
use proptest::prelude::*;

#[track_caller]
fn assert_all(expected: Container, texts: &[&str]) {
    for text in texts {
        for saved in [text.to_string(), format!("\u{feff}\r\n{}", text.replace('\n', "\r\n")), text.replace('\n', "\r")] {
            assert_eq!(Container::of(Path::new("a.txt"), saved.as_bytes()), expected, "{saved:?}");
        }
    }
}

#[test]
fn a_name_or_a_magic_number_decides() {
    assert_eq!(Container::of(Path::new("a.CSV"), b"one column\n"), Table);
    assert_eq!(Container::of(Path::new("a.json"), b"{b}"), Json);
    assert_eq!(Container::of(Path::new("a.jsonl"), b"\x1f\x8b\x08"), Gzip);
    assert_eq!(Container::of(Path::new("a"), b"PAR1\x15\x04"), Parquet);
}

#[test]
fn json_is_known_under_any_name() {
    let long = format!("[\"{}\"]", "a".repeat(Container::HEAD));
    let lists = ["[{\"text\": \"a\"}]", "[\n  \"a\",\n  \"b\"\n]\n", "['a', 'b']", "[[1, 2]]\n[3]", &long];
    let objects =
        ["{ \"data\": [", "{\n  \"a\": 1\n}", "{'text': 'a'}\n", "// mine\n[{\"a\": 1},]", "My data\n\n{\"a\": 1}\n{\"a\": 2}\n"];
    assert_all(Json, &[lists, objects].concat());
    assert_all(Json, &["```jsonl\n{\"a\": 1}\n```\n"]);
}

#[test]
fn a_table_is_known_under_any_name() {
    let long = "Go.\tVa !\n".repeat(Container::HEAD / 7);
    let headed =
        ["prompt,completion\n\"a\nb\",c\n", "Question; Answer\na;b;c\n", ",text\n0,a\n", "Export\nsep=;\nid;text\n1;a\n"];
    let even = [
        "frage,antwort\n\"a, b\",c\n,\nd,e\n",
        "Go.\tVa !\nHi.\tSalut !\nRun!\tCours !",
        "| input | output |\n|---|---|\n",
        &long,
    ];
    assert_all(Table, &[headed, even].concat());
    assert_all(Table, &["prompt,completion"]);
}

#[test]
fn prose_and_code_are_text() {
    let brackets =
        ["{b}\n{}", "[1] See above\n[2]", "[INST] Hi [/INST]", "['Tis true] he said", "Send this:\n{\"a\": 1}\nand wait.\n"];
    let commas = ["Hello, world\nGoodbye, moon\nSo long, sun\n", "Is 1,000 big?\nIs 2,000 big?\nIs 3,000 big?\n", "a;\nb;\nc;\n"];
    let tabs = ["\tIt was dark.\n\tIt rained.\n\tHe left.\n", "all:\n\tmake a\n\tmake b\n\tmake c\n"];
    assert_all(Text, &[&brackets[..], &commas, &tabs].concat());
    assert_all(Text, &[include_str!("../../../README.md"), include_str!("../../../LICENSE"), include_str!("../container.rs")]);
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_header_marks_a_table_whatever_its_rows_hold(separator in "[,;\t|]", rows in "a[ab é,;\t|\"'\\[{:\r\n]{0,40}") {
        let text = format!("prompt{separator}completion\n{rows}");
        prop_assert_eq!(Container::of(Path::new("a"), text.as_bytes()), Table);
    }
}
