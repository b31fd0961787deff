//! The metrics as TensorBoard's events: `Event` messages of Protocol Buffers, each in a TFRecord.
//!
//! They hold no time. A resumed run therefore writes the same bytes again, and a TensorBoard that follows the file keeps its place.

use super::metrics::{Metric, Preference};

pub const EVENTS: &str = "events.out.tfevents.0.shadelm";

// The numbers of the fields, in `Event`, `Summary` and `Summary.Value`.
const STEP: u8 = 2;
const FILE_VERSION: u8 = 3;
const SUMMARY: u8 = 5;
const VALUE: u8 = 1;
const TAG: u8 = 1;
const SIMPLE_VALUE: u8 = 2;

/// The record that starts a file.
pub fn header() -> Vec<u8> {
    record(&bytes_field(FILE_VERSION, b"brain.Event:2"))
}

/// A metric's record, with the tags of `transformers` and TRL.
pub fn event(metric: Metric) -> Vec<u8> {
    let (group, mut scalars) = match metric {
        Metric::Step { loss, grad_norm, lr, .. } => {
            ("train", vec![("loss", loss), ("grad_norm", grad_norm), ("learning_rate", lr)])
        }
        Metric::Validation { val_loss, .. } => ("eval", vec![("loss", val_loss)]),
    };
    if let Some(Preference { margin, accuracy }) = metric.preference() {
        scalars.extend([("rewards/margins", margin), ("rewards/accuracies", accuracy)]);
    }
    let value = |(name, scalar): (&str, f32)| {
        let tag = bytes_field(TAG, format!("{group}/{name}").as_bytes());
        bytes_field(VALUE, &[&tag[..], &[SIMPLE_VALUE << 3 | 5], &scalar.to_le_bytes()].concat())
    };
    let summary = Vec::from_iter(scalars.into_iter().flat_map(value));
    record(&[vec![STEP << 3], varint(metric.step()), bytes_field(SUMMARY, &summary)].concat())
}

fn varint(number: usize) -> Vec<u8> {
    let rests = std::iter::successors(Some(number), |rest| Some(rest >> 7).filter(|&rest| rest > 0));
    rests.map(|rest| rest as u8 & 0x7f | u8::from(rest > 0x7f) << 7).collect()
}

fn bytes_field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2], &varint(bytes.len())[..], bytes].concat()
}

fn record(event: &[u8]) -> Vec<u8> {
    let checksum = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), event, &checksum(event)].concat()
}

#[test]
fn an_event_has_the_bytes_that_tensorboard_s_own_writer_gives() {
    let found = event(Metric::Validation { step: 300, val_loss: 1.5, val_margin: None, val_accuracy: None });
    assert_eq!(
        String::from_iter(found.iter().map(|byte| format!("{byte:02x}"))),
        "1700000000000000e7cef81e10ac022a120a100a096576616c2f6c6f7373150000c03fbf0feb8e"
    );
}
