use super::*;
use crate::{
    hub::mock::{COMMIT, Fault, Mock},
    testing::{assert_refused, fixture},
    text::tokenizer_files::{SETTINGS, TEMPLATE},
};
use std::fs;

fn mock() -> Mock {
    let real = [CONFIG, GENERATION, WEIGHTS].map(|name| (name, fs::read(fixture("hf-gpt2").join(name)).unwrap()));
    let others =
        [SETTINGS, TEMPLATE, TOKENIZER, "pytorch_model.bin"].map(|name| (name, format!("{{\"name\": \"{name}\"}}").into()));
    Mock::new(real.into_iter().chain(others))
}

fn get(mock: &Mock, id: &str, part: Part) -> Result<PathBuf> {
    fetch(&mock.hub, &Id::parse(id).unwrap(), part)
}

const ALL: [&str; 6] = [CONFIG, GENERATION, SETTINGS, TEMPLATE, TOKENIZER, WEIGHTS];

#[test]
fn only_needed_files_are_fetched_and_only_once() {
    let mut mock = mock();
    let snapshot = mock.hub.cache.join("models--owner--tiny/snapshots").join(COMMIT);
    for offline in [false, false, true] {
        mock.hub.offline = offline;
        assert_eq!(get(&mock, "owner/tiny", Part::Model).unwrap(), snapshot);
    }
    assert_eq!(mock.server().names_sent(), ALL);
    assert_eq!(crate::model::open::read(&snapshot).unwrap().config.vocab, 203);
}

#[test]
fn a_file_comes_with_those_that_are_read_beside_it() {
    for (id, part, sent) in [
        ("owner/tiny@v1", Part::Tokenizer, &ALL[..5]),
        ("owner/tiny:tokenizer.json", Part::Tokenizer, &ALL[2..5]),
        ("owner/tiny:pytorch_model.bin", Part::Model, &["pytorch_model.bin"]),
        ("hf.co/owner/tiny/blob/main/model.safetensors", Part::Model, &ALL),
        ("owner/tiny:config.json", Part::Model, &ALL),
    ] {
        let mock = mock();
        assert!(get(&mock, id, part).unwrap().exists());
        assert_eq!(mock.server().names_sent(), sent, "{id}");
    }
}

#[test]
fn a_sharded_model_in_a_folder_is_cached_once_it_has_every_shard() {
    let index = br#"{"weight_map": {"x": "a.bin", "y": "b.bin"}}"#.to_vec();
    let config = fs::read(fixture("hf-gpt2").join(CONFIG)).unwrap();
    let files =
        [("d/config.json", config), ("d/model.safetensors.index.json", index), ("d/a.bin", vec![1]), ("d/b.bin", vec![2])];
    let mut mock = Mock::new(files);
    get(&mock, "owner/tiny:d", Part::Model).unwrap();
    let shard = get(&mock, "owner/tiny:d/b.bin", Part::Model).unwrap();
    fs::remove_file(&shard).unwrap();
    mock.hub.offline = true;
    assert_refused(get(&mock, "owner/tiny:d", Part::Model), &["HF_HUB_OFFLINE", "no file d/b.bin"]);
    mock.hub.offline = false;
    assert_eq!(get(&mock, "owner/tiny:d", Part::Model).unwrap().join("b.bin"), shard);
    assert_eq!(fs::read(shard).unwrap(), [2]);
}

#[test]
fn a_partly_filled_cache_is_completed_or_refused() {
    let mock = mock();
    let id = Id::parse("owner/tiny").unwrap();
    mock.hub.fetch(&id, |snapshot| snapshot.get(CONFIG).and(snapshot.get(TOKENIZER)).and(snapshot.get(WEIGHTS))).unwrap();
    mock.server().faults.push_back(Fault::Status(404, ""));
    assert_refused(get(&mock, "owner/tiny", Part::Model), &[GENERATION]);
    mock.server().sent.clear();
    get(&mock, "owner/tiny", Part::Model).unwrap();
    assert_eq!(mock.server().names_sent(), [GENERATION, SETTINGS, TEMPLATE]);
}

#[test]
fn a_gguf_file_is_picked_by_its_name_or_its_type() {
    let names = ["m-BF16.gguf", "m.f16.gguf", "m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-Q5_0.gguf", "m-UD-Q5_0.gguf", "mmproj-F16.gguf"];
    let parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    let mock = Mock::new(names.into_iter().chain(parts).map(|name| (name, name)));
    for (tag, name) in [("F16", names[1]), ("Q4_K", names[2]), ("q4_k_m", names[3]), (names[4], names[4]), ("Q8_0", parts[0])] {
        assert_eq!(fs::read_to_string(get(&mock, &format!("owner/tiny:{tag}"), Part::Model).unwrap()).unwrap(), name);
    }
    assert_refused(get(&mock, "owner/tiny:Q5_0", Part::Model), &["several", "m-Q5_0.gguf, m-UD-Q5_0.gguf"]);
    assert_refused(get(&mock, "owner/tiny:Q6_K", Part::Model), &["no file Q6_K", "m-BF16.gguf, m-Q4_K.gguf"]);
    for part in [Part::Model, Part::Tokenizer] {
        assert_refused(get(&mock, "owner/tiny", part), &["owner/tiny:FILE", "m-BF16.gguf, m-Q4_K.gguf"]);
    }
}

#[test]
fn a_model_that_cannot_run_is_refused_before_its_weights_come() {
    let mock = mock();
    mock.server().files.insert(CONFIG.into(), br#"{"model_type": "mamba"}"#.into());
    let message = format!("{:#}", get(&mock, "owner/tiny", Part::Model).unwrap_err());
    assert!(message.starts_with("owner/tiny") && message.contains("mamba") && !message.contains(COMMIT), "{message}");
    assert_eq!(mock.server().names_sent(), [CONFIG, GENERATION]);
    mock.server().files.remove(WEIGHTS);
    assert_refused(get(&mock, "owner/tiny", Part::Model), &["safetensors", "pytorch_model.bin"]);
}

#[test]
fn a_gguf_file_that_cannot_run_is_refused_by_its_header() {
    let mut good = fs::read(fixture("gguf-q8_0/model.gguf")).unwrap();
    good.resize(3 << 20, 0);
    let (mut bad, architecture) = (good.clone(), good.windows(5).position(|bytes| bytes == b"llama").unwrap());
    bad[architecture..][..5].copy_from_slice(b"mamba");
    let mock = Mock::new([("m-Q8_0.gguf", good), ("m-Q2_K.gguf", bad)]);
    assert_refused(get(&mock, "owner/tiny:Q2_K", Part::Model), &["owner/tiny:m-Q2_K.gguf", "mamba"]);
    assert_eq!(mock.server().bytes_sent, 1 << 20);
    assert_eq!(crate::model::open::read(&get(&mock, "owner/tiny:Q8_0", Part::Model).unwrap()).unwrap().format, "GGUF");
}

#[test]
fn every_part_of_a_split_file_is_fetched() {
    let names = ["model-00001-of-00003.gguf", "model-00002-of-00003.gguf", "model-00003-of-00003.gguf"];
    let mock = Mock::new(names.map(|name| (name, fs::read(fixture("gguf-split").join(name)).unwrap())));
    let first = get(&mock, &format!("owner/tiny:{}", names[1]), Part::Model).unwrap();
    assert_eq!(crate::model::open::read(&first).unwrap().config.vocab, 203);
}
