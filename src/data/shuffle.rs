//! A shuffle that needs no list: the item at any position is computed on its own.
//!
//! Saved runs rely on this order, so it must never change.

use xxhash_rust::xxh3::xxh3_64_with_seed;

const ROUNDS: usize = 6;

/// The item at `position` of an endless stream in which `0..count` is shuffled anew for each epoch.
pub fn shuffled(position: usize, count: usize, seed: u64) -> usize {
    let (epoch, mut index) = (position / count, position % count);
    let half = count.next_power_of_two().ilog2().div_ceil(2).max(1);
    let mask = (1 << half) - 1;
    // A Feistel network permutes the numbers of 2·half bits. Following its cycle back into range permutes `0..count`.
    loop {
        for round in 0..ROUNDS {
            let (left, right) = (index >> half, index & mask);
            let words = [epoch, round, right].map(|word| (word as u64).to_le_bytes());
            let noise = xxh3_64_with_seed(words.as_flattened(), seed) as usize & mask;
            index = (right << half) | (left ^ noise);
        }
        if index < count {
            return index;
        }
    }
}
