//! Who shares the cache's pages, and what happens when the device has no memory for more.

use super::{requests::*, *};
use crate::{
    Finish,
    generate::Failure,
    graph::{Backend, Capacity, Choice, Pool, Stats, Step, Timing, Value},
};
use anyhow::Result;
use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

#[test]
fn only_requests_with_one_salt_share_a_prefix() {
    let mut engine = engine(&DEVICES[0], &LLAMA, policy(4, true), 40);
    let request = greedy(&engine, Vec::from_iter(0..50), 3);
    let mut cached = |salts: &[u64]| {
        let requests = Vec::from_iter(salts.iter().map(|&cache_salt| Request { cache_salt, ..request.clone() }));
        Vec::from_iter(run(&mut engine, &requests).iter().map(|outputs| outputs[0].cached))
    };
    assert_eq!(cached(&[1, 2, 1]), [0, 0, 48]);
    assert_eq!(cached(&[0, 2, 3]), [0, 48, 0]);
}

/// A device with memory for fewer pages than its capacity says.
struct Cramped {
    device: Box<dyn Backend>,
    memory: Arc<AtomicUsize>,
    reserved: usize,
}

impl Backend for Cramped {
    fn reserve(&mut self, _: Pool, pages: usize) -> Result<usize> {
        self.reserved = pages.min(self.memory.load(Relaxed)).max(self.reserved);
        Ok(self.reserved)
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        assert!(step.slots_needed(Pool::Pages) <= self.reserved * PAGE, "a step names a page that has no memory");
        self.device.submit(step)
    }

    fn collect(&mut self, choices: &mut Vec<Choice>) -> Result<()> {
        self.device.collect(choices)
    }

    fn capacity(&self) -> Capacity {
        self.device.capacity()
    }

    fn read(&mut self, value: Value) -> Result<Option<Vec<f32>>> {
        self.device.read(value)
    }

    fn device(&self) -> &str {
        "cramped"
    }

    fn stats(&self) -> Stats {
        Stats::default()
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        Vec::new()
    }
}

fn cramped(device: &Device, pages: usize) -> (Engine, Arc<AtomicUsize>) {
    let (policy, memory) = (policy(8, true), Arc::new(AtomicUsize::new(pages)));
    let device = device.load(&LLAMA, &Settings::new(Math::Exact, 64, policy.picks(), 100 * PAGE)).unwrap();
    let backend = Box::new(Cramped { device, memory: memory.clone(), reserved: 0 });
    (Engine::new(backend, &LLAMA, CONTEXT, None, Generation::default()).with_policy(policy), memory)
}

#[test]
fn requests_take_turns_in_a_cache_that_cannot_grow() {
    let mut roomy = engine(&DEVICES[0], &LLAMA, policy(1, false), 10);
    let requests = mixed(&roomy, 16);
    let expected = Vec::from_iter(run(&mut roomy, &requests).iter().map(|outputs| tokens(outputs)));
    for (device, pages) in [(0, 7), (0, 8), (0, 13), (1, 9)] {
        let outputs = run(&mut cramped(&DEVICES[device], pages).0, &requests);
        assert_eq!(Vec::from_iter(outputs.iter().map(|outputs| tokens(outputs))), expected, "{pages} pages");
    }
}

#[test]
fn a_cache_that_cannot_grow_ends_a_long_answer_and_fails_only_a_long_prompt() {
    let (mut engine, memory) = cramped(&DEVICES[0], 3);
    let [long_answer, long_prompt, short] =
        [(10, 100), (100, 5), (5, 5)].map(|(length, count)| greedy(&engine, vec![7; length], count));
    let outputs = &run(&mut engine, &[long_answer])[0];
    assert_eq!((outputs.len(), outputs.last().unwrap().finish), (3 * PAGE - 10 + 1, Some(Finish::Length)));

    let [dropped, _] = [long_prompt.clone(), short].map(|request| engine.add(request).unwrap());
    let (outputs, failures): (Vec<_>, Vec<_>) = (0..20).flat_map(|_| engine.step().unwrap()).partition(Result::is_ok);
    let [Err(Failure { request, error })] = &failures[..] else { panic!("{failures:?}") };
    assert!(*request == dropped && error.to_string().contains("holds 48 tokens"), "{error}");
    assert_eq!(outputs.len(), 5);
    assert_refused(engine.forward(&[crate::Feed { sequence: 0, position: 0, tokens: &[7; 100] }]), &["out of memory"]);

    memory.store(100, Relaxed);
    assert_eq!(run(&mut engine, &[long_prompt])[0].len(), 5);
}
