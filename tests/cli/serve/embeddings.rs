//! `/v1/embeddings`, beside a model of text.

use super::*;
use base64::{Engine, prelude::BASE64_STANDARD};

const EMBED: &str = "/v1/embeddings";

/// The expected vectors are those of sentence-transformers.
#[test]
fn texts_are_embedded_in_order_and_in_either_encoding() {
    let folder = fixture("embed-bert");
    let server = Server::start(&TinyChat::new().path(), &format!("{folder} --name chat --name search --api-key sesame"));
    let post = |path, body: Value| server.send("POST", path, &[("authorization", "Bearer sesame")], body.to_string());
    let embed = |body| {
        Vec::from_iter(body_of(post(EMBED, body), 200)["data"].as_array().unwrap().iter().map(|item| item["embedding"].clone()))
    };
    let case = read_json(format!("{folder}/embeddings.json"));
    let (texts, expected) = (&case["texts"], &case["folder"]);

    let all = embed(json!({"model": "search", "input": texts, "truncate": true}));
    assert_eq!(all.len(), texts.as_array().unwrap().len());
    all.iter().enumerate().for_each(|(index, vector)| assert_close(vector, &expected[index], 1e-4));
    let many = embed(json!({"input": Vec::from_iter((0..300).map(|index| &texts[index / 299]))}));
    [(255, 0), (298, 0), (299, 1)].into_iter().for_each(|(index, text)| assert_close(&many[index], &expected[text], 1e-4));
    let bytes =
        BASE64_STANDARD.decode(embed(json!({"input": texts[1], "encoding_format": "base64"}))[0].as_str().unwrap()).unwrap();
    assert_close(&bytes.as_chunks().0.iter().map(|&float| f32::from_le_bytes(float)).collect(), &expected[1], 1e-4);
    let start = &numbers(&expected[1])[..2];
    let unit = Value::from_iter(start.iter().map(|x| x / start[0].hypot(start[1])));
    assert_close(&embed(json!({"input": texts[1], "dimensions": 2}))[0], &unit, 1e-3);
    assert_eq!(body_of(post(EMBED, json!({"input": [[1, 2, 3], [4]]})), 200)["usage"]["prompt_tokens"], 4);

    let too_long = error_of(post(EMBED, json!({"input": ["a", "a ".repeat(999)]})), 400, "set `truncate`");
    assert_eq!([&too_long["param"], &too_long["code"]], ["input[1]", "context_length_exceeded"]);
    error_of(post(EMBED, json!({"input": vec!["a"; 2049]})), 400, "the limit is 2048");
    error_of(post(EMBED, json!({"input": "a", "dimensions": 41})), 400, "`dimensions`: it must be between 1 and 40");
    error_of(post(EMBED, json!({"input": [999_999]})), 400, "`input[0]`: token id 999999 is out of range");
    error_of(post(EMBED, json!({"model": "chat", "input": "a"})), 400, "gives no embeddings");
    error_of(post(TEXT, json!({"model": "search", "prompt": "a"})), 400, "gives only embeddings");
    error_of(post(EMBED, " ".repeat(4 << 20).into()), 413, "4194304 bytes");
    error_of(server.post(EMBED, &json!({"input": "a"})), 401, "API key");
    let listed = body_of(server.send("GET", "/v1/models/search", &[("x-api-key", "sesame")], ()), 200);
    assert_eq!(listed["type"], "embedding");
    let listed =
        body_of(server.send("GET", "/v1/models", &[("x-api-key", "sesame"), ("anthropic-version", "2023-06-01")], ()), 200);
    assert_eq!(Vec::from_iter(listed["data"].as_array().unwrap().iter().map(|model| &model["id"])), ["chat"]);
}
