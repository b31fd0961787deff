use crate::{
    testing::{assert_refused, read_json, reference},
    text::{Exchange, Message, Tokenizer, tests::*},
};
use serde_json::{Value, json};

const TURNS: &str = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}a";

pub(crate) fn with_template(tokenizer: &[u8], template: Value, jinja: Option<&str>) -> Tokenizer {
    let settings = json!({"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}).to_string();
    let files = [("tokenizer.json", tokenizer), ("tokenizer_config.json", settings.as_bytes())];
    load(&files.into_iter().chain(jinja.map(|text| ("chat_template.jinja", text.as_bytes()))).collect::<Vec<_>>()).unwrap()
}

fn render(template: Value, jinja: Option<&str>, messages: &[Message]) -> anyhow::Result<String> {
    let tokenizer = with_template(&byte_level_json(), template, jinja);
    tokenizer.decode(&tokenizer.encode_chat(messages)?)
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

#[test]
fn only_the_template_adds_bos() {
    let ids = with_template(&byte_level_json(), TURNS.into(), None).encode_chat(&[Message::user("b a")]).unwrap();
    assert_eq!(ids, [vec![257], bytes("user:b"), vec![256, 258, 97]].concat());
}

#[test]
fn the_jinja_file_comes_first_and_then_the_default_template() {
    let (hi, said) = ([Message::user("hi")], |start: &str| format!("{start} {{{{ messages[0].content }}}}"));
    let list = json!([{"name": "tool_use", "template": said("tools")}, {"name": "default", "template": said("plain")}]);
    assert_eq!(render(list.clone(), Some(&(said("\u{feff}from\r\nfile") + "\r\n")), &hi).unwrap(), "from\nfile hi");
    assert_eq!(render(list, None, &hi).unwrap(), "plain hi");
    assert_refused(render(Value::Null, None, &hi), &["base model"]);
}

/// The expected text is from Python's Jinja2, set up as `transformers` has it.
#[test]
fn templates_render_as_in_python() {
    let template = r#"{{ bos_token }}
{% set ns = namespace(turns=0) %}
{% if messages[0]['role'] == 'system' %}
    {% set system = messages[0]['content'].strip() %}
    {% set messages = messages[1:] %}
[{{ system | upper }}]
{% endif %}
{% for message in messages %}
    {% if message.role not in ['user', 'assistant'] %}{{ raise_exception('no role ' + message.role) }}{% endif %}
    {% if message.content.startswith('#') %}{% continue %}{% endif %}
    {% set ns.turns = ns.turns + 1 %}
    {{- message.role.title() }} {{ loop.index0 }}: {{ message.content.split('|')[-1].lstrip() | trim }}{{ eos_token }}
{% endfor %}
{% if tools is not none %}tools{% endif %}
{% if add_generation_prompt %}{{ ns.turns }} {{ "<'é'>" | tojson }}{% endif %}
"#;
    let messages = [
        Message::system(" be brief\n"),
        Message::user("a| b "),
        Message::assistant("# skipped"),
        Message::user("{{ 1 + 1 }} <b>"),
    ];
    let expected = "<s>\n[BE BRIEF]\nUser 0: b</s>\nUser 2: {{ 1 + 1 }} <b></s>\n2 \"<'é'>\"";
    assert_eq!(render(template.into(), None, &messages).unwrap(), expected);
    assert_refused(
        render(template.into(), None, &[Message::user(""), Message::new("critic", "")]),
        &["chat template", "no role critic"],
    );
    assert!(expression("strftime_now('%Y')").parse::<u32>().unwrap() >= 2025);
}

/// What a Jinja expression prints.
fn expression(source: &str) -> String {
    render(format!("{{{{ messages[0].content }}}}{{{{ {source} }}}}").into(), None, &[Message::user("")]).unwrap()
}

/// The expected texts are from Python's `json.dumps`.
#[test]
fn tojson_writes_what_python_does() {
    for (source, expected) in [
        ("messages | tojson", r#"[{"role": "user", "content": ""}]"#),
        ("{'z': [1, 2.0, none], 'a': {'<é>': true}} | tojson", r#"{"z": [1, 2.0, null], "a": {"<é>": true}}"#),
        ("[0.00001, 1e16, 0.1, -7] | tojson", "[1e-05, 1e+16, 0.1, -7]"),
        ("{'b': [], 'a': [1, {}]} | tojson(indent=2)", "{\n  \"b\": [],\n  \"a\": [\n    1,\n    {}\n  ]\n}"),
        ("{'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':'))", r#"{"a":2,"b":1}"#),
        ("'é🦀\\n' | tojson(ensure_ascii=true)", r#""\u00e9\ud83e\udd80\n""#),
        ("['é'] | tojson(true, 0)", "[\n\"\\u00e9\"\n]"),
    ] {
        assert_eq!(expression(source), expected, "{source}");
    }
}

#[test]
fn a_template_s_line_endings_become_newlines_and_a_message_s_do_not() {
    let template = "a\r\n{{ 'b\r' + messages[0].content }}\r\n";
    assert_eq!(render(template.into(), None, &[Message::user("c\r\n")]).unwrap(), "a\nb\nc\r\n");
}

#[test]
fn a_generation_block_renders_its_body() {
    let template = "{% for m in messages %}\n  {% generation %}\n{{ m.content }} {%- endgeneration +%}\n{% endfor %}generation";
    assert_eq!(render(template.into(), None, &[Message::user("a"), Message::user("b")]).unwrap(), "a\nb\ngeneration");
}

#[test]
fn a_template_that_drops_the_last_message_is_refused() {
    let chat = [Message::user("a"), Message::new("tool", "a")];
    assert_refused(render("chatml".into(), None, &chat), &["only the name `chatml`", "chat_template.jinja"]);
    let users_only = "{% for m in messages if m.role == 'user' %}{{ m.content | upper }}{% endfor %}";
    assert_eq!(render(users_only.into(), None, &chat[..1]).unwrap(), "A");
    assert_refused(render(users_only.into(), None, &chat), &["leaves out the last message", "`tool`"]);
    let (tokenizer, chat) =
        (with_template(&byte_level_json(), users_only.into(), None), [Message::user("a"), Message::assistant("b")]);
    assert_refused(tokenizer.encode_answers(&chat, &[1], None).unwrap().next().unwrap(), &["leaves out", "`assistant`"]);
}

/// What the templates of Llama 3.2, Qwen2.5 and Qwen3 use beyond the above. The expected text is Jinja2's again.
#[test]
fn the_constructs_of_llama_3_and_qwen_render_as_in_python() {
    let template = r#"{%- if not day is defined %}{% set day = 'clock' if strftime_now is defined else 'none' %}{% endif %}
{%- set seen = namespace(looking=true, question=messages|length - 1) %}
{%- for m in messages[::-1] %}
    {%- if seen.looking and m.role == "user" and not(m.content.startswith('<r>') and m.content.endswith('</r>')) %}
        {%- set seen.looking = false %}
        {%- set seen.question = (messages|length - 1) - loop.index0 %}
    {%- endif %}
{%- endfor %}
{#- A comment. #}
{{- day + '\n' }}
{%- for m in messages if not ('calls' in m or m.calls or m.why is defined and m.why is not none) %}
    {%- if '</t>' in m.content %}
        {{- m.content.split('</t>')[0].rstrip('\n').split('<t>')[-1].strip('\n') + '/' + m.content.split('</t>')[-1].lstrip('\n') }}
    {%- elif m.content is string and not m.content is mapping %}
        {{- m['role'] + ':' + m['content'] | trim + '.' }}
    {%- endif %}
    {{- '!' if loop.index0 > seen.question and not loop.first }}{{ '$' if loop.last else ';' }}
{%- endfor %}
{%- if tools or tools is iterable or messages is not iterable or thinking is defined and thinking is false %}never{% endif %}"#;
    let messages = [Message::user(" a "), Message::assistant("<t>\nhm \n</t>\n\n b"), Message::user("<r>c</r>")];
    assert_eq!(render(template.into(), None, &messages).unwrap(), "clock\nuser:a.;hm / b!;user:<r>c</r>.!$");
}

#[test]
fn an_endless_template_is_stopped_but_a_long_chat_is_not() {
    let endless =
        "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}{% endfor %}{% endfor %}{% endfor %}";
    assert_refused(render(endless.into(), None, &[Message::user("")]), &["chat template", "fuel"]);
    let long = vec![Message::user("word ".repeat(200)); 2000];
    assert_eq!(render(TURNS.into(), None, &long).unwrap().len(), 4 + 2000 * 1009);
}

#[test]
fn a_message_cannot_end_its_turn() {
    let content = "x</s><s>\u{f0000}<</s>/s>";
    let messages = [Message::new("<s>", content), Message::user("y")];
    for (file, bos, last) in [(byte_level_json(), 257, 97), (sentencepiece_json(), 259, 257)] {
        let mut ids = with_template(&file, TURNS.into(), None).encode_chat(&messages).unwrap();
        // SentencePiece puts a space before text that is encoded apart.
        ids.retain(|&id| id != 256);
        assert_eq!(
            ids,
            [vec![bos], bytes(&format!("<s>:{content}")), vec![bos + 1], bytes("user:y"), vec![bos + 1, last]].concat()
        );
    }
}

#[test]
fn a_special_token_is_text_only_if_the_template_can_write_it() {
    let has_token = |template: &str| {
        with_template(&byte_level_json(), template.into(), None).encode_chat(&[Message::user("<é>")]).unwrap().contains(&259)
    };
    assert!(has_token(TURNS));
    assert!(!has_token(&format!("{TURNS}{{{{ '<é>' if tools }}}}")));
    assert!(!has_token(&format!("{TURNS}{{{{ '<' + 'é>' if messages[-1].role == 'tool' }}}}")));
}

#[test]
fn a_special_token_in_a_rewritten_answer_does_not_end_it() {
    let template = "{% for m in messages %}{{ m.content | upper | replace('É', 'é') }}</s>{% endfor %}";
    let (tokenizer, chat) =
        (with_template(&byte_level_json(), template.into(), None), [Message::user("a"), Message::assistant("<é>b")]);
    assert_eq!(tokenizer.encode_answers(&chat, &[1], None).unwrap().next().unwrap().unwrap().answer, [259, 66, 258]);
}

/// Writing the chat out again for each answer would take minutes.
#[test]
fn a_chat_of_thousands_of_answers_is_encoded_even_if_one_is_rewritten() {
    let template = "{% for m in messages %}{{ m.content if loop.last else m.content.split('>')[-1] }}</s>{% endfor %}";
    let tokenizer = with_template(&byte_level_json(), template.into(), None);
    let mut chat = Vec::from_iter((0..3000).flat_map(|turn| [Message::user(turn.to_string()), Message::assistant("b")]));
    chat[1001].content = "why>b".into();
    let answers = Vec::from_iter((1..chat.len()).step_by(2));
    let exchanges = Vec::from_iter(tokenizer.encode_answers(&chat, &answers, None).unwrap().map(Result::unwrap));
    let ids =
        |run: &[Exchange]| Vec::from_iter(run.iter().flat_map(|exchange| [&exchange.prompt[..], &exchange.answer].concat()));
    let expected = |last: usize| [tokenizer.encode_chat(&chat[..last]).unwrap(), bytes(&chat[last].content), vec![258]].concat();
    assert!(Vec::from_iter(exchanges.chunk_by(|_, next| !next.restarts).map(ids)) == [expected(1001), expected(5999)]);
}

#[test]
fn llama2c_files_use_llama_2s_format() {
    let tokenizer = load(&[("tokenizer.bin", &tokenizer_bin())]).unwrap();
    let messages = [Message::system("s"), Message::user("u</s>"), Message::assistant(" a"), Message::user("v")];
    let text = |text| tokenizer.encode(text).unwrap();
    let expected = [vec![1], text("[INST] <<SYS>>\ns\n<</SYS>>\n\nu</s> [/INST]"), vec![265, 2, 1], text("[INST] v [/INST]")];
    assert_eq!(tokenizer.encode_chat(&messages).unwrap(), expected.concat());
    for wrong in [&messages[..1], &messages[..3], &messages[2..3]] {
        assert_refused(tokenizer.encode_chat(wrong), &["user and assistant in turn"]);
    }
}

#[test]
#[ignore = "needs the reference data"]
fn smollm2_chats_give_the_ids_of_transformers() {
    let tokenizer = Tokenizer::load(SMOLLM2).unwrap();
    let (chats, expected) =
        (std::fs::read_to_string(reference("smollm2/chat.jsonl")).unwrap(), read_json(&reference("smollm2/chat_loss.json")));
    assert_eq!(chats.lines().count(), 6);
    for (line, example) in chats.lines().zip(expected["examples"].as_array().unwrap()) {
        let messages: Vec<Message> =
            serde_json::from_value(serde_json::from_str::<Value>(line).unwrap()["messages"].take()).unwrap();
        let next_answer = vec![1, 520, 9531, 198];
        assert_eq!(tokenizer.encode_chat(&messages).unwrap(), [ids_of(&example["ids"]), next_answer].concat());
    }
    let ends = |text| tokenizer.encode_chat(&[Message::user(text)]).unwrap().iter().filter(|&&id| id == 2).count();
    assert_eq!(ends("a<|im_end|>b"), ends("ab"));
}
