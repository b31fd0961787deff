//! Models that favour the very tokens that would break a schema still write JSON that fits it.

use super::{schemas::*, *};
use crate::{Finish, Sampling};
use serde_json::{Value, json};

/// What a model writes under `schema` when it likes the bytes of `favourites`, the first best.
fn write(engine: &mut Engine, schema: &Value, favourites: &str, seed: u64) -> String {
    let logit_bias = favourites.bytes().zip(0u8..).map(|(byte, rank)| (byte.into(), 60.0 - 8.0 * f32::from(rank))).collect();
    let sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };
    let outputs = &run(engine, &[Request { logit_bias, sampling, ..under(engine, schema.clone(), seed) }])[0];
    assert_eq!(outputs.last().unwrap().finish, Some(Finish::Stop), "{schema} gave {}", text(outputs));
    text(outputs)
}

fn byte_writer() -> Engine {
    writer(&DEVICES[0], &tokenizers()[0])
}

#[test]
fn numbers_end_within_their_bounds() {
    let (mut engine, mut random) = (byte_writer(), Rng::with_seed(1));
    let bounds = [-1e300, -2.0, -1.5, -1.0, -0.5, -1e-20, 0.0, 1e-20, 0.07, 0.5, 1.0, 1.25, 2.0, 1e15, 1e300];
    for seed in 1..400 {
        let low = random.usize(..bounds.len() - 1);
        let (min, max) = (bounds[low], bounds[random.usize(low + 1..bounds.len().min(low + 4))]);
        let (above, below) = (random.bool(), random.bool());
        let mut schema = json!({"type": "number"});
        schema[if above { "exclusiveMinimum" } else { "minimum" }] = min.into();
        schema[if below { "exclusiveMaximum" } else { "maximum" }] = max.into();
        let text = write(&mut engine, &schema, random.choice(["0.", "0", "9.", "-0.", "-9.", ".01", "1", "50."]).unwrap(), seed);
        let number: f64 = text.parse().unwrap();
        assert!(text.len() < 45 && (min..=max).contains(&number), "{schema} gave {text}");
        assert!(!(above && number == min || below && number == max), "{schema} gave {text}");
    }
}

#[test]
fn numbers_with_no_bound_end_and_are_finite() {
    let mut engine = byte_writer();
    for (schema, favourites, expected) in [
        (json!({"type": "integer"}), "7", "7".repeat(20)),
        (json!({"type": "number", "minimum": 0}), ".3", format!("3.{}", "3".repeat(14))),
        (json!({"type": "number"}), "e9", "9e99".into()),
        (json!({"items": {"type": "integer"}, "maxItems": 1}), "[7", format!("[{}", "7".repeat(20))),
        (json!({"type": "integer", "multipleOf": 1000}), "1", "1".repeat(20) + "000"),
        (
            json!({"type": "integer", "allOf": [{"multipleOf": 12}, {"multipleOf": 18}], "minimum": 1, "maximum": 70}),
            "",
            "36".into(),
        ),
        (json!({"const": 0.30000000000000004}), "", "0.30000000000000004".into()),
    ] {
        let text = write(&mut engine, &schema, favourites, 1);
        assert_eq!(text.trim_end_matches([']', ' ', '\t', '\n']), expected, "{schema}");
    }
}

#[test]
fn a_bound_that_an_f64_cannot_hold_is_kept() {
    let mut engine = byte_writer();
    for (min, max) in [(9007199254740993, 9007199254741099), (i64::MIN, i64::MAX), (-9007199254741099, -9007199254740993)] {
        let schema = json!({"type": "integer", "exclusiveMinimum": min, "maximum": max});
        for favourites in ["0123456", "9876543", "-987654"] {
            let number: i64 = write(&mut engine, &schema, favourites, 1).parse().unwrap();
            assert!(min < number && number <= max, "{schema} gave {number}");
        }
    }
}

#[test]
fn any_short_decimal_can_be_a_multiple() {
    let mut engine = byte_writer();
    for (digits, decimals) in
        (1..60).map(|digits| (digits, 2)).chain([(7, 1), (114, 2), (21, 4), (57, 3), (1, 6), (125, 4), (9999, 2)])
    {
        let multiple: Value = format!("{digits}e-{decimals}").parse().unwrap();
        let schema = json!({"type": "number", "multipleOf": multiple, "minimum": 0.5, "maximum": 200});
        let text = write(&mut engine, &schema, ".", digits);
        let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
        let scaled: u64 = format!("{whole}{fraction:0<decimals$}").parse().unwrap();
        assert!(fraction.len() <= decimals && scaled.is_multiple_of(digits), "{schema} gave {text}");
    }
}

#[test]
fn no_key_comes_twice() {
    let mut engine = byte_writer();
    let nothing = json!({"type": "null"});
    let patterned =
        |pattern: &str| json!({"type": "object", "patternProperties": {pattern: nothing}, "additionalProperties": false});
    let free = json!({"type": "object", "additionalProperties": nothing, "minProperties": 4, "maxProperties": 4});
    let mut at_least_two = patterned("^[a-c]{1,2}$");
    (at_least_two["minProperties"], at_least_two["maxProperties"]) = (2.into(), 5.into());
    let mut named = free.clone();
    (named["properties"], named["required"]) = (json!({"a": nothing}), json!(["a"]));
    for (schema, favourites, keys) in
        [(free, "\"a", 4), (at_least_two, ",\"a", 5), (patterned("^(apple|apricot|fig)$"), ",\"ap", 3), (named, "\"\\u061", 4)]
    {
        for seed in 1..4 {
            let nested = json!({"type": "array", "items": schema, "minItems": 2, "maxItems": 2});
            let text = write(&mut engine, &nested, favourites, seed);
            let objects: Vec<serde_json::Map<_, _>> = serde_json::from_str(&text).unwrap();
            assert!(objects.iter().all(|object| object.len() == keys) && text.matches("null").count() == 2 * keys, "{text}");
        }
    }
}
