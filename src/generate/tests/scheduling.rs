//! The scheduler with no model: a stand-in plays the back end, and checks every slot that a step reads.

use super::*;
use crate::{
    generate::{
        prompt_lookup::PromptLookup,
        scheduler::Scheduler,
        sequence::{PickOwner, SamplingParams, Sequence, Task},
    },
    graph::{Capacity, LogitsProcessor, Pool, Rule, Sampling, Step, Token, pages_for_window},
};
use std::collections::{HashMap, HashSet, VecDeque};

const ROOMY: Capacity = Capacity {
    rows: 512,
    picks: 8,
    pages: 4096,
    window: 0,
    window_pages: 0,
    states: 0,
    short_context: usize::MAX,
    steps: 1,
    mixed_prefill_rows: 64,
};

fn generating(id: u64, prompt: Vec<u32>, count: usize, processor: LogitsProcessor) -> Sequence {
    let params = SamplingParams { count, sampling: Sampling::default(), rng: Xorshift::new(id + 1), processor, top: 0 };
    Sequence::new(RequestId(id), prompt, Task::Generate(params))
}

fn chain(before: u64, token: u32) -> u64 {
    Rng::with_seed(before ^ u64::from(token)).u64(..)
}

/// Mostly repeats what came three tokens ago. Otherwise, the token depends on all earlier ones and on the random number.
fn model(text: &[u32], uniform: f32) -> u32 {
    let mixed = chain(text.iter().copied().fold(0, chain), uniform.to_bits());
    if text.len() < 3 || mixed.is_multiple_of(9) { (mixed >> 8) as u32 % 50 } else { text[text.len() - 3] }
}

#[derive(Clone, Copy)]
struct KvSlot {
    fed: u32,
    /// As keys and values do, it depends on all the tokens up to here.
    state: u64,
    picked: Option<u32>,
    is_long: bool,
}

#[derive(Default)]
struct StandIn {
    slots: HashMap<usize, KvSlot>,
    /// A row sees this many positions of `window_slots`.
    window: usize,
    short_context: usize,
    window_slots: HashMap<usize, u64>,
    /// `None` if no layer is recurrent.
    states: Option<HashMap<u32, u64>>,
}

impl StandIn {
    fn new(capacity: Capacity) -> Self {
        Self {
            window: capacity.window,
            short_context: capacity.short_context,
            states: (capacity.states > 0).then(HashMap::new),
            ..Self::default()
        }
    }

    /// As in a real layer, every row is stored before any is read.
    fn check_windows_and_states(&mut self, step: &Step) {
        let expected = |span, position| self.slots[&step.slot(span, position)].state;
        let rows = || step.spans.iter().flat_map(|span| span.positions().map(move |(_, position)| (span, position)));
        if self.window > 0 {
            self.window_slots.extend(rows().map(|(span, at)| (step.slot_in(Pool::WindowPages, span, at), expected(span, at))));
            for (span, position) in rows() {
                for at in (position + 1).saturating_sub(self.window)..=position {
                    assert_eq!(self.window_slots[&step.slot_in(Pool::WindowPages, span, at)], expected(span, at));
                }
            }
        }
        let Some(states) = &mut self.states else { return };
        for span in &step.spans {
            assert_eq!(step.spans.iter().filter(|other| [other.state.from, other.state.to].contains(&span.state.to)).count(), 1);
            assert!(span.position == 0 || states[&span.state.from] == expected(span, span.position - 1));
            states.insert(span.state.to, expected(span, span.end() - 1));
        }
    }

    fn run(&mut self, step: &Step) -> Vec<u32> {
        let (mut written, is_long) = (HashSet::new(), step.length() > self.short_context);
        for span in &step.spans {
            for (row, position) in span.positions() {
                let before = position.checked_sub(1).map(|before| self.slots[&step.slot(span, before)]);
                let fed = if let Token::Id(id) = step.tokens[row] { id } else { before.unwrap().picked.unwrap() };
                let state = chain(before.map_or(0, |before| before.state), fed);
                self.slots.insert(step.slot(span, position), KvSlot { fed, state, picked: None, is_long });
                assert!(written.insert(step.slot(span, position)), "two rows write one slot");
            }
        }
        self.check_windows_and_states(step);
        let choose = |pick: &crate::graph::Pick| {
            let span = step.spans.iter().find(|span| span.rows.contains(&pick.row)).unwrap();
            let position = span.position + pick.row - span.rows.start;
            let (slots, mut state) = (Vec::from_iter((0..=position).map(|at| self.slots[&step.slot(span, at)])), 0);
            for slot in &slots {
                state = chain(state, slot.fed);
                assert_eq!(slot.state, state, "a slot was made after other tokens");
                assert_eq!(slot.is_long, is_long, "a slot was made with other frequencies");
            }
            assert!(matches!(pick.rule, Rule::Score(_)) || is_long == (position >= self.short_context));
            let token = match pick.rule {
                Rule::Score(token) => token,
                Rule::Sample(draw) => model(&Vec::from_iter(slots.iter().map(|slot| slot.fed)), draw.uniform),
            };
            self.slots.get_mut(&step.slot(span, position)).unwrap().picked = Some(token);
            token
        };
        step.picks.iter().map(choose).collect()
    }
}

/// A request's whole text, and how much of it the host has.
struct Expected {
    text: Vec<u32>,
    known: usize,
    masked: bool,
}

/// Its prompt starts as some earlier text does. A mask is the number of tokens that were known when it was set.
fn random_request(random: &mut Rng, id: u64, texts: &[Vec<u32>]) -> (Sequence, Expected) {
    let mut text = random.choice(texts).cloned().unwrap_or_default();
    text.truncate(random.usize(..70));
    text.extend((0..random.usize(if text.len() < 2 { 2..40 } else { 0..9 })).map(|_| random.u32(..50)));
    if random.u8(..6) == 0 {
        return (Sequence::new(RequestId(id), text.clone(), Task::Score { top: 0 }), Expected { text, known: 1, masked: false });
    }
    let (known, count, masked) = (text.len(), random.usize(1..50), random.u8(..5) == 0);
    let processor = LogitsProcessor { mask: masked.then(|| [known as u32].into()), ..LogitsProcessor::default() };
    let (sequence, mut rng) = (generating(id, text.clone(), count, processor), Xorshift::new(id + 1));
    (0..count).for_each(|_| text.push(model(&text, rng.next_uniform())));
    (sequence, Expected { text, known, masked })
}

/// Requests come and are cancelled at random, picks come back up to three steps late, and the cache is often too small.
#[test]
fn every_sequence_gets_the_tokens_that_it_would_get_alone() {
    for (sliding, recurrent) in [(false, false), (true, false), (false, true), (true, true)] {
        run_random_requests(sliding, recurrent);
    }
}

fn run_random_requests(sliding: bool, recurrent: bool) {
    let (mut restarts, mut reused, mut wrong_guesses) = (0, 0, 0);
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let policy = Policy {
            batch: random.usize(1..6),
            reuse_prefixes: seed % 4 > 0,
            speculate: seed % 3 > 0,
            responsive: random.bool(),
        };
        let (rows, pages, steps) = (random.usize(4..60), random.usize(8..16), random.usize(1..4));
        let (picks, mixed_prefill_rows) = (random.usize(1..12), random.usize(1..20));
        let window = if sliding { random.usize(1..50) } else { 0 };
        let window_pages = if sliding { pages_for_window(window) + random.usize(..12) } else { 0 };
        let states = if recurrent { random.usize(1..9) } else { 0 };
        let short_context = if seed % 5 == 0 { random.usize(10..70) } else { usize::MAX };
        let capacity = Capacity { rows, picks, pages, window, window_pages, states, short_context, steps, mixed_prefill_rows };
        let (mut scheduler, mut device) = (Scheduler::new(capacity, policy), StandIn::new(capacity));
        let (mut texts, mut live, mut reached) = (Vec::new(), BTreeMap::new(), HashMap::new());
        let (mut step, mut owners, mut in_flight) = (Step::default(), Vec::new(), VecDeque::<Vec<(PickOwner, u32)>>::new());
        while texts.len() < 12 || !live.is_empty() {
            if texts.len() < 12 && (live.is_empty() || random.u8(..8) == 0) {
                let (sequence, expected) = random_request(&mut random, texts.len() as u64, &texts);
                texts.push(expected.text.clone());
                live.insert(sequence.id, expected);
                scheduler.add(sequence);
            }
            while in_flight.len() < steps && scheduler.schedule(&mut step, &mut owners) {
                assert!(step.tokens.len() <= rows && step.picks.len() <= capacity.picks);
                assert!(Pool::ALL.iter().all(|&pool| step.slots_needed(pool) <= capacity.of(pool).max(1) * pool.slots()));
                assert!(step.pages.len() <= capacity.listed_pages());
                for (pick, owner) in owners.iter().enumerate() {
                    let mask = step.processor(pick).map(|processor| processor.mask.as_ref().unwrap()[0] as usize);
                    assert_eq!(mask, live[&owner.request].masked.then_some(owner.position + 1));
                    let span = step.spans.iter().find(|span| span.rows.contains(&step.picks[pick].row)).unwrap();
                    restarts += usize::from(reached.insert(owner.request, span.position) > Some(span.position));
                }
                in_flight.push_back(owners.iter().copied().zip(device.run(&step)).collect());
            }
            assert_eq!(scheduler.aborted, [], "seed {seed}");
            for (owner, token) in in_flight.pop_front().expect("no request can go on") {
                let Some(Expected { text, known, masked }) = live.get_mut(&owner.request) else { continue };
                if !scheduler.postprocess(owner, token) {
                    wrong_guesses += 1;
                    continue;
                }
                assert_eq!((owner.position + 1, token), (*known, text[*known]), "seed {seed}");
                assert!(owner.cached < *known && (policy.reuse_prefixes || owner.cached == 0));
                reused += owner.cached;
                *known += 1;
                if *masked {
                    assert!(!scheduler.set_mask(owner.request, Some([*known as u32].into()), false));
                }
                if *known == text.len() {
                    scheduler.remove(owner.request);
                    live.remove(&owner.request);
                }
            }
            let id = RequestId(random.u64(..400));
            live.remove(&id);
            scheduler.remove(id);
            if random.u8(..200) == 0 {
                scheduler.reset_prefix_cache();
            }
        }
        let usage = scheduler.usage();
        assert_eq!((usage.running, usage.waiting, usage.held_pages), (0, 0, 0));

        // Only a cache with no page held or promised can take this.
        scheduler.add(Sequence::new(RequestId(99), vec![0; pages * PAGE + 1], Task::Score { top: 0 }));
        assert!(scheduler.schedule(&mut step, &mut owners));
    }
    assert!(restarts > 20 && reused > 1000 && wrong_guesses > 100, "{restarts} {reused} {wrong_guesses}");
}

/// Plans a step whose picks all come back as 0, and returns the rows of each of its spans.
fn spans(scheduler: &mut Scheduler) -> Vec<usize> {
    let (mut step, mut owners) = (Step::default(), Vec::new());
    scheduler.schedule(&mut step, &mut owners);
    owners.into_iter().for_each(|owner| assert!(scheduler.postprocess(owner, 0)));
    step.spans.iter().map(|span| span.rows.len()).collect()
}

fn scheduler_with(capacity: Capacity, prompts: &[(u32, usize)], count: usize) -> Scheduler {
    let mut scheduler = Scheduler::new(capacity, Policy { speculate: false, ..policy(8, true) });
    for (id, &(token, length)) in (0..).zip(prompts) {
        scheduler.add(generating(id, vec![token; length], count, LogitsProcessor::default()));
    }
    scheduler
}

#[test]
fn requests_that_could_each_fill_the_cache_still_run_together() {
    assert_eq!(spans(&mut scheduler_with(Capacity { pages: 8, ..ROOMY }, &[(0, 8); 4], 120)), [8; 4]);
}

#[test]
fn chunks_shrink_deep_in_a_context() {
    let mut scheduler = scheduler_with(ROOMY, &[(0, 65536)], 1);
    let sizes: Vec<_> = std::iter::from_fn(|| spans(&mut scheduler).pop()).collect();
    assert_eq!((sizes[0], sizes[sizes.len() - 2], sizes.iter().sum()), (512, 64, 65536));
}

#[test]
fn a_long_prompt_holds_up_neither_a_short_one_nor_its_decoding() {
    let mut scheduler = scheduler_with(ROOMY, &[(1, 5000), (2, 100)], 50);
    assert_eq!([(); 4].map(|()| spans(&mut scheduler)), [vec![512], vec![100, 412], vec![1, 64], vec![1, 64]]);
}

#[test]
fn samples_of_one_prompt_run_it_once_and_hold_it_once() {
    let mut scheduler = scheduler_with(ROOMY, &[(1, 1000); 4], 50);
    assert_eq!([(); 2].map(|()| spans(&mut scheduler)), [vec![512], vec![488, 8, 8, 8]]);
    assert_eq!(scheduler.usage().held_pages, 1000 / PAGE + 4);
}

#[test]
fn idle_pages_stop_taking_memory_and_the_least_recently_used_go_first() {
    let mut scheduler = scheduler_with(ROOMY, &[], 1);
    let mut rows_run = |id, token| {
        scheduler.add(generating(id, vec![token; 321], 1, LogitsProcessor::default()));
        let rows = spans(&mut scheduler)[0];
        scheduler.remove(RequestId(id));
        assert!(scheduler.usage().cached_pages <= 512 + 21);
        rows
    };
    assert_eq!(rows_run(0, 0), 321);
    for token in 1..100 {
        assert_eq!([rows_run(0, token), rows_run(0, 0)], [321, 1]);
    }
    assert_eq!([rows_run(0, 90), rows_run(0, 1)], [1, 321]);
}

const HYBRID: Capacity = Capacity { window: 100, window_pages: 4096, states: 16, ..ROOMY };

/// Answers a prompt alone. Returns the rows that the prompt took, and the most slots of each pool that a step named.
fn answer(scheduler: &mut Scheduler, prompt: &[u32], count: usize) -> (usize, [usize; 3]) {
    scheduler.add(generating(0, prompt.to_vec(), count, LogitsProcessor::default()));
    let (mut step, mut owners, mut rows, mut slots) = (Step::default(), Vec::new(), 0, [0; 3]);
    while scheduler.schedule(&mut step, &mut owners) {
        rows += step.tokens.len();
        slots = Pool::ALL.map(|pool| slots[pool as usize].max(step.slots_needed(pool)));
        owners.iter().for_each(|&owner| assert!(scheduler.postprocess(owner, 0)));
    }
    scheduler.remove(RequestId(0));
    (rows - (count - 1), slots)
}

#[test]
fn windows_and_states_do_not_grow_with_a_sequence() {
    let (_, [slots, window_slots, states]) = answer(&mut scheduler_with(HYBRID, &[], 0), &[1; 20_000], 2000);
    assert!(slots >= 21_999 && window_slots <= 512 + 2 * 128 && states <= 4, "{slots} {window_slots} {states}");
}

#[test]
fn a_later_turn_goes_on_from_the_end_of_the_answer_or_of_the_prompt() {
    let (mut scheduler, prompt) = (scheduler_with(HYBRID, &[], 0), Vec::from_iter(1..=1000));
    assert_eq!(answer(&mut scheduler, &prompt, 500).0, 1000);
    assert_eq!(answer(&mut scheduler, &[&prompt[..], &[0; 500], &[7; 30]].concat(), 1).0, 1530 - 1488);
    // This template has dropped the answer's reasoning, and the prompt's last tokens with it.
    assert_eq!(answer(&mut scheduler, &[&prompt[..996], &[7; 30]].concat(), 1).0, 1026 - 992);
}

#[test]
fn a_shared_system_prompt_gets_a_checkpoint_when_it_comes_again() {
    let mut scheduler = scheduler_with(HYBRID, &[], 0);
    let rows = [2, 3, 4, 5].map(|token| answer(&mut scheduler, &[[1; 800], [token; 800]].concat(), 20).0);
    assert_eq!(rows, [1600, 1600, 800, 800]);
}

/// The steps that `text` takes after `prompt`, and the rows of wrong guesses.
fn cost(prompt: &[u32], text: &[u32]) -> (usize, usize) {
    let (mut drafts, mut known, mut steps, mut wasted) = (PromptLookup::new(false), prompt.to_vec(), 0, 0);
    while let rest @ [_, ..] = &text[known.len() - prompt.len()..] {
        let length = drafts.length().min(rest.len() - 1);
        let right = drafts.guesses(&known).take(length).zip(rest).take_while(|(guess, token)| guess == *token).count();
        (steps, wasted) = (steps + 1, wasted + length - right);
        for &token in &rest[..=right] {
            known.push(token);
            drafts.observe(&known);
        }
    }
    (steps, wasted)
}

#[test]
fn drafts_follow_a_quote_and_give_up_on_a_text_that_only_teases() {
    let prompt = Vec::from_iter(0..1000);
    assert_eq!(cost(&prompt, &prompt[100..800]), (105, 0));
    // Each quote ends just as it earns a draft.
    let teasing = Vec::from_iter(prompt.chunks(5).rev().flatten().copied());
    assert_eq!(cost(&prompt, &teasing), (1000, 3));
}
