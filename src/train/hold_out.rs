//! Takes validation data out of the training data. A run's order of examples follows from this, so saved runs rely on it.

use super::job::Job;
use crate::data::corpus::Part;

/// At most one token or sequence in this many is held out.
const HELD_OUT: usize = 20;

/// Removes the validation data from `parts`. A step has `sequences` of up to `seq` tokens.
///
/// A run of format `version` 1 drew on only one file.
pub fn validation(parts: &mut [Part], job: &Job, [sequences, seq]: [usize; 2], version: u32) -> Vec<Part> {
    let (max, is_text) = (job.val_batches.saturating_mul(sequences), |part: &Part| matches!(part, Part::Windows { .. }));
    if parts.iter().all(is_text) {
        let is_spread = version > 1 && parts.len() > 1 && !job.no_shuffle;
        let held = if is_spread { hold_out_sequences(parts, seq, max) } else { Vec::new() };
        return if held.is_empty() { Vec::from_iter(hold_out_tokens(parts, job, sequences * seq)) } else { held };
    }
    match parts.iter_mut().filter(|part| !is_text(part)).max_by_key(|part| part.sequences(seq)) {
        Some(largest) if version == 1 => hold_out_sequences(std::slice::from_mut(largest), seq, max),
        _ => hold_out_sequences(parts, seq, max),
    }
}

/// Holds out up to `max` evenly spaced sequences, since those at one end may all be of one kind. A text gives its share from its end.
fn hold_out_sequences(parts: &mut [Part], seq: usize, max: usize) -> Vec<Part> {
    let total = parts.iter().map(|part| part.sequences(seq)).sum::<usize>();
    let count = (total / HELD_OUT).min(max);
    let (Some(stride), mut position) = (total.checked_div(count), 0usize) else { return Vec::new() };
    let mut is_next_held = || {
        position += 1;
        position.is_multiple_of(stride) && position <= count * stride
    };
    let hold_out = |part: &mut Part| match part {
        Part::Examples { examples, pieces } => {
            Part::Examples { examples: examples.clone(), pieces: pieces.extract_if(.., |_| is_next_held()).collect() }
        }
        Part::Windows { tokens, targets } => {
            let windows = (0..targets.len().div_ceil(seq)).filter(|_| is_next_held()).count();
            let held = targets.len().min(windows * seq);
            targets.end -= held;
            Part::Windows { tokens: tokens.clone(), targets: targets.end..targets.end + held }
        }
    };
    parts.iter_mut().map(hold_out).filter(|part| part.sequences(seq) > 0).collect()
}

/// Holds out the end of the longest file. At least `step` tokens remain, and so does all that one unshuffled epoch would read.
fn hold_out_tokens(parts: &mut [Part], job: &Job, step: usize) -> Option<Part> {
    let longest = (0..parts.len()).max_by_key(|&index| parts[index].rows())?;
    let (total, length) = (parts.iter().map(Part::rows).sum::<usize>(), parts[longest].rows());
    let spare = if job.no_shuffle {
        let steps_in = |parts: &[Part]| parts.iter().map(|part| part.rows() / step).sum::<usize>();
        let one_pass = job.steps.filter(|&steps| steps <= steps_in(parts)).unwrap_or(0);
        length.saturating_sub(one_pass.saturating_sub(steps_in(&parts[..longest])).max(1) * step)
    } else {
        (total - step).min(length / 2)
    };
    let held = spare.min(total / HELD_OUT).min(job.val_batches.saturating_mul(step));
    let Part::Windows { tokens, targets } = &mut parts[longest] else { return None };
    targets.end -= held;
    (held > 0).then(|| Part::Windows { tokens: tokens.clone(), targets: targets.end..targets.end + held })
}
