//! Every size and threshold by which kernels are chosen, and the values that a sweep tries for each.

use super::{Adapter, Variant, Workload};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// How work is cut into workgroups. It changes results only by the order of their sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tiling {
    /// The most threads in a workgroup of a matrix-vector product.
    pub matvec_threads: usize,
    /// That workgroup takes more rounds of channels only while this many workgroups are left.
    pub matvec_groups: usize,
    /// Up to this many rows, reading the weights again for every four rows beats filling a tile with padding.
    pub matvec_rows: usize,
    /// Up to a tile's height and this many million multiplications, it also beats the dispatches that tiles add.
    pub matvec_work: usize,
    /// From this many million multiplications, a matrix-vector product gains more from `dot4` than rounding x costs.
    /// Below it, one with 8-bit weights reads x coalesced.
    pub dot4_work: usize,
    /// Up to this many rows, `dot4-tiled` takes the place of `coop` where both are in use.
    pub int8_rows: usize,
    /// The GPU's cores. Tiles are 128 wide only if they keep most of those busy.
    pub large_tiles: usize,
    /// Tiles of 64 split their sums, to make up to this many workgroups.
    pub small_tiles: usize,
    /// The fewest terms that a tile of 64 sums in a split. 0 never splits.
    pub split_terms: usize,
    /// Threads on a tile of attention without matrix units. Heads of more than 64 get at least 128.
    pub attention_threads: usize,
    /// Decoding gives each query head a workgroup of its own, while that makes no more than this many.
    pub attention_groups: usize,
}

/// One field of a [`Tiling`].
pub struct Knob {
    pub(crate) name: &'static str,
    pub(crate) field: fn(&mut Tiling) -> &mut usize,
    /// The only ones that it may have.
    pub(crate) values: &'static [usize],
    pub(crate) workloads: &'static [Workload],
}

impl Knob {
    pub(crate) fn named(name: &str) -> Self {
        Tiling::KNOBS.into_iter().find(|knob| knob.name == name).expect("the tiling has a knob of that name")
    }
}

macro_rules! knob {
    ($name:ident, $values:expr, [$($workload:ident),*]) => {
        Knob { name: stringify!($name), field: |tiling| &mut tiling.$name, values: &$values, workloads: &[$(Workload::$workload),*] }
    };
}

impl Default for Tiling {
    /// For a large GPU such as an H100: over 100 cores that each hold a few workgroups.
    fn default() -> Self {
        Self {
            matvec_threads: 256,
            matvec_groups: 512,
            matvec_rows: 8,
            matvec_work: 64,
            dot4_work: 4,
            int8_rows: 0,
            large_tiles: 128,
            small_tiles: 256,
            split_terms: 256,
            attention_threads: 128,
            attention_groups: 256,
        }
    }
}

impl Tiling {
    /// In the order that they are swept: what tiles cost comes before when to use them.
    pub(crate) const KNOBS: [Knob; 11] = [
        knob!(matvec_threads, [32, 64, 128, 256], [Decode]),
        knob!(matvec_groups, [8, 32, 128, 512, 2048], [Decode]),
        knob!(dot4_work, [0, 2, 4, 8, 32, 128], [Decode, FewRows]),
        knob!(int8_rows, [0, 16, 64, 1 << 20], [FewRows, Prefill]),
        knob!(large_tiles, [16, 32, 64, 128, 256, 1 << 20], [Prefill, Training]),
        knob!(small_tiles, [32, 64, 128, 256, 512, 1024], [FewRows, Prefill, Training]),
        knob!(split_terms, [0, 128, 256, 512, 1024], [FewRows, Prefill, Training]),
        knob!(matvec_work, [0, 16, 64, 256], [FewRows]),
        knob!(matvec_rows, [4, 8, 16, 32], [FewRows]),
        knob!(attention_threads, [64, 128, 256], [Prefill, Training]),
        knob!(attention_groups, [0, 64, 256, 1024], [Decode, FewRows]),
    ];

    /// What an adapter gets until it is tuned.
    pub(crate) fn for_adapter(adapter: &Adapter) -> Self {
        match adapter.info.device_type {
            // A few cores, which no product leaves idle.
            wgpu::DeviceType::Cpu => {
                Self { matvec_rows: 16, matvec_work: 0, dot4_work: 0, split_terms: 0, attention_groups: 0, ..Self::default() }
            }
            // Tens of cores.
            wgpu::DeviceType::IntegratedGpu => Self {
                matvec_groups: 128,
                matvec_work: 16,
                large_tiles: 32,
                small_tiles: 64,
                attention_groups: 64,
                ..Self::default()
            },
            _ => Self::default(),
        }
    }

    /// The same sizes, with crossovers so low that one small model reaches the kernels on both sides of each.
    pub(crate) fn for_probes(self) -> Self {
        let int8_rows = if self.int8_rows > 64 { self.int8_rows } else { 32 };
        let attention_groups = self.attention_groups.min(48);
        Self {
            attention_groups,
            matvec_groups: 128,
            matvec_rows: 4,
            matvec_work: 0,
            dot4_work: 1,
            int8_rows,
            large_tiles: 16,
            ..self
        }
    }

    /// Kernels trust these numbers as sizes.
    pub(crate) fn check(mut self) -> Result<Self> {
        for Knob { name, field, values, .. } in Self::KNOBS {
            let value = *field(&mut self);
            ensure!(values.contains(&value), "the tiling's `{name}` is {value}, and must be one of {values:?}");
        }
        Ok(self)
    }
}

impl Variant {
    /// The knob that decides which shapes it gets.
    pub(crate) fn crossover(self) -> Option<Knob> {
        match self {
            Self::Dot4 => Some(Knob::named("dot4_work")),
            Self::Dot4Tiled => Some(Knob::named("int8_rows")),
            Self::Subgroup | Self::Coop | Self::CoopAttention => None,
        }
    }
}
