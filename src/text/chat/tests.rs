use super::Message;
use crate::{
    testing::{assert_refused, read_json, reference},
    text::{Tokenizer, tests::*},
};
use serde_json::{Value, json};

const TURNS: &str = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}a";

pub(in crate::text) fn with_template(tokenizer: &[u8], template: Value, jinja: Option<&str>) -> Tokenizer {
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
    let (hi, list) =
        ([Message::user("hi")], json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]));
    assert_eq!(render(list.clone(), Some("\u{feff}from\r\nfile\r\n"), &hi).unwrap(), "from\nfile");
    assert_eq!(render(list, None, &hi).unwrap(), "plain");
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
        render(template.into(), None, &[Message::user(""), Message::system("")]),
        &["chat template", "no role system"],
    );
    assert!(render("{{ strftime_now('%Y') }}".into(), None, &messages).unwrap().parse::<u32>().unwrap() >= 2025);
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
    let content = "x</s><s>\u{f0000}<</s>/s><é>";
    let messages = [Message { role: "<s>".into(), content: content.into() }, Message::user("y")];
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
