use super::{
    coins::Coins,
    scheduler::{Goal, RequestId, Scheduler, Sequence},
    stops::Stops,
};
use crate::graph::{Capacity, Rule, Sampling, Step, Token};
use std::collections::{HashMap, HashSet, VecDeque};

#[test]
fn coins_are_llama2c_s() {
    let mut coins = Coins::new(42);
    for draw in [1456360119u32, 3359763283, 3393612768] {
        assert_eq!(coins.toss(), (draw >> 8) as f32 / 16777216.0);
    }
}

#[test]
fn text_ends_before_the_first_stop_however_it_is_cut() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut word =
            |most: usize| (0..random.usize(1..=most)).map(|_| random.choice(['a', 'b', 'é', '\n']).unwrap()).collect::<String>();
        let (stop, pieces) = (word(4), (0..6).map(|_| word(3)).collect::<Vec<_>>());
        let whole = pieces.concat();

        let (mut stops, mut shown) = (Stops::new(vec![stop.clone(), "never".into()]), String::new());
        let stopped = pieces.iter().enumerate().any(|(index, piece)| {
            let mut piece = piece.clone();
            let stopped = stops.filter(&mut piece, index + 1 == pieces.len());
            shown += &piece;
            stopped
        });
        assert_eq!((stopped, shown.as_str()), (whole.contains(&stop), whole.split(&stop).next().unwrap()), "{pieces:?} {stop:?}");
    }
}

#[test]
fn text_that_cannot_start_a_stop_is_not_held_back() {
    let (mut stops, mut piece) = (Stops::new(vec!["\n\n".into()]), "why?\n".to_owned());
    assert!(!stops.filter(&mut piece, false));
    assert_eq!(piece, "why?");
}

/// Plays the back end, with picks that come back up to three steps late. Every position must find its own sequence's
/// earlier tokens in its cells, and every sequence must get each of its picks once, also after it had to start over.
#[test]
fn sequences_keep_their_own_cells_and_get_all_their_picks() {
    let mut restarts = 0;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let capacity = Capacity { rows: random.usize(4..40), picks: random.usize(1..5), pages: 8, steps: random.usize(1..4) };
        let mut scheduler = Scheduler::new(capacity);
        // The positions whose rows must pick.
        let mut expected = HashMap::new();
        for id in 0..12 {
            let (length, count) = (random.usize(2..60), random.usize(1..69));
            let generate = Goal::Generate { sampling: Sampling::GREEDY, coins: Coins::new(1), count };
            let (goal, picks) =
                if random.bool() { (generate, length - 1..length - 1 + count) } else { (Goal::Score, 0..length - 1) };
            expected.insert(RequestId(id), picks);
            scheduler.add(Sequence { id: RequestId(id), tokens: vec![id as u32; length], goal });
        }

        let (mut step, mut owners, mut cells) = (Step::default(), Vec::new(), HashMap::new());
        let (mut flying, mut started) = (VecDeque::<Vec<RequestId>>::new(), HashSet::new());
        loop {
            if flying.len() == capacity.steps || !scheduler.next_step(&mut step, &mut owners) {
                let Some(landed) = flying.pop_front() else { break };
                landed.into_iter().for_each(|id| scheduler.tell(id, id.0 as u32));
                continue;
            }
            assert!(step.tokens.len() <= capacity.rows && step.picks.len() <= capacity.picks && step.cells_needed() <= 8 * 16);
            for span in &step.spans {
                let owner = match step.tokens[span.rows.start] {
                    Token::Id(id) => id,
                    Token::Picked => cells[&step.cell(span, span.position - 1)],
                };
                restarts += usize::from(span.position == 0 && !started.insert(owner));
                cells.extend(span.positions().map(|(_, position)| (step.cell(span, position), owner)));
                assert!((0..span.end()).all(|position| cells[&step.cell(span, position)] == owner));
            }
            for (pick, owner) in step.picks.iter().zip(&owners) {
                assert!(!matches!(pick.rule, Rule::Score(token) if u64::from(token) != owner.0));
                let position = step.spans.iter().flat_map(|span| span.positions()).find(|(row, _)| *row == pick.row).unwrap().1;
                assert_eq!(expected.get_mut(owner).unwrap().next(), Some(position));
            }
            flying.push_back(owners.clone());
            if random.u8(..50) == 0 {
                let id = RequestId(random.u64(..12));
                scheduler.cancel(id);
                expected.insert(id, 0..0);
            }
        }
        assert!(expected.values().all(|left| left.is_empty()), "{expected:?}");

        // Only a cache with every page free can take this.
        scheduler.add(Sequence { id: RequestId(99), tokens: vec![0; 8 * 16 + 1], goal: Goal::Score });
        assert!(scheduler.next_step(&mut step, &mut owners));
    }
    assert!(restarts > 20, "{restarts}");
}

#[test]
fn requests_that_could_each_fill_the_cache_still_run_together() {
    let mut scheduler = Scheduler::new(Capacity { rows: 64, picks: 4, pages: 8, steps: 1 });
    for id in 0..4 {
        let goal = Goal::Generate { sampling: Sampling::GREEDY, coins: Coins::new(1), count: 120 };
        scheduler.add(Sequence { id: RequestId(id), tokens: vec![0; 8], goal });
    }
    let mut owners = Vec::new();
    assert!(scheduler.next_step(&mut Step::default(), &mut owners) && owners.len() == 4);
}

#[test]
fn chunks_shrink_deep_in_a_context() {
    let mut scheduler = Scheduler::new(Capacity { rows: 512, picks: 1, pages: 4096, steps: 1 });
    let goal = Goal::Generate { sampling: Sampling::GREEDY, coins: Coins::new(1), count: 1 };
    scheduler.add(Sequence { id: RequestId(0), tokens: vec![0; 65536], goal });
    let (mut step, mut owners, mut sizes) = (Step::default(), Vec::new(), Vec::new());
    while scheduler.next_step(&mut step, &mut owners) {
        sizes.push(step.tokens.len());
    }
    assert_eq!((sizes[0], sizes[sizes.len() - 2], sizes.iter().sum()), (512, 64, 65536));
}
