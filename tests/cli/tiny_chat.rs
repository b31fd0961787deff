//! A chat model that is small enough to answer thousands of times: random weights, a token for each byte, and ChatML.

use super::*;
use serde_json::json;

pub const CONTEXT: usize = 512;
pub const END_OF_TURN: u32 = 257;

pub struct TinyChat(tempfile::TempDir);

impl TinyChat {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, json: Value| fs::write(folder.path().join(name), json.to_string()).unwrap();
        // Large weights make the answer depend on the whole prompt.
        let config = json!({
            "model_type": "llama", "vocab_size": 258, "max_position_embeddings": CONTEXT, "hidden_size": 16,
            "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1,
            "tie_word_embeddings": false, "initializer_range": 0.5, "eos_token_id": END_OF_TURN,
        });
        write("config.json", config);

        let special = |id, content| {
            json!({
                "id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false,
                "normalized": false,
            })
        };
        let mut stand_ins = '\u{100}'..;
        let spell = |byte| if matches!(byte, '!'..='~' | '¡'..='¬' | '®'..) { byte } else { stand_ins.next().unwrap() };
        let vocab = Value::from_iter(('\0'..='\u{ff}').map(spell).zip(0..));
        let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
        let tokenizer = json!({
            "added_tokens": [special(256, "<|im_start|>"), special(END_OF_TURN, "<|im_end|>")],
            "pre_tokenizer": byte_level, "decoder": byte_level, "model": {"type": "BPE", "vocab": vocab, "merges": []},
        });
        write("tokenizer.json", tokenizer);
        let template =
            "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n";
        write("tokenizer_config.json", json!({"chat_template": template}));

        fs::write(folder.path().join("data.txt"), "Some words to take one step on.").unwrap();
        let train =
            "train --new config.json --device cpu --data data.txt --seq 4 --batch 1 --steps 1 --val-every 0 -s 1 --out model";
        shadelm(train, &[]).current_dir(&folder).assert().success();
        Self(folder)
    }

    pub fn path(&self) -> String {
        self.0.path().join("model").display().to_string()
    }

    /// What `run --json` gives.
    pub fn run(&self, flags: &str, rest: &[&str]) -> Value {
        json(&format!("run --device cpu --math exact {flags}"), &[rest, &[&self.path()]].concat())
    }
}
