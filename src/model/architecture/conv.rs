//! The setting of a family's causal convolutions.

use crate::format::json::Json;
use anyhow::{Result, ensure};

/// Far above any model's. A GPU thread keeps that many inputs in registers.
const MAX_TAPS: usize = 64;

/// The kernel size that `key` states.
pub fn conv_taps(json: &Json, key: &str) -> Result<usize> {
    let taps = json.size(key)?;
    ensure!((2..=MAX_TAPS).contains(&taps), "`{key}` is {taps}, but must be from 2 to {MAX_TAPS}");
    Ok(taps)
}
