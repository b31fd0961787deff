//! Many clients at once.

use super::*;
use std::thread;

/// Marked prompts of mixed lengths, many of which start alike.
fn prompts() -> Vec<String> {
    let shared = "They all begin with these same words, which fill some pages. ".repeat(2);
    (0..32).map(|index| format!("{}{}", &shared[..index * 37 % 100], format!("<{index}>").repeat(1 + index % 7))).collect()
}

#[test]
fn concurrent_requests_get_what_they_get_alone() {
    let (model, prompts, file) = (TinyChat::new(), prompts(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, prompts.join("\n")).unwrap();
    let run = "run --device cpu --math exact -t 0 -n 40 --ignore-eos --batch 1 --no-reuse --no-speculate --prompts";
    let alone = json_lines(run, &[file.path().to_str().unwrap(), &model.path()]);
    assert!(alone.iter().map(|line| &line["text"]).collect::<std::collections::HashSet<_>>().len() > 28);

    for flags in ["", "--no-reuse", "--no-speculate", "--no-reuse --no-speculate", "--parallel 3 --context 176"] {
        let server = Server::start(&model.path(), flags);
        let cached = |index: usize| {
            let body = json!({"prompt": prompts[index], "temperature": 0, "max_tokens": 40, "ignore_eos": true});
            let body = with(&body, json!({"stream_options": {"include_usage": true}}));
            let replies = if index.is_multiple_of(2) { server.stream(TEXT, &body) } else { vec![server.ask(TEXT, &body)] };
            assert_eq!(text_of(&replies, 0), alone[index]["text"], "prompt {index} with `{flags}`");
            replies.last().unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
        };
        thread::scope(|scope| (0..prompts.len()).for_each(|index| drop(scope.spawn(move || cached(index)))));
        // The second time, all of this prompt is in the cache.
        assert_eq!([cached(2), cached(2)][1] >= 64, !flags.contains("--no-reuse"), "{flags}");
        server.wait_until_idle();
    }
}

#[cfg(target_os = "linux")]
#[test]
fn clients_that_leave_at_random_leave_nothing_behind() {
    let server = Server::start(&TinyChat::new().path(), "--parallel 4 --context 64");
    let visit = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let prompt = String::from_iter((0..random.usize(1..40)).map(|_| random.alphabetic()));
        let body = json!({"prompt": prompt, "max_tokens": random.usize(1..24), "n": random.usize(1..3), "logprobs": 0});
        // A kept body would show in the memory.
        let body = with(&body, json!({"user": "a".repeat(20_000), "stream": random.bool()}));
        match random.usize(..3) {
            0 if body["stream"] == true => drop(finished(events(server.post(TEXT, &body)))),
            0 => drop(server.ask(TEXT, &body)),
            1 => drop(server.dial_post(TEXT, &body)),
            _ => server.dial_post(TEXT, &body).read_exact(&mut vec![0; random.usize(1..400)]).unwrap(),
        }
    };
    let kilobytes_after = |seeds: std::ops::Range<u64>| {
        thread::scope(|scope| {
            (0..8).for_each(|first| {
                drop(scope.spawn({
                    let seeds = seeds.clone();
                    move || seeds.skip(first).step_by(8).for_each(visit)
                }))
            })
        });
        server.wait_until_idle();
        let status = fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
        status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap()
    };
    let (warm, last) = (kilobytes_after(0..300), kilobytes_after(300..1300));
    assert!(last < warm + 3000, "{warm} kB grew to {last} kB");
    // No place in the queue is lost either.
    server.ask(TEXT, &json!({"prompt": "a", "max_tokens": 1, "n": 128}));
}

/// Other systems cap every backlog at 128 or 200.
#[cfg(target_os = "linux")]
#[test]
fn a_burst_of_connections_waits_to_be_accepted() {
    let server = shadelm::serve::Server::bind("127.0.0.1:0", Default::default()).unwrap();
    for _ in 0..300 {
        std::net::TcpStream::connect_timeout(&server.address().unwrap(), std::time::Duration::from_secs(20)).unwrap();
    }
}

#[cfg(unix)]
#[test]
fn sigterm_finishes_the_answers_in_flight() {
    let mut server = Server::start(&TinyChat::new().path(), "--parallel 1");
    let body = json!({"prompt": "a", "max_tokens": 200, "n": 4, "ignore_eos": true, "logprobs": 0, "stream": true});
    let (stream, _idle) = (events(server.post(TEXT, &body)), server.dial(""));
    signal(&server.child, "TERM");
    signal(&server.child, "TERM");
    assert_eq!(finished(stream).len(), 800);
    assert_eq!(server.wait().0, Some(0));
}

#[cfg(unix)]
#[test]
fn a_hangup_that_nohup_ignores_stays_ignored() {
    let model = TinyChat::new();
    let serve = Server::command(&model.path(), "");
    let mut nohup = process::Command::new("nohup");
    let server = Server::spawn(nohup.arg(serve.get_program()).args(serve.get_args()).env_remove("SHADELM_API_KEY"));
    signal(&server.child, "HUP");
    (0..3).for_each(|_| drop(server.ask(TEXT, &json!({"prompt": "a"}))));
}
