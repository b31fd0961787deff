//! Gives every parser damaged copies of valid inputs. It may refuse one, but must not panic.
//!
//! A case follows from its number and from the words in the parser's source. For a long run, with each outcome printed:
//!
//! ```sh
//! SHADELM_FUZZ=0..50000 scripts/test --lib fuzz::files::gguf -- --nocapture
//! ```

mod answers;
mod files;
mod mutate;

use anyhow::Result;
use fastrand::Rng;
use std::{
    env,
    panic::{AssertUnwindSafe, catch_unwind},
};

/// Runs the first `quick` cases, unless the environment names others. A case returns what it would like to have printed.
fn run(quick: u64, case: impl Fn(&mut Rng) -> Result<String>) {
    let cases = env::var("SHADELM_FUZZ").map_or(0..quick, |range| {
        let (first, end) = range.split_once("..").expect("SHADELM_FUZZ is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let panics = |&number: &u64| {
        eprintln!("case {number}");
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(number))));
        outcome.map(|result| eprintln!("= {:?}", result.map_err(|error| format!("{error:#}")))).is_err()
    };
    let failed = Vec::from_iter(cases.filter(panics));
    assert!(failed.is_empty(), "these cases panicked: {failed:?}");
}

fn pick<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    &items[rng.usize(..items.len())]
}
