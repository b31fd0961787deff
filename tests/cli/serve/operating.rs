//! What whoever runs a server chooses and sees: its models, its defaults, its log and its metrics.

use super::*;
use shadelm::{Device, Math, Model, Options, gpu::Kernels, serve::load_engines};

#[test]
fn a_call_chooses_among_models_and_adapters_and_starts_from_the_flags() {
    let (tiny, folder) = (TinyChat::new(), tempfile::tempdir().unwrap());
    let (path, adapter) = (tiny.path(), folder.path().join("lora").display().to_string());
    let train = "train --device cpu --lora 2 --lr 0.5 --seq 4 --batch 1 --steps 2 --val-every 0 -s 1";
    shadelm(train, &[&path, "--data", &format!("{path}/../data.txt"), "--out", &adapter]).assert().success();
    let sampling = "-t 2 --top-k 5 -s 3";
    let server = Server::start(&path, &format!("shape:stories260k --name base --adapter tuned={adapter} {sampling}"));

    let listed = body_of(server.get("/v1/models"), 200);
    assert_eq!([0, 1, 2].map(|index| &listed["data"][index]["id"]), ["base", "shape:stories260k", "tuned"]);
    let flags = format!("run --device cpu --math exact -i hi -n 16 {sampling}");
    let [base, other, tuned] =
        [&[&*path][..], &["shape:stories260k"], &[&path, "--adapter", &adapter]].map(|model| json(&flags, model)["text"].take());
    assert!(base != tuned && base != other);
    for (name, expected) in [(Some("tuned"), &tuned), (Some("base"), &base), (Some("shape:stories260k"), &other), (None, &base)] {
        let reply = server.ask(TEXT, &json!({"model": name, "prompt": "hi"}));
        assert_eq!(
            (&json!(text_of(std::slice::from_ref(&reply), 0)), &reply["model"]),
            (expected, &json!(name.unwrap_or("base")))
        );
    }
    let unknown = error_of(server.post(TEXT, &json!({"model": "gpt", "prompt": "hi"})), 404, "the server has `base`");
    assert_eq!(unknown["code"], "model_not_found");

    let serve = |flags: &str| shadelm(&format!("serve --device cpu --port 0 {flags}"), &[&path]);
    assert_fails(&mut serve("shape:stories260k --memory 1MB"), 1, &["too large together", "--memory"]);
    assert_fails(&mut serve(&format!("--name a --adapter a={adapter}")), 1, &["two models are named `a`"]);
    assert_fails(&mut serve("--name a --name b"), 1, &["--name"]);
}

#[test]
fn adapters_share_their_base_s_weights_on_a_gpu() {
    let options = Options { math: Math::Exact, context: Some(16), kernels: Kernels::Only([].into()), ..Options::default() };
    let device = Device::open(&"gpu".parse().unwrap(), &options.kernels).unwrap();
    let (base, lora) = (Model::open(&fixture("hf-llama3"), &options).unwrap(), fixture("lora").into());
    let mut engines = load_engines(vec![base.clone()], std::slice::from_ref(&lora), &device, &options).unwrap();
    let adapted = Model::open(&fixture("hf-llama3"), &Options { adapter: Some(lora), ..options.clone() }).unwrap();
    let mut alone = [base.load(&device, &options).unwrap(), adapted.load(&device, &options).unwrap()];

    let matrices = base.graph.weights().iter().map(|weight| &weight.tensor).filter(|tensor| tensor.rows() > 1);
    let saved = alone[1].stats().bytes - engines[1].stats().bytes;
    assert!(saved >= matrices.map(|tensor| tensor.size() as u64).sum(), "{saved}");
    let logits = |engine: &mut shadelm::Engine| {
        engine.forward(&[shadelm::Feed { sequence: 0, position: 0, tokens: &[5, 9, 33] }]).unwrap().remove(0).logits
    };
    let expected = alone.each_mut().map(logits);
    assert!(expected[0] != expected[1] && Vec::from_iter(engines.iter_mut().map(logits)) == expected);
}

#[test]
fn only_the_origins_that_are_named_may_call_from_a_browser() {
    let (model, page) = (TinyChat::new(), "http://localhost:5173");
    let server = Server::start(&model.path(), &format!("--api-key sesame --allow-origin {page}"));
    let preflight = server.send("OPTIONS", CHAT, &[("origin", page), ("access-control-request-headers", "authorization")], ());
    assert_eq!(preflight.status(), 204);
    assert_eq!(
        ["allow-origin", "allow-headers", "max-age"].map(|what| &preflight.headers()[format!("access-control-{what}")]),
        [page, "authorization", "7200"]
    );
    for (key, status) in [("Bearer sesame", 200), ("", 401)] {
        let response = server.send("GET", "/v1/models", &[("origin", page), ("authorization", key)], ());
        assert!(response.status() == status && response.headers()["access-control-allow-origin"] == page);
    }
    let other = server.send("OPTIONS", CHAT, &[("origin", "http://localhost:5174")], ());
    assert!(other.status() == 403 && !other.headers().contains_key("access-control-allow-origin"));
    assert_eq!(other.headers()["x-content-type-options"], "nosniff");

    let serve = |origin| {
        let mut command = shadelm("serve --port 0 --allow-origin", &[origin, &model.path()]);
        command.env_remove("SHADELM_API_KEY");
        command
    };
    assert_fails(&mut serve("*"), 1, &["any web page", "--api-key"]);
    assert_fails(&mut serve("localhost:5173"), 1, &["not an origin"]);
}

#[test]
fn each_call_is_logged_and_counted_without_its_text() {
    let mut server = Server::start(&TinyChat::new().path(), "--name ti\"ny --api-key a --api-key b");
    let send = |method, path, body: Value| server.send(method, path, &[("authorization", "Bearer b")], body.to_string());
    let scrape = || server.send("GET", "/metrics", &[("authorization", "Bearer a")], ()).into_body().read_to_string().unwrap();
    assert!(scrape().contains(r#"shadelm_generation_tokens_total{model="ti\"ny"} 0"#));
    let body = json!({"model": "private", "prompt": "a private matter!", "max_tokens": 3, "ignore_eos": true});
    body_of(send("POST", TEXT, body.clone()), 200);
    finished(events(send("POST", TEXT, with(&body, json!({"stream": true})))));
    body_of(send("POST", TEXT, with(&body, json!({"n": "private"}))), 400);
    body_of(send("POST", TEXT, with(&body, json!({"a private key": 1}))), 400);
    body_of(server.get("/private"), 404);
    body_of(server.get("/metrics"), 401);

    let metrics = scrape();
    for line in [
        r#"shadelm_requests_total{route="/v1/completions",status="200"} 2"#,
        r#"shadelm_prompt_tokens_total{model="ti\"ny"} 34"#,
        r#"shadelm_cached_tokens_total{model="ti\"ny"} 16"#,
        r#"shadelm_generation_tokens_total{model="ti\"ny"} 6"#,
        r#"shadelm_time_to_first_token_seconds_count{model="ti\"ny"} 2"#,
        r#"shadelm_requests_waiting{model="ti\"ny"} 0"#,
    ] {
        assert!(metrics.lines().any(|found| found == line) && !metrics.contains("private"), "{line}\n{metrics}");
    }
    let log = BufReader::new(server.child.stderr.take().unwrap())
        .lines()
        .skip(1)
        .take(6)
        .map(|line| Vec::from_iter(line.unwrap().split(' ').skip(1).filter(|field| !field.starts_with("ms="))).join(" "));
    let expected = [
        r#"POST /v1/completions status=200 key=2 model="ti\"ny" prompt=17 cached=0 new=3"#,
        r#"POST /v1/completions status=200 key=2 model="ti\"ny" prompt=17 cached=16 new=3"#,
        "POST /v1/completions status=400 key=2 param=n",
        "POST /v1/completions status=400 key=2",
        "GET - status=404",
        "GET /metrics status=401",
    ];
    assert_eq!(Vec::from_iter(log), expected);
}
