//! Process groups whose ranks are threads.

use super::{
    super::{group::Communicator, launch::*},
    *,
};
use crate::{DeviceChoice, Result, gpu::Kernels, testing::read_json, verify::largest_error};
use anyhow::ensure;
use std::{sync::mpsc, thread};

/// A channel to and from each rank.
struct Channels(Vec<mpsc::Sender<Vec<u8>>>, Vec<mpsc::Receiver<Vec<u8>>>);

impl Communicator for Channels {
    fn all_gather(&mut self, bytes: &[u8]) -> Vec<Vec<u8>> {
        self.0.iter().for_each(|rank| rank.send(bytes.to_vec()).unwrap());
        self.1.iter().map(|rank| rank.recv().unwrap()).collect()
    }

    fn all_reduce(&mut self, values: &mut [f32]) {
        let all =
            Vec::from_iter(self.all_gather(bytemuck::cast_slice(values)).iter().map(|bytes| bytemuck::pod_collect_to_vec(bytes)));
        values.iter_mut().enumerate().for_each(|(at, value)| *value = all.iter().map(|terms: &Vec<f32>| terms[at]).sum());
    }
}

fn on_ranks<T: Send>(size: usize, work: impl Fn(&ProcessGroup) -> T + Sync) -> Vec<T> {
    let mut links = Vec::from_iter((0..size).map(|_| Channels(Vec::new(), Vec::new())));
    for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
        let (sender, receiver) = mpsc::channel();
        links[from].0.push(sender);
        links[to].1.push(receiver);
    }
    let work = &work;
    thread::scope(|scope| {
        let ranks =
            links.into_iter().enumerate().map(|(rank, link)| scope.spawn(move || work(&ProcessGroup::new(rank, size, link))));
        Vec::from_iter(ranks).into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// One rank's run.
#[derive(Clone)]
struct Run {
    job: Job,
    options: Options,
    stop_after: Option<usize>,
}

impl Run {
    /// It has 19 sequences to train on and one for validation, so some ranks get none in its last step.
    fn new(out: &Path) -> Self {
        let (data, out) = (vec![fixture("hf-gpt2/tokens.bin")], out.into());
        let job = Job { data, out, resume: true, batch: 1, accumulate: 2, seq: Some(56), lr: Some(1e-3), ..Job::default() };
        Self { job, options: Options { device: DeviceChoice::Cpu, math: Math::Exact, ..Options::default() }, stop_after: None }
    }

    /// The losses and norms. Only rank 0 gets an output folder that can be made.
    fn on(mut self, group: &ProcessGroup) -> Result<(Vec<f32>, MicroBatch)> {
        if !group.is_main() {
            self.job.out = fixture("hf-gpt2/config.json/out");
        }
        let device = Device::open(&self.options.device, &Kernels::Only(Default::default()))?;
        let mut trainer = Trainer::distributed(group, model(), &device, &self.options, &self.job)?;
        let (stop, mut numbers) = (AtomicBool::new(false), Vec::new());
        trainer.run(&stop, |event| match event {
            Event::Measured { metric: Metric::Step { step, loss, grad_norm, .. }, .. } => {
                numbers.extend([loss, grad_norm]);
                stop.fetch_or(self.stop_after == Some(step), Ordering::Relaxed);
            }
            Event::Measured { metric: Metric::Validation { val_loss, .. }, .. } => numbers.push(val_loss),
            _ => assert!(group.is_main()),
        })?;
        Ok((numbers, trainer.micro_batch()))
    }
}

#[test]
fn three_ranks_on_either_back_end_equal_one_with_three_times_the_batch() {
    let adapter = Lora { rank: Some(4), ..Lora::default() };
    for (optimizer, lora, second) in [
        (Optimizer::Adamw, Lora::default(), DeviceChoice::Cpu),
        (Optimizer::Muon, Lora::default(), DeviceChoice::Cpu),
        (Optimizer::Adamw, adapter, DeviceChoice::Gpu),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let run = |name: &str, batch, device: &DeviceChoice| {
            let mut run = Run::new(&folder.path().join(name));
            (run.job.batch, run.job.optimizer, run.job.lora, run.options.device) =
                (batch, optimizer, lora.clone(), device.clone());
            run
        };
        let (expected, _) = run("one", 3, &DeviceChoice::Cpu).on(&ProcessGroup::single()).unwrap();
        let ranks = on_ranks(3, |group| {
            run("three", 1, if group.rank() == 1 { &second } else { &DeviceChoice::Cpu }).on(group).unwrap().0
        });
        assert_eq!(expected.len(), 2 + 2 * 4);
        for found in &ranks {
            assert!(found.len() == expected.len() && largest_error(found, &expected, 1) < 1e-4, "{found:?}\n{expected:?}");
        }
        assert!(ranks[0] == ranks[2]);
    }
}

#[test]
fn two_ranks_equal_one_with_twice_the_pairs_in_dpo() {
    let folder = tempfile::tempdir().unwrap();
    let run = |group: &ProcessGroup, batch: usize| {
        let (Run { job, options, .. }, data) =
            (Run::new(&folder.path().join(batch.to_string())), vec![fixture("tuning/pairs.jsonl")]);
        let job = Job { val: data.clone(), data, batch, accumulate: 1, seq: None, steps: Some(5), sample_every: Some(0), ..job };
        let model = Model::open(fixture("tuning/base").to_str().unwrap(), &options).unwrap();
        let mut trainer = Trainer::distributed(group, model, &Device::Cpu { fallback: None }, &options, &job).unwrap();
        let mut margins = Vec::new();
        let watch = |event| margins.extend(if let Event::Measured { metric, .. } = event { metric.preference() } else { None });
        trainer.run(&false.into(), watch).unwrap();
        Vec::from_iter(margins.into_iter().map(|preference| preference.margin))
    };
    let expected = run(&ProcessGroup::single(), 8);
    for found in on_ranks(2, |group| run(group, 4)) {
        assert!(found.len() == 7 && largest_error(&found, &expected, 1) < 1e-4, "{found:?}\n{expected:?}");
    }
}

#[test]
fn any_rank_stops_the_run_and_only_as_many_resume_it_to_the_same_bits() {
    let [broken, unbroken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let run = |out: &Path, group: &ProcessGroup, stop_after: Option<usize>| {
        let mut run = Run::new(out);
        (run.job.optimizer, run.stop_after) = (Optimizer::Muon, stop_after.filter(|_| group.rank() == 1));
        run.on(group)
    };
    on_ranks(2, |group| run(broken.path(), group, Some(2)).unwrap());
    assert_eq!(read_json(&broken.path().join("training.json"))["step"], 2);
    for ranks in [1, 3] {
        on_ranks(ranks, |group| assert_refused(run(broken.path(), group, None), &["had 2 rank(s)", "mpirun -n 2"]));
    }
    for out in [&broken, &unbroken] {
        on_ranks(2, |group| run(out.path(), group, None).unwrap());
    }
    assert!(files(broken.path()) == files(unbroken.path()));
}

#[test]
fn what_is_wrong_on_one_rank_is_named_on_all() {
    type Fault = fn(&mut Run);
    let faults: [(Fault, &[&str]); 4] = [
        (|run| run.job.lr = Some(0.5), &["rank 1", "Recipe::lr"]),
        (|run| run.job.data = vec![fixture("hf-llama3/tokens.bin")], &["rank 1", "Job::data"]),
        (|run| run.job.data = vec![fixture("absent.bin")], &["absent.bin"]),
        (|run| run.options.memory = Some(1000), &["does not fit on rank 1"]),
    ];
    for (fault, words) in faults {
        let out = tempfile::tempdir().unwrap();
        on_ranks(2, |group| {
            let mut run = Run::new(out.path());
            if group.rank() == 1 {
                fault(&mut run);
            }
            assert_refused(run.on(group), words);
        });
    }
}

#[test]
fn a_failure_in_the_middle_of_the_sums_ends_every_rank() {
    on_ranks(3, |group| {
        let summed = (0..4).try_for_each(|layer| {
            ensure!((group.rank(), layer) != (1, 2), "the device was lost");
            group.all_reduce(&mut [1.0])
        });
        assert_refused(
            group.all_succeed(summed),
            &[if group.rank() == 1 { "the device was lost" } else { "rank 1: the device was lost" }],
        );
        assert_refused(group.all_gather(()), &["rank 1: the device was lost"]);
    });
}

#[test]
fn all_ranks_take_the_micro_batch_that_the_smallest_needs() {
    let (graph, device) = (model().graph, Device::Cpu { fallback: None });
    let needed = Stepper::new(&ProcessGroup::single(), &graph, &device, &Options::default(), 56, [MicroBatch::whole(2)])
        .unwrap()
        .learner()
        .stats()
        .bytes;
    let out = tempfile::tempdir().unwrap();
    on_ranks(2, |group| {
        let mut run = Run::new(out.path());
        (run.job.batch, run.job.steps, run.options.memory) = (4, Some(1), (group.rank() == 1).then_some(needed));
        assert_eq!(run.on(group).unwrap().1, MicroBatch::whole(2));
    });
}

#[test]
fn a_local_rank_counts_the_ranks_on_its_machine_and_its_cores() {
    let placements = [("a", "0-7"), ("b", "0-7"), ("a", "8-15"), ("a", "0-7")]
        .map(|(machine, cores)| Placement { machine: Some(machine.into()), cores: Some(cores.into()) });
    let locals = [(0, 3, 2), (0, 1, 1), (1, 3, 1), (2, 3, 2)].map(|(index, on_machine, on_cores)| LocalRank {
        index,
        on_machine,
        on_cores,
    });
    assert_eq!([0, 1, 2, 3].map(|rank| LocalRank::of(rank, &placements)), locals);
}
