//! The element types of weights, and their names.

use anyhow::{bail, ensure};
use std::{fmt, str::FromStr};

const CHOICES: &str = "f32, f16, bf16, q8, q6_k, q5_k_m, q4_k_m (or q4), q4_0";

/// How weights are stored. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision, up to 65,504.
    F16,
    /// The upper half of an f32: its range, with 8 bits of precision.
    Bf16,
    /// int8 in groups of 32 with an f16 scale each (GGUF's Q8_0). A row is padded with zeros to whole groups.
    Q8,
    /// GGUF's Q4_0, padded likewise.
    Q4,
    /// Q4_0 with an f16 offset for each group.
    Q4_1,
    /// Q4_0 with a fifth bit.
    Q5_0,
    /// Q4_1 with a fifth bit.
    Q5_1,
    /// GGUF's Q4_K: blocks of 256, with a 6-bit scale and offset for every 32.
    Q4K,
    /// Q4_K with a fifth bit.
    Q5K,
    /// GGUF's Q6_K: blocks of 256, with an 8-bit scale for every 16.
    Q6K,
    /// GGUF's Q2_K: blocks of 256, with a 4-bit scale and offset for every 16.
    Q2K,
    /// GGUF's Q3_K: blocks of 256, with a 6-bit scale for every 16.
    Q3K,
    /// GGUF's IQ4_NL: Q4_0 with levels that lie closer together near zero.
    Iq4Nl,
    /// IQ4_NL's levels in blocks of 256, with a 6-bit scale for every 32.
    Iq4Xs,
    /// 4-bit floats in groups of 32, with a power of two as the scale.
    Mxfp4,
    /// GGUF's IQ1_S. In it and the next six, an index into a grid stands for several weights.
    Iq1S,
    /// GGUF's IQ1_M.
    Iq1M,
    /// GGUF's IQ2_XXS.
    Iq2Xxs,
    /// GGUF's IQ2_XS.
    Iq2Xs,
    /// GGUF's IQ2_S.
    Iq2S,
    /// GGUF's IQ3_XXS.
    Iq3Xxs,
    /// GGUF's IQ3_S.
    Iq3S,
    /// GGUF's TQ1_0: −1, 0 or 1, five to a byte.
    Tq1_0,
    /// GGUF's TQ2_0: the same, four to a byte.
    Tq2_0,
    /// An f32 scale, then 32 FP8 (E4M3) values.
    Fp8,
    /// An f32 scale, then `block` int8 values: 16, 32, 64, 128 or 256.
    Int8 {
        /// Weights that share the scale.
        block: u16,
    },
}

impl DType {
    /// The types that weights are rounded to by a fixed rule.
    pub const ALL: [Self; 5] = [Self::F32, Self::F16, Self::Bf16, Self::Q8, Self::Q4];
    /// The types that weights are converted to by a search for their scales.
    pub const SEARCHED: [Self; 5] = [Self::Q5_0, Self::Q5_1, Self::Q4K, Self::Q5K, Self::Q6K];
    /// The types that are only read.
    pub const READ_ONLY: [Self; 16] = [
        Self::Fp8,
        Self::Q4_1,
        Self::Q2K,
        Self::Q3K,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Mxfp4,
        Self::Iq1S,
        Self::Iq1M,
        Self::Iq2Xxs,
        Self::Iq2Xs,
        Self::Iq2S,
        Self::Iq3Xxs,
        Self::Iq3S,
        Self::Tq1_0,
        Self::Tq2_0,
    ];

    /// Every type but [`Self::Int8`].
    #[cfg(test)]
    pub(crate) fn every() -> impl Iterator<Item = Self> + Clone {
        Self::ALL.into_iter().chain(Self::SEARCHED).chain(Self::READ_ONLY)
    }

    /// As `inspect` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8 => "q8",
            Self::Q4 => "q4_0",
            Self::Q4_1 => "q4_1",
            Self::Q5_0 => "q5_0",
            Self::Q5_1 => "q5_1",
            Self::Q4K => "q4_k",
            Self::Q5K => "q5_k",
            Self::Q6K => "q6_k",
            Self::Q2K => "q2_k",
            Self::Q3K => "q3_k",
            Self::Iq4Nl => "iq4_nl",
            Self::Iq4Xs => "iq4_xs",
            Self::Mxfp4 => "mxfp4",
            Self::Iq1S => "iq1_s",
            Self::Iq1M => "iq1_m",
            Self::Iq2Xxs => "iq2_xxs",
            Self::Iq2Xs => "iq2_xs",
            Self::Iq2S => "iq2_s",
            Self::Iq3Xxs => "iq3_xxs",
            Self::Iq3S => "iq3_s",
            Self::Tq1_0 => "tq1_0",
            Self::Tq2_0 => "tq2_0",
            Self::Fp8 => "fp8",
            Self::Int8 { .. } => "int8",
        }
    }

    /// Whether each weight stands alone, with no block or scale.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    /// The bits of an integer that rounds about as coarsely. `None` for floats.
    pub(crate) fn precision(self) -> Option<usize> {
        if self == Self::Fp8 { Some(6) } else { self.quant().map(|quant| quant.bits.min(8 * quant.bytes / quant.block)) }
    }

    /// Fails for a type that a caller asked for and that [`Self::encode`] cannot make.
    pub(crate) fn check_writable(self) -> anyhow::Result<()> {
        let is_int8 = matches!(self, Self::Int8 { block: 16 | 32 | 64 | 128 | 256 });
        let is_made = is_int8 || Self::ALL.contains(&self) || Self::SEARCHED.contains(&self);
        ensure!(is_made, "weights cannot be converted to {self}; choose from {CHOICES}");
        Ok(())
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Reads a choice of `--weights`. For a whole model, a K-quant stands for llama.cpp's mix of that name.
impl FromStr for DType {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        Ok(match name.to_ascii_lowercase().as_str() {
            "f32" => Self::F32,
            "f16" => Self::F16,
            "bf16" => Self::Bf16,
            "q8" | "q8_0" => Self::Q8,
            "q6_k" => Self::Q6K,
            "q5_k_m" | "q5_k" => Self::Q5K,
            "q4" | "q4_k_m" | "q4_k" => Self::Q4K,
            "q4_0" => Self::Q4,
            _ => bail!("unknown weight type `{name}`; choose from {CHOICES}"),
        })
    }
}
