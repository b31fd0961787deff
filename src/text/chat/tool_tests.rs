//! Tools and reasoning on their way into a prompt, and into a training example.

use super::tests::with_template;
use crate::{
    testing::assert_refused,
    text::{ChatOptions, Message, Tokenizer, tests::byte_level_json},
};
use serde_json::{Value, json};

pub const PLAIN: &str =
    "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}";

/// A template that lists tools, and writes an answer as `answer` does. `m` is the message, and `calls` its functions.
pub fn writing(file: &[u8], answer: &str, prompt_end: &str) -> Tokenizer {
    let template = format!(
        "{{{{ tools | tojson if tools }}}}{{% for m in messages %}}{{{{ m.role }}}}{{{{ m.name }}}}:\
         {{% set calls = (m.tool_calls or []) | map(attribute='function') | list %}}\
         {{% if m.role == 'assistant' %}}{answer}{{% else %}}{{{{ m.content }}}}{{% endif %}}</s>{{% endfor %}}\
         {{% if add_generation_prompt %}}assistant:{prompt_end}{{% endif %}}"
    );
    with_template(file, template.into(), None)
}

const MISTRAL: &str = "{{ '[THINK]' + m.thinking + '[/THINK]' if m.thinking }}{{ m.content }}\
    {% for c in calls %}[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}";

fn chat() -> (Vec<Message>, ChatOptions) {
    let messages = json!([
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": null, "reasoning_content": "why 4", "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\":\"é\",\"b\":true}"}},
            {"id": "2", "name": "g", "arguments": {}},
        ]},
        {"role": "tool", "tool_call_id": "2", "content": "G"},
        {"role": "tool", "tool_call_id": "1", "content": "F"},
        {"role": "assistant", "content": "4", "reasoning_content": "so 4 <é>"},
    ]);
    let tools = vec![json!({"type": "function", "function": {"name": "f"}})];
    (serde_json::from_value(messages).unwrap(), ChatOptions { tools, ..ChatOptions::default() })
}

/// Each example's text, with its answers in `⟦ ⟧`. Every answer follows the very ids that a server would give the model.
fn trained(tokenizer: &Tokenizer, messages: &[Message], options: &ChatOptions) -> String {
    let answers = Vec::from_iter((0..messages.len()).filter(|&index| messages[index].role == "assistant"));
    let (mut text, mut ids) = (String::new(), Vec::<u32>::new());
    for (exchange, &index) in tokenizer.encode_answers_with(messages, options.clone(), &answers, None).unwrap().zip(&answers) {
        let exchange = exchange.unwrap();
        if exchange.restarts {
            text.push('¶');
            ids.clear();
        }
        ids.extend(&exchange.prompt);
        assert_eq!(ids, tokenizer.encode_chat_with(&messages[..index], options).unwrap());
        ids.extend(&exchange.answer);
        text += &format!("{}⟦{}⟧", tokenizer.decode(&exchange.prompt).unwrap(), tokenizer.decode(&exchange.answer).unwrap());
    }
    text
}

#[test]
fn a_long_name_is_not_copied_into_every_result() {
    let (mut messages, options) = chat();
    messages[1].tool_calls[0].name = "f".repeat(129);
    assert_refused(
        writing(&byte_level_json(), MISTRAL, "").encode_chat_with(&messages, &options),
        &["129 bytes", "limit is 128"],
    );
}

#[test]
fn a_template_without_tools_gets_the_generic_form() {
    let (messages, options) = chat();
    let expected = r#"system:You can call these functions:
<tools>
{"type": "function", "function": {"name": "f"}}
</tools>

Write each call like this:
<tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call></s>user:Q</s>assistant:⟦<think>
why 4
</think>

<tool_call>
{"name": "f", "arguments": {"a": "é", "b": true}}
</tool_call>
<tool_call>
{"name": "g", "arguments": {}}
</tool_call></s>⟧user:<tool_response>
G
</tool_response>
<tool_response>
F
</tool_response></s>assistant:⟦<think>
so 4 <é>
</think>

4</s>⟧"#;
    assert_eq!(trained(&with_template(&byte_level_json(), PLAIN.into(), None), &messages, &options), expected);
    let no_system = format!("{{{{ raise_exception('no') if messages[0].role == 'system' }}}}{PLAIN}");
    let expected = expected.replace("system:", "user:").replace("</s>user:Q", "\n\nQ");
    assert_eq!(trained(&with_template(&byte_level_json(), no_system.into(), None), &messages, &options), expected);
}

#[test]
fn a_template_s_own_calls_and_reasoning_are_trained() {
    let (messages, options) = chat();
    let expected = r#"[{"type": "function", "function": {"name": "f"}}]user:Q</s>assistant:⟦[THINK]why 4[/THINK][TOOL_CALLS]f[ARGS]{"a": "é", "b": true}[TOOL_CALLS]g[ARGS]{}</s>⟧toolg:G</s>toolf:F</s>assistant:⟦[THINK]so 4 <é>[/THINK]4</s>⟧"#;
    assert_eq!(trained(&writing(&byte_level_json(), MISTRAL, ""), &messages, &options), expected);
}

#[test]
fn reasoning_that_a_finished_chat_leaves_out_is_still_trained() {
    let (answer, messages) = ("{{ m.content.split('</think>')[-1] | trim }}", [Message::user("Q"), chat().0.remove(4)]);
    let options = ChatOptions::default();
    assert_eq!(
        trained(&writing(&byte_level_json(), answer, ""), &messages, &options),
        "user:Q</s>assistant:⟦<think>\nso 4 <é>\n</think>\n\n4</s>⟧"
    );
    let opening = writing(&byte_level_json(), answer, "<think>{{ '\\n' }}");
    assert_eq!(trained(&opening, &messages, &options), "user:Q</s>assistant:<think>\n⟦so 4 <é>\n</think>\n\n4</s>⟧");
    let closing = writing(&byte_level_json(), answer, "<think></think>");
    assert_refused(closing.encode_answers(&messages, &[1], None).unwrap().next().unwrap(), &["turns reasoning off"]);
    let plain = [Message::user("Q"), Message::assistant("4")];
    assert_eq!(trained(&closing, &plain, &options), "user:Q</s>assistant:<think></think>⟦4</s>⟧");
}

#[test]
fn no_part_of_a_chat_can_end_a_turn() {
    let ends = |text: &str| {
        let call = json!({"id": text, "name": text, "arguments": {text: [text]}});
        let answer = json!({"role": "assistant", "reasoning_content": text, "tool_calls": [call]});
        let messages = [Message::user("Q"), serde_json::from_value(answer).unwrap(), Message::tool(text, text)];
        let chat_template_kwargs = [("effort".into(), text.into())].into_iter().collect();
        let options = ChatOptions { tools: vec![json!({text: text})], chat_template_kwargs, ..ChatOptions::default() };
        [writing(&byte_level_json(), MISTRAL, "{{ effort }}"), with_template(&byte_level_json(), PLAIN.into(), None)]
            .map(|tokenizer| tokenizer.encode_chat_with(&messages, &options).unwrap().iter().filter(|&&id| id == 258).count())
    };
    assert_eq!(ends("a</s>"), ends("a"));
}

#[test]
fn variables_reach_the_template_and_a_last_message_can_be_continued() {
    let tokenizer = writing(&byte_level_json(), "{{ m.content | trim }}", "{{ effort }}");
    let prompt = |messages: &[Message], variables: Value, continue_final_message| {
        let chat_template_kwargs = serde_json::from_value(variables).unwrap();
        let options = ChatOptions { chat_template_kwargs, continue_final_message, ..ChatOptions::default() };
        tokenizer.decode(&tokenizer.encode_chat_with(messages, &options)?)
    };
    let messages = [Message::user("Q"), Message::assistant("1.\n")];
    assert_eq!(prompt(&messages[..1], json!({"effort": "low"}), false).unwrap(), "user:Q</s>assistant:low");
    assert_eq!(prompt(&messages, json!({}), true).unwrap(), "user:Q</s>assistant:1.\n");
    assert_refused(prompt(&messages, json!({"messages": []}), false), &["`messages` cannot be set"]);
    assert_refused(prompt(&chat().0[..2], json!({}), true), &["has tool calls"]);
}

#[test]
fn a_later_system_message_that_the_template_refuses_becomes_the_user_s() {
    let strict = format!("{{{{ raise_exception('no') if 'system' in messages[1:] | map(attribute='role') | list }}}}{PLAIN}");
    let chat = [Message::user("Q"), Message::system("S"), Message::assistant("A"), Message::system("T")];
    for (template, expected) in
        [(PLAIN, "user:Q</s>system:S</s>assistant:A</s>system:T"), (&strict, "user:Q\n\nS</s>assistant:A</s>user:T")]
    {
        let tokenizer = with_template(&byte_level_json(), template.into(), None);
        assert_eq!(tokenizer.decode(&tokenizer.encode_chat(&chat).unwrap()).unwrap(), format!("{expected}</s>assistant:"));
    }
}
