//! The tokens that llama.cpp stops at because of their text. Its converter relies on that, and leaves their ids out of a GGUF file.

const END_OF_TURN: &str = "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> <end_of_turn> \
    <|endoftext|> <|end_of_text|> </s> <EOT> _<EOT> [EOT] [EOS] <eos> <turn|> <|tool_response> <end_of_utterance> \
    <｜end▁of▁sentence｜> [e~[";
/// Padding, and the marks between the files of a code model's training text.
const END_OF_FILE: &str =
    "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame> <|file_sep|>";
/// The first token of each pair ends nothing in a vocabulary that also has the second.
const EXCEPTIONS: [(&str, &str); 3] = [("<|end|>", "<|return|>"), ("<|end|>", "<|flush|>"), ("</s>", "<|tool_response>")];

/// Whether a token with this text ends a turn or a text in some model.
pub fn ends_turn(text: &str) -> bool {
    text.starts_with(['<', '[', '_']) && END_OF_TURN.split(' ').any(|known| known == text)
}

/// The ids of the added tokens that end generation.
pub fn by_text(added: &[(u32, String)]) -> impl Iterator<Item = u32> {
    let is_exception =
        |text: &str| EXCEPTIONS.iter().any(|&(end, other)| end == text && added.iter().any(|token| token.1 == other));
    let is_end = |text: &str| ends_turn(text) || END_OF_FILE.split(' ').any(|known| known == text);
    added.iter().filter(move |(_, text)| is_end(text) && !is_exception(text)).map(|&(id, _)| id)
}
