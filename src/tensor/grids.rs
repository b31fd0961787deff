//! The IQ1, IQ2 and IQ3 types, in which an index into a grid stands for four or eight weights.
//!
//! The grids are part of the format. They are the ggml authors' (MIT licence), and `scripts/weight_types.py` copies them.

use super::{Block, DType};
use half::f16;

const IQ2: [i8; 3] = [8, 25, 43];
const IQ3_XXS: [i8; 8] = [4, 12, 20, 28, 36, 44, 52, 62];
const IQ3_S: [i8; 8] = [1, 3, 5, 7, 9, 11, 13, 15];

/// Every integer that a type's blocks unpack to.
pub const IQ1_LEVELS: [i8; 16] = with_signs(&[1, 7, 9]);
pub const IQ2_LEVELS: [i8; 16] = with_signs(&IQ2);
pub const IQ3_XXS_LEVELS: [i8; 16] = with_signs(&IQ3_XXS);
pub const IQ3_S_LEVELS: [i8; 16] = with_signs(&IQ3_S);

/// IQ1's coordinates are −1, 0 and 1, and a bit says whether ⅛ is added to a point or taken from it. Here they are in eighths.
static IQ1_GRIDS: [[[i8; 8]; 2048]; 2] = {
    let file = include_bytes!("grids/iq1_s.bin");
    [expand(file, &[-7, 1, 9]), expand(file, &[-9, -1, 7])]
};
static IQ2_XXS_GRID: [[i8; 8]; 256] = expand(include_bytes!("grids/iq2_xxs.bin"), &IQ2);
static IQ2_XS_GRID: [[i8; 8]; 512] = expand(include_bytes!("grids/iq2_xs.bin"), &IQ2);
static IQ2_S_GRID: [[i8; 8]; 1024] = expand(include_bytes!("grids/iq2_s.bin"), &IQ2);
static IQ3_XXS_GRID: [[i8; 4]; 256] = expand(include_bytes!("grids/iq3_xxs.bin"), &IQ3_XXS);
static IQ3_S_GRID: [[i8; 4]; 512] = expand(include_bytes!("grids/iq3_s.bin"), &IQ3_S);

const fn with_signs(magnitudes: &[i8]) -> [i8; 16] {
    let (mut levels, mut at) = ([0; 16], 0);
    while at < magnitudes.len() {
        (levels[at], levels[at + 8]) = (magnitudes[at], -magnitudes[at]);
        at += 1;
    }
    levels
}

/// A file holds each point in 16 bits, as an index into `values` for each of its coordinates.
const fn expand<const WIDTH: usize, const POINTS: usize>(file: &[u8], values: &[i8]) -> [[i8; WIDTH]; POINTS] {
    let (mut grid, mut at, bits) = ([[0; WIDTH]; POINTS], 0, 16 / WIDTH);
    while at < WIDTH * POINTS {
        grid[at / WIDTH][at % WIDTH] = values[(file[at * bits / 8] as usize >> (at * bits % 8)) & ((1 << bits) - 1)];
        at += 1;
    }
    grid
}

/// For each byte of signs, a byte of ones wherever it has a bit set.
static NEGATIVE: [u64; 256] = {
    let (mut masks, mut at) = ([0; 256], 0);
    while at < 8 * masks.len() {
        masks[at / 8] |= ((at as u64 / 8) >> (at % 8) & 1) * (0xff << (at % 8 * 8));
        at += 1;
    }
    masks
};

/// Negates the magnitudes whose bit of `signs` is set. None is zero, so no carry leaves its byte.
#[inline(always)]
fn negate(magnitudes: impl bytemuck::Pod, signs: u8) -> [i8; 8] {
    let mask = NEGATIVE[usize::from(signs)];
    bytemuck::cast((bytemuck::cast::<_, u64>(magnitudes) ^ mask) + (mask & 0x0101_0101_0101_0101))
}

/// Seven signs are stored. The eighth makes the count of negative weights even.
#[inline(always)]
fn with_parity(bits: usize) -> u8 {
    let signs = bits as u8 & 127;
    signs | (signs.count_ones() as u8 & 1) << 7
}

impl Block {
    pub(super) fn unpack_grid(&mut self, dtype: DType, bytes: &[u8]) {
        // With a known length and loops of four, no index is checked and every shift is a constant.
        let mut padded = [0; 128];
        padded[..bytes.len()].copy_from_slice(bytes);
        let bytes = &padded;
        let byte = |at: usize| usize::from(bytes[at]);
        let short = |at: usize| usize::from(u16::from_le_bytes([bytes[at], bytes[at + 1]]));
        let word = |at: usize| short(at) | short(at + 2) << 16;
        let nibble = |at: usize, index: usize| byte(at + index / 2) >> (index % 2 * 4) & 15;
        let half = |bits: usize| f16::from_bits(bits as u16).to_f32();
        // Below, `g` counts groups of 16 weights, and `e` runs of eight.
        match dtype {
            DType::Iq2Xxs => self.fill(
                half(short(0)) / 8.0,
                |g| word(6 + g / 2 * 8) >> 28,
                |e| negate(IQ2_XXS_GRID[byte(2 + e / 4 * 8 + e % 4)], with_parity(word(6 + e / 4 * 8) >> (e % 4 * 7))),
            ),
            DType::Iq2Xs => self.fill(
                half(short(0)) / 8.0,
                |g| nibble(66, g),
                |e| negate(IQ2_XS_GRID[short(2 + 2 * e) & 511], with_parity(short(2 + 2 * e) >> 9)),
            ),
            DType::Iq2S => self.fill(
                half(short(0)) / 8.0,
                |g| nibble(74, g),
                |e| negate(IQ2_S_GRID[byte(2 + e) | (byte(66 + e / 4) >> (e % 4 * 2) & 3) << 8], bytes[34 + e]),
            ),
            DType::Iq3Xxs => self.fill(
                half(short(0)) / 4.0,
                |g| word(66 + g / 2 * 4) >> 28,
                |e| {
                    negate(
                        [IQ3_XXS_GRID[byte(2 + 2 * e)], IQ3_XXS_GRID[byte(3 + 2 * e)]],
                        with_parity(word(66 + e / 4 * 4) >> (e % 4 * 7)),
                    )
                },
            ),
            DType::Iq3S => {
                let point = |q: usize| IQ3_S_GRID[byte(2 + q) | (byte(66 + q / 8) >> (q % 8) & 1) << 8];
                self.fill(half(short(0)), |g| nibble(106, g / 2), |e| negate([point(2 * e), point(2 * e + 1)], bytes[74 + e]));
            }
            DType::Iq1S => {
                let high = |e: usize| short(34 + e / 4 * 2);
                self.fill(
                    half(short(0)) / 8.0,
                    |g| high(2 * g) >> 12 & 7,
                    |e| IQ1_GRIDS[high(e) >> 15][byte(2 + e) | (high(e) >> (e % 4 * 3) & 7) << 8],
                );
            }
            DType::Iq1M => self.fill(
                half((0..4).map(|at| short(48 + 2 * at) >> 12 << (4 * at)).sum()) / 8.0,
                |g| short(48 + g / 4 * 2) >> (g % 4 * 3) & 7,
                |e| IQ1_GRIDS[nibble(32, e) >> 3][byte(e) | (nibble(32, e) & 7) << 8],
            ),
            _ => panic!("{dtype} has no grid"),
        }
    }

    /// Every factor is odd, and is stored without its last bit.
    #[inline(always)]
    fn fill(&mut self, scale: f32, factor: impl Fn(usize) -> usize, eight: impl Fn(usize) -> [i8; 8]) {
        self.scale = scale;
        self.factors = std::array::from_fn(|group| [2 * factor(group) as i8 + 1, 0]);
        for (run, integers) in self.integers.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            for (at, integers) in integers.as_chunks_mut().0.iter_mut().enumerate() {
                *integers = eight(4 * run + at);
            }
        }
    }
}
