//! Random logits write JSON under a schema.

use super::*;
use crate::{
    Finish, Options, Sampling,
    text::{
        Tokenizer,
        tests::{byte_level_json, load, sentencepiece_json, tokenizer_bin},
    },
};
use serde_json::{Value, json};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// More than any of the tokenizers has, as in a model that pads its vocabulary.
const VOCAB: usize = 288;

/// One of each kind, with its special tokens. The first of those ends a text.
pub fn tokenizers() -> [(Tokenizer, Vec<u32>); 4] {
    [
        (load(&[("tokenizer.json", &byte_level_json())]).unwrap(), vec![258, 257, 259]),
        (load(&[("tokenizer.json", &sentencepiece_json())]).unwrap(), vec![260, 259, 261]),
        (load(&[("tokenizer.bin", &tokenizer_bin())]).unwrap(), vec![2, 1, 0]),
        (crate::Model::open("shape:stories260k", &Options::default()).unwrap().tokenizer.unwrap(), vec![]),
    ]
}

pub fn writer(device: &Device, (tokenizer, specials): &(Tokenizer, Vec<u32>)) -> Engine {
    let generation = Generation { end_tokens: specials.iter().copied().take(1).collect(), ..Generation::default() };
    engine(device, &bigrams(Tensor::random(VOCAB, VOCAB, -1.0..1.0, 2)), policy(8, true), 80)
        .with_text(Some(tokenizer.clone()), generation)
}

pub fn under(engine: &Engine, schema: Value, seed: u64) -> Request {
    Request { schema: Some(schema), seed, ..engine.request(vec![65]) }
}

pub fn text(outputs: &[Output]) -> String {
    outputs.iter().map(|output| output.text.as_str()).collect()
}

#[test]
fn the_text_parses_and_fits_with_every_kind_of_tokenizer() {
    let schema = json!({
        "type": "object", "required": ["name", "size", "tags"], "additionalProperties": false,
        "properties": {
            "name": {"type": "string", "minLength": 2, "maxLength": 12},
            "size": {"type": "integer", "minimum": -5, "maximum": 300},
            "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
        },
        "$defs": {"tag": {"enum": ["é a", null]}},
    });
    for tokenizer in tokenizers() {
        let [cpu, gpu] = DEVICES.each_ref().map(|device| {
            let mut engine = writer(device, &tokenizer);
            // The model would like nothing better than a special token, or one that the tokenizer lacks.
            let logit_bias = Vec::from_iter(tokenizer.1.iter().chain(&[280]).map(|&id| (id, 100.0)));
            let samplings = [1.0, f32::MAX].map(|temperature| Sampling { temperature, ..Sampling::GREEDY });
            let samplings = samplings.into_iter().chain([Sampling::default(), Sampling { top_k: 40, ..Sampling::default() }]);
            let request =
                |(seed, sampling)| Request { sampling, logit_bias: logit_bias.clone(), ..under(&engine, schema.clone(), seed) };
            let requests = Vec::from_iter((1..).zip(samplings).map(request));
            let answers = run(&mut engine, &requests);
            for outputs in &answers {
                assert!(outputs.iter().all(|output| logit_bias.iter().all(|&(id, _)| id != output.token)));
                let (text, finish) = (text(outputs), outputs.last().unwrap().finish);
                assert!(finish == Some(Finish::Stop) && text.ends_with('}'), "{text}");
                let value: Value = serde_json::from_str(&text).unwrap();
                let tags = value["tags"].as_array().unwrap();
                assert!(value.as_object().unwrap().len() == 3 && (1..=3).contains(&tags.len()), "{text}");
                assert!((2..=12).contains(&value["name"].as_str().unwrap().chars().count()), "{text}");
                assert!((-5..=300).contains(&value["size"].as_i64().unwrap()), "{text}");
                assert!(tags.iter().all(|tag| tag == "é a" || tag.is_null()), "{text}");
            }
            text(&answers[0])
        });
        assert_eq!(cpu, gpu);
    }
}

#[test]
fn a_model_that_loves_blanks_still_finishes_and_a_number_ends_at_an_end_token() {
    let mut engine = writer(&DEVICES[0], &tokenizers()[0]);
    let blanks = Request { logit_bias: vec![(9, 50.0), (10, 100.0), (32, 50.0)], ..under(&engine, json!({"const": [1]}), 1) };
    let number = Request { logit_bias: vec![(258, 100.0), (55, 50.0)], ..under(&engine, json!({"type": "integer"}), 1) };
    let cut = Request { max_tokens: Some(2), ..under(&engine, json!({"const": "long"}), 1) };
    let [blanks, number, cut] = &run(&mut engine, &[blanks, number, cut])[..] else { unreachable!() };
    assert_eq!((text(blanks).replace(['\n', '\t', ' '], ""), blanks.len()), ("[1]".into(), 3 + 2 * 33));
    assert_eq!((tokens(number), text(number), number[1].finish), (vec![55, 258], "7".into(), Some(Finish::Stop)));
    assert_eq!((text(cut), cut[1].finish), ("\"l".into(), Some(Finish::Length)));
}

#[test]
fn the_largest_constant_is_written_exactly() {
    let mut engine = writer(&DEVICES[0], &tokenizers()[0]);
    let request = under(&engine, json!({"const": 9007199254740991u64}), 1);
    assert_eq!(text(&run(&mut engine, &[request])[0]), "9007199254740991");
}

#[test]
fn a_masked_request_costs_the_others_no_step() {
    for device in &*DEVICES {
        let mut engine = writer(device, &tokenizers()[0]);
        let free = Request { seed: 1, max_tokens: Some(60), ignore_eos: true, ..engine.request(vec![66]) };
        let (alone, steps) = (run(&mut engine, std::slice::from_ref(&free)), engine.steps());
        let masked = under(&engine, json!({"const": "0123456789"}), 1);
        let together = run(&mut engine, &[free, masked]);
        assert_eq!((tokens(&together[0]), text(&together[1])), (tokens(&alone[0]), "\"0123456789\"".into()));
        assert_eq!((steps, engine.steps()), (60, 120));
    }
}

#[test]
fn a_dead_end_fails_only_its_own_request() {
    // The model's vocabulary ends before the byte `z`.
    let mut engine = engine(&DEVICES[0], &bigrams(Tensor::random(120, 120, -1.0..1.0, 2)), policy(2, true), 20)
        .with_text(Some(tokenizers()[3].0.clone()), Generation::default());
    let [stuck, _] = ["az", "abcd"].map(|word| engine.add(under(&engine, json!({"const": word}), 1)).unwrap());
    let (outputs, failures): (Vec<_>, Vec<_>) = (0..9).flat_map(|_| engine.step().unwrap()).partition(Result::is_ok);
    assert_eq!(text(&Vec::from_iter(outputs.into_iter().flatten().filter(|output| output.request != stuck))), "\"abcd\"");
    assert!(matches!(&failures[..], [Err(failure)] if failure.request == stuck && failure.error.to_string().contains("schema")));
}

#[test]
fn what_a_schema_cannot_have_is_refused_by_name() {
    let mut engine = writer(&DEVICES[0], &tokenizers()[0]);
    for (schema, words) in [
        (json!({"type": "array", "uniqueItems": true}), r#"unsupported keywords: ["uniqueItems"]"#),
        (json!({"properties": {"a": {"not": {"type": "null"}}}}), r#""not""#),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (json!({"type": "string", "format": "colour"}), "colour"),
        (json!({"type": "text"}), "text"),
        (json!({"type": "string", "pattern": "(?=a)b"}), "in a pattern, look-around"),
        (json!({"const": 9007199254740993u64}), "at most 9007199254740991"),
        (json!({"items": {"enum": [1, {"id": -1234567890123456789i64}]}}), "at most 9007199254740991"),
        (json!({"$ref": "other.json"}), "other.json"),
        (json!({"x-guidance": {"lenient": true}}), "x-guidance"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "nsatisfiable"),
        (json!({"type": "string", "maxlength": 3}), "write `maxLength`"),
        (json!({"items": {"min_items": 3}}), "write `minItems`"),
        (json!({"anyOf": [{"requried": ["a"]}]}), "write `required`"),
        (json!({"$defs": {"a": {"max": 3}}}), "`max` is not a keyword"),
        (json!({"ref": "#"}), "write `$ref`"),
        (json!({"name": "person", "schema": {"type": "object"}}), "the schema under it would be ignored"),
        (json!({"minimum": 1e19}), "beyond ±1e18"),
        (json!({"multipleOf": 0}), "above 0"),
        (json!({"multipleOf": 0.123456789}), "too many digits"),
        (json!({"allOf": [{"multipleOf": 65536}, {"multipleOf": 65537}]}), "together have too many digits"),
        (json!({"multipleOf": 1e-8, "$ref": "#/$defs/a", "$defs": {"a": {"multipleOf": 43}}}), "together"),
        (json!({"properties": {"a": {"multipleOf": 65536}}, "patternProperties": {"a": {"multipleOf": 65537}}}), "together"),
        (json!([]), "must be a JSON object"),
        (json!({"description": "a".repeat(1 << 16)}), "the limit is 65536"),
        ((0..64).fold(json!({}), |items, _| json!({"items": items})), "more than 64 deep"),
    ] {
        assert_refused(engine.add(under(&engine, schema, 1)), &[words]);
    }
    assert_eq!(engine.usage().waiting, 0);
}

/// Definitions that each refer to the next, the last to the first.
fn ring(length: usize, link: impl Fn(String) -> Value) -> Value {
    let links = (0..length).map(|at| (at.to_string(), link(format!("#/$defs/{}", (at + 1) % length))));
    json!({"$ref": "#/$defs/0", "$defs": Value::from_iter(links)})
}

#[test]
fn small_schemas_that_would_grow_huge_are_refused_and_ordinary_merges_are_not() {
    let mut engine = writer(&DEVICES[0], &tokenizers()[0]);
    let names = |count: usize| (0..count).map(|at| format!("p{at}"));
    let object = |count, each: Value| json!({"type": "object", "properties": Value::from_iter(names(count).map(|name| (name, each.clone())))});
    let key_patterns =
        |count| json!({"patternProperties": Value::from_iter(names(count).map(|name| (format!("^{name}_"), json!({}))))});
    let nested = |wrap: &dyn Fn(Value) -> Value| (0..15).fold(json!({"type": "null"}), |inner, _| wrap(inner));
    for (schema, words) in [
        (ring(60, |next| object(2, json!({"$ref": next, "type": "object"}))), "500000 values"),
        (nested(&|inner| json!({"allOf": [object(9, json!({})), {"additionalProperties": inner}]})), "500000 values"),
        (nested(&|inner| json!({"required": Value::from_iter(names(9)), "additionalProperties": inner})), "500000 values"),
        (nested(&|inner| json!({"properties": {"title": inner}, "anyOf": vec![json!({"type": "object"}); 9]})), "500000 values"),
        (json!({"allOf": Value::from_iter((20..50).map(|gap| json!({"pattern": format!("a.{{{gap}}}b")})))}), "`pattern`"),
        (json!({"type": "null", "$ref": "#a", "$defs": {"a": {"$anchor": "a"}}}), "plain pointer"),
        (object(257, json!({})), "at most 256 properties"),
        (key_patterns(1000), "has 1000 patterns, and the limit is 32"),
        (json!({"prefixItems": vec![key_patterns(32); 6]}), "500000 values"),
    ] {
        assert_refused(engine.check_schema(schema), &[words]);
    }
    for schema in [
        ring(60, |next| object(5, json!({"$ref": next, "description": "Each refers to the next five times"}))),
        json!({"allOf": vec![object(20, json!({"type": "string", "format": "date"})); 3]}),
        json!({"type": "object", "anyOf": vec![object(20, json!({"type": "integer", "enum": [1, 2, 3]})); 20]}),
        object(256, json!({"type": "string"})),
        key_patterns(32),
        json!({"type": "object", "properties": {"a": {"multipleOf": 1e-8}, "b": {"multipleOf": 1e8}}}),
        json!({"nullable": true, "deprecated": true, "x-max": 1, "example": {"type": 1}, "properties": {"max": {}}}),
        json!({"$ref": "#/components/schemas/min", "components": {"schemas": {"min": {"type": "null"}}}}),
    ] {
        engine.check_schema(schema).unwrap();
    }
}

#[test]
fn the_longest_chain_of_references_does_not_overflow_the_stack() {
    let schema = ring(1500, |next| json!({"items": {"$ref": next}}));
    writer(&DEVICES[0], &tokenizers()[0]).check_schema(schema).unwrap();
}

#[test]
fn compiling_stops_after_the_phase_in_which_it_is_cancelled() {
    let schemas = crate::generate::Schemas::new(&tokenizers()[0].0, VOCAB, &[]).unwrap();
    for phases in 0..3 {
        let asked = AtomicUsize::new(0);
        let compiled = schemas
            .compile(&crate::generate::Grammar { schema: Some(json!({"type": "object"})), format: None }, || {
                asked.fetch_add(1, Relaxed) < phases
            });
        assert_refused(compiled.map(drop), &["no longer wanted"]);
        assert_eq!(asked.into_inner(), phases + 1);
    }
}
