//! The formats of older programs. Each holds one family, and is frozen: new families and settings do not come here.

pub mod gpt_weights;
pub mod llama2c;
pub mod llmc;
pub mod openelm;
