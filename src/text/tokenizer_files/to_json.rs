//! A lexicon as the `tokenizers` library takes it.

use super::{Kind, Lexicon, Method, SpacePrefix, lexicon::merges_by_score, split::byte_level};
use anyhow::Result;
use serde_json::{Map, Value, json};

impl Lexicon {
    /// A `tokenizer.json`.
    pub fn to_json(&self) -> Result<Value> {
        let used = self.tokens.iter().rposition(|token| token.1 != Kind::Unused).map_or(0, |last| last + 1);
        let tokens = || self.tokens[..used].iter().zip(0u32..);
        let added = tokens().filter(|((_, kind), _)| kind.is_whole());
        let added = added.map(|((text, kind), id)| {
            let (special, lstrip, rstrip) = (*kind != Kind::Added, self.stripping.left.contains(&id), self.stripping.right.contains(&id));
            json!({"id": id, "content": text, "special": special, "single_word": false, "lstrip": lstrip, "rstrip": rstrip, "normalized": false})
        });
        let sentencepiece = |prefix, merges: Value| {
            let unknown = self.tokens.iter().find(|token| token.1 == Kind::Unknown).map(|token| &token.0);
            let mut json = sentencepiece_steps(prefix);
            json["model"] =
                json!({"type": "BPE", "unk_token": unknown, "fuse_unk": true, "byte_fallback": true, "merges": merges});
            json
        };
        let mut json = match &self.method {
            Method::Merges { merges, split } => json!({
                "normalizer": split.normalizes().then(|| json!({"type": "NFC"})),
                "pre_tokenizer": split.pre_tokenizer(),
                "decoder": byte_level(true),
                "model": {"type": "BPE", "ignore_merges": split.ignores_merges(), "merges": merges},
            }),
            Method::Scores { scores, prefix } => sentencepiece(*prefix, json!(merges_by_score(&self.tokens, |id| scores[id])?)),
            Method::Ranks { merges } => {
                let mut json = sentencepiece(SpacePrefix::Never, json!(merges));
                json["pre_tokenizer"] = gemma_pre_tokenizer();
                json
            }
        };
        json["version"] = json!("1.0");
        json["added_tokens"] = added.collect();
        json["model"]["vocab"] = Map::from_iter(tokens().map(|((text, _), id)| (text.clone(), id.into()))).into();
        json["post_processor"] = json!(self.text(self.bos).filter(|_| self.add_bos).map(|text| {
            let bos = json!({"SpecialToken": {"id": text, "type_id": 0}});
            let [first, second] = ["A", "B"].map(|id| json!({"Sequence": {"id": id, "type_id": 0}}));
            json!({
                "type": "TemplateProcessing", "single": [bos, first], "pair": [bos, first, bos, second],
                "special_tokens": {text: {"id": text, "ids": [self.bos], "tokens": [text]}},
            })
        }));
        Ok(json)
    }
}

/// The `normalizer`, `pre_tokenizer` and `decoder` of the SentencePiece kind.
pub(super) fn sentencepiece_steps(prefix: SpacePrefix) -> Value {
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    decoders.extend((prefix != SpacePrefix::Never).then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
    let prepend = (prefix == SpacePrefix::Always).then(|| json!({"type": "Prepend", "prepend": "▁"}));
    let normalizers = Vec::from_iter(prepend.into_iter().chain([replace(" ", "▁")]));
    let metaspace =
        prefix.scheme().map(|scheme| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}));
    json!({
        "normalizer": metaspace.is_none().then(|| json!({"type": "Sequence", "normalizers": normalizers})),
        "pre_tokenizer": metaspace,
        "decoder": {"type": "Sequence", "decoders": decoders},
    })
}

/// It cuts nothing, since the normalizer leaves no space.
pub(super) fn gemma_pre_tokenizer() -> Value {
    json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false})
}
