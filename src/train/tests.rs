mod ranks;

use super::{folder, loader::DataLoader, state, *};
use crate::{
    Device, Math, Model, Options,
    cpu::CpuLearner,
    data::{corpus::Corpus, shuffle::shuffled, write_shard},
    graph::{Batch, Learner, Recompute, State, TrainSettings, Weight},
    testing::{assert_refused, fixture, seeded},
    verify::verify_backward,
};
use proptest::prelude::*;
use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

fn model() -> Model {
    Model::open(fixture("hf-gpt2").to_str().unwrap(), &Options::default()).unwrap()
}

/// Shards of these lengths, whose ids count up from 0 across them all.
fn counting(lengths: &[u32], job: Job) -> (DataLoader, Recipe) {
    counting_in_version(record::VERSION, lengths, job)
}

fn counting_in_version(version: u32, lengths: &[u32], job: Job) -> (DataLoader, Recipe) {
    let (folder, mut end) = (tempfile::tempdir().unwrap(), 0);
    for (index, length) in lengths.iter().enumerate() {
        write_shard(&folder.path().join(format!("{index}.bin")), &Vec::from_iter(end..end + length), 131).unwrap();
        end += length;
    }
    let (seq, job) = (job.seq.unwrap(), Job { data: vec![folder.path().join("*.bin")], ..job });
    let data = DataLoader::read(&job, 1, &model(), version).unwrap();
    let recipe = job.recipe(1, seq, &data.train, &model(), &Options::default());
    (data, recipe)
}

fn targets(sequences: impl Iterator<Item = Batch>) -> Vec<u32> {
    sequences.flat_map(|sequence| sequence.targets).collect()
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn each_epoch_is_a_permutation(count in 1..3000usize, epoch in 0..5usize, seed: u64) {
        let mut order = Vec::from_iter((0..count).map(|place| shuffled(epoch * count + place, count, seed)));
        order.sort();
        prop_assert!(order.into_iter().eq(0..count));
    }

    #[test]
    fn every_token_is_trained_once_an_epoch_or_held_out(
        first in 30..60u32, others in prop::collection::vec(2..20u32, 0..3), seq in 1..6usize, batch in 1..5usize, epochs in 1..4usize,
    ) {
        let lengths = [&[first], &others[..]].concat();
        let (data, recipe) = counting(&lengths, Job { seq: Some(seq), batch, epochs: epochs as f32, ..Job::default() });
        let mut times = vec![0; lengths.iter().sum::<u32>() as usize];
        (1..=recipe.steps).flat_map(|step| targets(data.step(&recipe, step, 0))).for_each(|id| times[id as usize] += 1);
        let held = targets(data.validation(&recipe, 0));
        held.iter().for_each(|&id| times[id as usize] += epochs);
        let expected = lengths.iter().flat_map(|&length| (0..length).map(|index| if index == 0 { 0 } else { epochs }));
        prop_assert!(!held.is_empty());
        prop_assert_eq!(times, Vec::from_iter(expected));
    }
}

#[test]
fn the_order_changes_with_the_epoch_and_the_seed() {
    let order = |epoch: usize, seed| Vec::from_iter((0..1000).map(|place| shuffled(epoch * 1000 + place, 1000, seed)));
    for other in [order(1, 1), order(0, 2), Vec::from_iter(0..1000)] {
        assert!(order(0, 1).iter().zip(other).filter(|&(&a, b)| a == b).count() < 10);
    }
}

#[test]
fn unshuffled_batches_are_llm_c_s() {
    let job = Job { seq: Some(3), batch: 2, steps: Some(6), no_shuffle: true, val_every: Some(0), ..Job::default() };
    // The second shard's last batch fits exactly.
    let (data, recipe) = counting(&[18, 13], job);
    for (step, first) in (1..).zip([1, 7, 19, 25, 1, 7]) {
        assert_eq!(targets(data.step(&recipe, step, 0)), Vec::from_iter(first..first + 6));
    }
}

#[test]
fn nothing_that_one_pass_in_order_reads_is_held_out() {
    let (data, recipe) = counting(&[103], Job { seq: Some(5), batch: 2, steps: Some(10), no_shuffle: true, ..Job::default() });
    assert_eq!(targets(data.step(&recipe, 10, 0)), Vec::from_iter(91..=100));
    assert_eq!(targets(data.validation(&recipe, 0)), [101, 102]);
}

#[test]
fn validation_draws_on_all_files_unless_an_earlier_format_saved_the_run() {
    for (version, expected) in [(2, [40, 81, 122]), (1, [120, 121, 122])] {
        let (data, recipe) =
            counting_in_version(version, &[41; 3], Job { seq: Some(1), batch: 1, val_batches: 3, ..Job::default() });
        assert_eq!(targets(data.validation(&recipe, 0)), expected);
    }
}

#[test]
fn the_learning_rate_warms_up_and_then_follows_its_schedule() {
    let cases = [
        (Schedule::Constant, [0.5, 1.0, 1.0, 1.0, 1.0]),
        (Schedule::Linear, [0.5, 1.0, 1.0, 2.0 / 3.0, 1.0 / 3.0]),
        (Schedule::Cosine, [0.5, 1.0, 1.0, 0.75, 0.25]),
    ];
    for (schedule, expected) in cases {
        let recipe = Job { schedule, lr: Some(1.0), warmup: Some(2), steps: Some(5), ..Job::default() }.recipe(
            1,
            1,
            &Corpus::new(Vec::new(), 1),
            &model(),
            &Options::default(),
        );
        assert_eq!([1, 2, 3, 4, 5].map(|step| recipe.update(step).lr), expected);
    }
}

fn train(out: &Path, stop_after: usize) {
    let data = vec![fixture("hf-gpt2/tokens.bin")];
    let job = Job { data, out: out.into(), resume: true, seq: Some(32), accumulate: 2, epochs: 3.0, ..Job::default() };
    let (stop, device) = (AtomicBool::new(false), Device::Cpu { fallback: None });
    let mut trainer = Trainer::new(model(), &device, &Options::default(), &job).unwrap();
    assert_refused(Trainer::new(model(), &device, &Options::default(), &job), &["another process"]);
    let watch = |event| {
        if matches!(event, Event::Measured { metric, .. } if metric.step() == stop_after) {
            stop.store(true, Ordering::Relaxed);
        }
    };
    trainer.run(&stop, watch).unwrap();
}

fn files(folder: &Path) -> std::collections::BTreeMap<std::ffi::OsString, Vec<u8>> {
    let files = fs::read_dir(folder).unwrap().map(Result::unwrap).filter(|file| file.file_name() != folder::BEST);
    files.map(|file| (file.file_name(), fs::read(file.path()).unwrap())).collect()
}

/// A kill seldom lands between two renames, so each such moment is laid out here.
#[test]
fn a_save_cut_short_at_any_file_resumes_to_the_same_bits() {
    let [whole, earlier, later] = [usize::MAX, 2, 6].map(|stop_after| {
        let folder = tempfile::tempdir().unwrap();
        train(folder.path(), stop_after);
        files(folder.path())
    });
    assert!(earlier != later && later != whole);
    let moments = (0..=later.len()).map(|moved| (".saved", moved)).chain([(".saving", 0)]);
    for (staging, moved) in moments {
        let folder = tempfile::tempdir().unwrap();
        let (out, staging) = (folder.path(), folder.path().join(staging));
        fs::create_dir(&staging).unwrap();
        earlier.iter().for_each(|(name, bytes)| fs::write(out.join(name), bytes).unwrap());
        for (index, (name, bytes)) in later.iter().enumerate() {
            fs::write(
                if index < moved || name == "metrics.jsonl" || name == tensorboard::EVENTS { out } else { &staging }.join(name),
                bytes,
            )
            .unwrap();
        }
        train(out, usize::MAX);
        assert!(files(out) == whole, "{} after {moved} files", staging.display());
    }
}

#[test]
fn a_failed_save_leaves_the_folder_as_it_was() {
    let out = tempfile::tempdir().unwrap();
    folder::commit(out.path(), |staging| Ok(fs::write(staging.join("a"), "old")?)).unwrap();
    let failed = folder::commit(out.path(), |staging| {
        fs::write(staging.join("a"), "new")?;
        anyhow::bail!("no room")
    });
    assert_refused(failed, &["no room"]);
    assert_eq!(files(out.path()), [("a".into(), b"old".into())].into());
}

#[test]
fn verify_names_the_gradient_that_differs_or_is_not_finite() {
    let graph = model().graph;
    let graph = graph.differentiate(&graph.all_weights(), Recompute::Cheap).unwrap();
    let settings = TrainSettings { math: Math::Exact, rows: 5, longest: 5, memory: None, keep_values: true, profile: false };
    let name = "transformer.h.1.mlp.c_fc.weight";
    let weight = Weight(graph.weights().iter().position(|weight| weight.name == name).unwrap());
    for (stray, says) in [(0.0, None), (1.0, Some("differs by")), (f32::NAN, Some("is not finite"))] {
        let mut learner = CpuLearner::new(&graph, &settings).unwrap();
        learner.write_state(weight, State::Gradient, &vec![stray; graph[weight].size() / 4]).unwrap();
        let report = verify_backward(&mut learner, &graph, &settings, &Batch::predicting(&[3, 1, 4, 1, 5, 9])).unwrap();
        assert!(report.compared > graph.weights().len());
        match (report.first_difference.map(|difference| difference.to_string()), says) {
            (Some(found), Some(says)) => assert!(found.contains(name) && found.contains(says), "{found}"),
            (found, says) => assert_eq!(found.as_deref(), says),
        }
    }
}

#[test]
fn a_save_takes_no_more_than_the_room_that_is_asked_for() {
    let (out, graph) = (tempfile::tempdir().unwrap(), model().graph);
    train(out.path(), 1);
    let written = files(out.path()).values().map(|bytes| bytes.len() as u64).sum::<u64>();
    let [size, _] = state::save_sizes(&graph.differentiate(&graph.trainable(), Recompute::Cheap).unwrap(), 203);
    assert!((written..written + (300 << 10)).contains(&size), "{size} for {written}");
    assert!(folder::free_space(out.path()).is_some());

    folder::check_room(out.path(), size, [size, 0], false).unwrap();
    assert_refused(folder::check_room(out.path(), size - 1, [size, 0], false), &["free, and saving needs", "Job::out"]);
    assert_refused(folder::check_room(out.path(), size, [size, 1], false), &["saving needs"]);
    assert_refused(folder::check_room(out.path(), 2 * size - 1, [size, 0], true), &["`Job::save_every = 0`"]);
}
