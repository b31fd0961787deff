use super::*;
use crate::{
    testing::{assert_refused, fixture, reference, seeded},
    text::tests::BYTE_LEVEL,
};
use proptest::prelude::*;
use std::{
    fs,
    io::{Seek, SeekFrom},
};
use tempfile::{NamedTempFile, TempDir};

fn all(tokens: Tokens) -> Vec<u32> {
    tokens.get(0..tokens.len()).collect()
}

fn read(name: &str, bytes: &[u8], vocab: usize) -> Result<Vec<u32>> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    read_tokens(&folder.path().join(name), Some(&BYTE_LEVEL), vocab).map(all)
}

#[test]
fn text_gives_the_clean_files_tokens_whatever_ends_its_lines() {
    for text in ["b a\n\nc\n", "\u{feff}b a\r\n\r\nc\r\n", "b a\r\rc\r"] {
        assert_eq!(read("a.txt", text.as_bytes(), 300).unwrap(), [98, 256, 10, 10, 99, 10]);
    }
}

#[test]
fn a_line_end_is_never_cut_in_two_and_a_lone_cr_among_lines_stays() {
    let text = format!("a{}\rb", "\r\n".repeat(5 << 19));
    assert!(file::clean_pieces(&text).count() > 1 && file::clean(&text) == text.replace("\r\n", "\n"));
}

#[test]
fn text_may_start_with_a_brace() {
    assert_eq!(read("a.txt", b"{b}\n{}", 300).unwrap(), [123, 98, 125, 10, 123, 125]);
}

#[test]
fn shards_with_no_header_are_told_apart() {
    assert_eq!(read("a.bin", &[1, 0, 0, 0, 7, 1, 0, 0], 300).unwrap(), [1, 263]);
    assert_eq!(read("a.bin", &[1, 0, 5, 0, 7, 1, 0, 0], 300).unwrap(), [1, 5, 263, 0]);
}

#[test]
fn a_written_shard_has_the_bytes_of_llmcs() {
    let (original, copy) = (fixture("hf-gpt2/tokens.bin"), NamedTempFile::new().unwrap());
    write_shard(copy.path(), &all(read_tokens(&original, None, 203).unwrap()), 203).unwrap();
    assert_eq!(fs::read(&copy).unwrap(), fs::read(&original).unwrap());
    assert_refused(write_shard(copy.path(), &[1, 70_000], 203), &["token 1 is 70000"]);
    assert_eq!(fs::read(&copy).unwrap(), fs::read(&original).unwrap());
}

#[test]
fn bad_files_are_named_with_the_cause() {
    let shard = fs::read(fixture("hf-gpt2/tokens.bin")).unwrap();
    let cases: [(_, &[u8], _); 13] = [
        ("a.bin", &shard, "the model has 100 tokens"),
        ("a.bin", &shard[..shard.len() - 2], "truncated"),
        ("a.bin", &shard[..6], "truncated"),
        ("a.bin", &[&shard[..4], &[9], &shard[5..]].concat(), "version 9"),
        ("a.bin", &[1, 0, 5, 0, 100, 0], "token 2 is 100"),
        ("a.bin", &[1, 0, 5], "truncated"),
        ("a.txt", b"", "empty"),
        ("a.txt", b"\xff\xfea\0b\0", "not UTF-8"),
        ("a.txt", b"a\0b\0", "zero bytes"),
        ("a.txt", b"abz", "token 2 is 122"),
        ("a.xlsx", b"PK\x03\x04", "an Office document"),
        ("a.jsonl.gz", b"\x1f\x8b\x08\x00", "cannot read"),
        ("a.parquet", b"PAR1\x15\x04", "not a whole Parquet file"),
    ];
    for (name, bytes, cause) in cases {
        assert_refused(read(name, bytes, 100), &[name, cause]);
    }
    assert_refused(
        read_tokens(&Path::new(env!("CARGO_MANIFEST_DIR")).join("LICENSE"), None, 300),
        &["no tokenizer", "`Options::tokenizer`"],
    );
}

#[test]
#[cfg_attr(windows, ignore = "NTFS would write out the 4 GiB of zeros")]
fn a_shard_is_read_past_4_gib() {
    let (count, mut file) = ((1 << 30) + 2, NamedTempFile::new().unwrap());
    file.write_all(bytemuck::cast_slice(&[20_240_801, 7, count as u32])).unwrap();
    file.seek(SeekFrom::Start(1024 + 4 * (count as u64 - 1))).unwrap();
    file.write_all(&128_000u32.to_le_bytes()).unwrap();
    let tokens = read_tokens(file.path(), None, 128_256).unwrap();
    assert_eq!((tokens.len(), tokens.get(count - 2..count).collect()), (count, vec![0, 128_000]));
}

#[test]
#[ignore = "needs the reference data"]
fn llmcs_own_shard_is_read() {
    let tokens = all(read_tokens(&reference("data/tiny_shakespeare_val.bin"), None, 50_257).unwrap());
    assert_eq!((tokens.len(), &tokens[..3]), (32_768, &[50_256, 5962, 22_307][..]));
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_shard_survives_a_round_trip(vocab in prop::sample::select(&[2, 65_536, 65_537, 200_000u32][..]), ids: Vec<u32>) {
        let ids: Vec<_> = ids.iter().map(|id| id % vocab).chain([vocab - 1]).collect();
        let file = NamedTempFile::new().unwrap();
        write_shard(file.path(), &ids, vocab as usize).unwrap();
        prop_assert_eq!(all(read_tokens(file.path(), None, vocab as usize).unwrap()), ids);
    }
}
