use super::{
    ServerSettings,
    api_request::{ApiRequest, Endpoint},
    served_model::Models,
};
use crate::{Engine, Options, Sampling, testing::seeded, text::Generation};
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};
use std::sync::LazyLock;

/// The byte tokenizer, a context of 512, and sampling settings of its own.
pub static MODELS: LazyLock<Models> = LazyLock::new(|| {
    let engine = Engine::load("shape:stories260k", &Options { device: "cpu".parse().unwrap(), ..Options::default() }).unwrap();
    let generation = Generation { sampling: OWN, presence_penalty: 1.5, stop: vec!["own".into()], ..Generation::default() };
    let tokenizer = engine.tokenizer().unwrap().clone();
    Models::new(&[("tiny".into(), &mut engine.with_text(Some(tokenizer), generation))], &ServerSettings::default()).unwrap()
});

const OWN: Sampling = Sampling { temperature: 0.7, top_k: 20, top_p: 0.8, min_p: 0.0, repeat_penalty: 1.1 };

pub fn api_request(mut body: Value) -> ApiRequest {
    body["prompt"] = "a".into();
    ApiRequest::parse(Endpoint::Completions, body.to_string().as_bytes(), 0, &MODELS).unwrap()
}

#[test]
fn sampling_starts_from_the_model_s_own() {
    let all = json!({"temperature": 1.5, "top_k": 3, "top_p": 0.5, "min_p": 0.25, "repeat_penalty": 2});
    for (body, expected) in [
        (json!({"temperature": null}), OWN),
        (json!({"top_k": -1, "repetition_penalty": 1}), Sampling { top_k: 0, repeat_penalty: 1.0, ..OWN }),
        (json!({"top_k": 0}), Sampling { top_k: 0, ..OWN }),
        (json!({"temperature": 0}), Sampling { temperature: 0.0, ..OWN }),
        (json!({"temperature": 0, "repeat_penalty": 2}), Sampling { temperature: 0.0, repeat_penalty: 2.0, ..OWN }),
        (json!({"top_p": 0}), Sampling { top_p: 0.0, top_k: 1, ..OWN }),
        (all, Sampling { temperature: 1.5, top_k: 3, top_p: 0.5, min_p: 0.25, repeat_penalty: 2.0 }),
    ] {
        assert_eq!(api_request(body).requests[0].sampling, expected);
    }
}

#[test]
fn penalties_biases_and_schemas_reach_the_request() {
    let body = json!({"presence_penalty": 0.5, "frequency_penalty": -1, "logit_bias": {"7": -100, "12": 1.5}, "logprobs": 3});
    let request = &api_request(body).requests[0];
    assert_eq!((request.presence_penalty, request.frequency_penalty, request.top_logprobs), (0.5, -1.0, 3));
    assert_eq!((&request.logit_bias[..], request.max_tokens), (&[(7, -100.0), (12, 1.5)][..], Some(16)));

    assert_eq!(request.stop, ["own"]);
    let request = &api_request(json!({"stop": []})).requests[0];
    assert_eq!((request.presence_penalty, request.stop.len()), (1.5, 0));

    let schema = json!({"enum": [null, 1]});
    for (format, expected) in [
        (json!({"type": "text"}), None),
        (json!({"type": "json_object"}), Some(json!({"type": "object"}))),
        (json!({"type": "json_schema", "json_schema": {"name": "a"}}), Some(json!({"type": "object"}))),
        (json!({"type": "json_schema", "json_schema": {"name": "a", "strict": true, "schema": schema}}), Some(schema)),
    ] {
        assert_eq!(api_request(json!({"response_format": format})).grammar.and_then(|grammar| grammar.schema), expected);
    }
}

fn key() -> impl Strategy<Value = &'static str> {
    let keys = "messages prompt role content type text user n seed stop max_tokens temperature top_k top_p logprobs top_logprobs \
        logit_bias response_format json_schema schema stream stream_options best_of 7 input tools tool_choice function name \
        system thinking reasoning format tool_use tool_result function_call assistant tool auto";
    select(Vec::from_iter(keys.split_whitespace()))
}

fn any_json() -> impl Strategy<Value = Value> {
    let odd = json!([null, true, false, 0, 1, 2, -1, 128, 0.5, 1e300, u64::MAX, i64::MIN, "", "é", [], {}]);
    let leaf = prop_oneof![select(odd.as_array().unwrap().clone()), key().prop_map(Value::from)];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![vec(inner.clone(), 0..3).prop_map(Value::from), vec((key(), inner), 0..3).prop_map(Value::from_iter)]
    })
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn any_body_gives_sound_requests_or_names_a_parameter(kind in 0..4, changes in vec((key(), any_json()), 0..3)) {
        let chat = json!({"messages": [{"role": "user", "content": "a"}]});
        let (endpoint, mut body) = match kind {
            0 => (Endpoint::Chat, chat),
            1 => (Endpoint::Messages, chat),
            2 => (Endpoint::Responses, json!({"input": "a"})),
            _ => (Endpoint::Completions, json!({"prompt": "a"})),
        };
        changes.into_iter().for_each(|(key, value)| body[key] = value);
        match ApiRequest::parse(endpoint, body.to_string().as_bytes(), 0, &MODELS) {
            Ok(ApiRequest { requests, shape, .. }) => {
                prop_assert!((1..=128).contains(&requests.len()) && requests.len().is_multiple_of(shape.n));
                prop_assert!(requests.iter().all(|request| request.sampling.check().is_ok() && request.max_tokens != Some(0)));
            }
            Err(error) => prop_assert!(error.body()["error"]["param"].is_string(), "{error:?}"),
        }
    }
}
