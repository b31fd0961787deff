//! The fast kernel variants. Without them every op still has a baseline that needs no optional feature.

use anyhow::Context;
use std::{collections::BTreeSet, fmt, str::FromStr};

/// Kernels that replace some of the baseline's on a device where they prove right and faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Variant {
    /// Reductions on subgroup instructions.
    Subgroup,
    /// Matrix-vector products of integer weights, on packed int8 dot products.
    Dot4,
    /// Many-row products on the matrix units.
    Coop,
    /// Many-row products of integer weights, on packed int8 dot products. For those weights it takes the place of `Coop`.
    Dot4Tiled,
    /// The attention of prefill and training, and its gradients, on the matrix units.
    CoopAttention,
}

/// A kind of step that a variant or a setting bears on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Workload {
    Decode,
    /// Up to a tile's height: batches and short prompts.
    FewRows,
    Prefill,
    Training,
}

/// The empty set is the baseline.
pub type Variants = BTreeSet<Variant>;

impl Variant {
    /// In the order that they are tried, each on top of the winners before it.
    pub const ALL: [Self; 5] = [Self::Subgroup, Self::Dot4, Self::Coop, Self::Dot4Tiled, Self::CoopAttention];

    /// As `--kernels` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Subgroup => "subgroup",
            Self::Dot4 => "dot4",
            Self::Coop => "coop",
            Self::Dot4Tiled => "dot4-tiled",
            Self::CoopAttention => "coop-attention",
        }
    }

    /// The kinds of step that it speeds up.
    pub(crate) fn workloads(self) -> &'static [Workload] {
        match self {
            Self::Subgroup | Self::Dot4 => &[Workload::Decode, Workload::FewRows],
            Self::Coop | Self::CoopAttention => &[Workload::Prefill, Workload::Training],
            Self::Dot4Tiled => &[Workload::FewRows, Workload::Prefill],
        }
    }

    /// Whether it rounds activations, which exact math forbids.
    pub(crate) fn rounds(self) -> bool {
        self != Self::Subgroup
    }
}

/// Which variants to use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// Those that prove right and faster on this device.
    #[default]
    Auto,
    /// These and no others. Opening a device fails if one is missing or wrong there.
    Only(Variants),
}

impl FromStr for Kernels {
    type Err = anyhow::Error;

    fn from_str(names: &str) -> anyhow::Result<Self> {
        let variant = |name: &str| {
            let known = Variant::ALL.map(Variant::name).join(", ");
            let found = Variant::ALL.into_iter().find(|variant| variant.name() == name.trim());
            found.with_context(|| format!("unknown kernel variant `{name}`; give auto, baseline, or a list of {known}"))
        };
        Ok(match names.to_ascii_lowercase().as_str() {
            "auto" => Self::Auto,
            "baseline" => Self::Only(Variants::new()),
            names => Self::Only(names.split(',').map(variant).collect::<anyhow::Result<_>>()?),
        })
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Only(variants) if variants.is_empty() => f.write_str("baseline"),
            Self::Only(variants) => f.write_str(&variants.iter().map(|variant| variant.name()).collect::<Vec<_>>().join(",")),
        }
    }
}
