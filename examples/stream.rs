//! Streams the answer to one question.

use shadelm::{Engine, Message, Options};
use std::io::{Write, stdout};

fn main() -> shadelm::Result<()> {
    let mut engine = Engine::load("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::default())?;
    let mut request = engine.chat_request(&[Message::user("Why is the sky blue?")])?;
    request.max_tokens = Some(100);
    for output in engine.generate(request)? {
        print!("{}", output?.text);
        stdout().flush()?;
    }
    Ok(())
}
