//! The vector parts that kernels are made of.
//!
//! Everything that handles a vector is `#[inline(always)]`, closures too: it is compiled for an instruction set by being
//! inlined into a `dispatch!` or a `vectorize`.

use fearless_simd::{
    Level, f32x4, f32x8, f32x16, i16x16, i16x32, i32x8, i32x16, prelude::*, u8x16, u16x8, u16x32, u32x8, u32x16,
};

/// Floats in the vector that kernels work on: one register with AVX-512, two with AVX2, four with NEON.
pub const LANES: usize = 16;
/// The rows that a matrix product's micro-kernel takes at once, as a *strip*. Each has a vector of sums in registers.
pub const STRIP: usize = 6;

/// Runs `$work` with `$simd` set to the best instruction set of `$level`.
///
/// x86 without AVX2 gets SSE2. Kernels for SSE4.2 as well would lengthen every build, for processors that are now rare.
macro_rules! dispatch {
    ($level:expr, $simd:ident => $work:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx512($simd) => $crate::cpu::simd::dispatch!($simd => $work),
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx2($simd) => $crate::cpu::simd::dispatch!($simd => $work),
            #[cfg(target_arch = "x86_64")]
            level => {
                let $simd = level.as_sse2().expect("SSE2 is part of x86-64");
                $crate::cpu::simd::dispatch!($simd => $work)
            }
            #[cfg(not(target_arch = "x86_64"))]
            level => fearless_simd::dispatch!(level, $simd => $work),
        }
    };
    ($simd:ident => $work:expr) => {
        fearless_simd::Simd::vectorize($simd, #[inline(always)] || $work)
    };
}
pub(super) use dispatch;

pub fn describe(level: Level, threads: usize) -> String {
    format!("CPU ({}, {threads} thread{})", level_name(level), if threads == 1 { "" } else { "s" })
}

fn level_name(level: Level) -> &'static str {
    match level {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(_) => "AVX-512",
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(_) => "AVX2",
        #[cfg(target_arch = "x86_64")]
        Level::Sse4_2(_) | Level::Sse2(_) => "SSE2",
        #[cfg(target_arch = "aarch64")]
        Level::Neon(_) => "NEON",
        _ => "portable",
    }
}

/// Up to [`LANES`] values, then `padding`.
#[inline(always)]
fn padded<S: Simd>(simd: S, values: &[f32], padding: f32) -> f32x16<S> {
    let mut lanes = [padding; LANES];
    lanes[..values.len()].copy_from_slice(values);
    lanes.simd_into(simd)
}

/// The first [`LANES`] of `values`, or all of them and then zeros.
#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32]) -> f32x16<S> {
    match values.first_chunk::<LANES>() {
        Some(&whole) => whole.simd_into(simd),
        None => padded(simd, values, 0.0),
    }
}

/// The reverse of [`load`].
#[inline(always)]
pub fn store<S: Simd>(vector: f32x16<S>, values: &mut [f32]) {
    match values.first_chunk_mut::<LANES>() {
        Some(whole) => *whole = *vector,
        None => values.copy_from_slice(&vector.as_slice()[..values.len()]),
    }
}

/// `y = f(y, inputs)`, element by element.
#[inline(always)]
pub fn update<S: Simd, const N: usize>(
    simd: S,
    y: &mut [f32],
    inputs: [&[f32]; N],
    f: impl Fn(f32x16<S>, [f32x16<S>; N]) -> f32x16<S>,
) {
    let (whole, rest) = y.as_chunks_mut::<LANES>();
    let (count, mut x) = (whole.len(), [f32x16::splat(simd, 0.0); N]);
    let chunks = inputs.map(|input| &input.as_chunks::<LANES>().0[..count]);
    for (at, y) in whole.iter_mut().enumerate() {
        for (x, chunks) in x.iter_mut().zip(chunks) {
            *x = chunks[at].simd_into(simd);
        }
        *y = *f((*y).simd_into(simd), x);
    }
    if !rest.is_empty() {
        for (x, input) in x.iter_mut().zip(inputs) {
            *x = padded(simd, &input[count * LANES..][..rest.len()], 0.0);
        }
        rest.copy_from_slice(&f(padded(simd, rest, 0.0), x).as_slice()[..rest.len()]);
    }
}

/// Folds each lane on its own. The last vector is filled up with `padding`.
#[inline(always)]
pub fn fold<S: Simd, T>(simd: S, x: &[f32], padding: f32, mut state: T, f: impl Fn(T, f32x16<S>) -> T) -> T {
    let (whole, rest) = x.as_chunks::<LANES>();
    for &x in whole {
        state = f(state, x.simd_into(simd));
    }
    if rest.is_empty() { state } else { f(state, padded(simd, rest, padding)) }
}

/// `Σ f(x)`, where `f(neutral)` is 0. Pieces are summed apart, so that small terms still count in a long row.
#[inline(always)]
pub fn sum<S: Simd>(simd: S, x: &[f32], neutral: f32, f: impl Fn(f32x16<S>) -> f32x16<S>) -> f64 {
    let mut total = 0.0;
    for piece in x.chunks(32 * LANES) {
        let sums = fold(
            simd,
            piece,
            neutral,
            f32x16::splat(simd, 0.0),
            #[inline(always)]
            |sums, x| sums + f(x),
        );
        total += f64::from(sums.reduce_sum());
    }
    total
}

/// The least and the greatest value, or `None` if any is not finite.
#[inline(always)]
pub fn bounds<S: Simd>(simd: S, x: &[f32]) -> Option<(f32, f32)> {
    let first = f32x16::splat(simd, x[0]);
    let (least, greatest, zero) = fold(
        simd,
        x,
        x[0],
        (first, first, f32x16::splat(simd, 0.0)),
        #[inline(always)]
        |(least, greatest, zero), x| (least.min(x), greatest.max(x), zero + x * 0.0),
    );
    if zero.reduce_sum() == 0.0 { Some((least.reduce_min(), greatest.reduce_max())) } else { None }
}

/// `e^x` for `x ≤ 0`. NaN stays NaN. Below −64 it gives 0, which keeps slow subnormal numbers out of later products.
#[inline(always)]
pub fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    /// Adding this rounds to a whole number n, and leaves the exponent field of 2ⁿ in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    /// ln 2 in two parts; n times the first is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];

    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let rest = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    let mut series = f32x16::splat(x.simd, 1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(rest, 1.0f32 / factorial);
    }
    x.simd_lt(-64.0).select(f32x16::splat(x.simd, 0.0), series * f32x16::from_bits(rounded.to_bits() << 23))
}

/// The greatest value, and `Σ exp(x − greatest)`. Both are NaN if any value is not finite.
#[inline(always)]
pub fn sum_exp<S: Simd>(simd: S, x: &[f32]) -> (f32, f64) {
    let Some((_, row_max)) = bounds(simd, x) else { return (f32::NAN, f64::NAN) };
    let total = sum(
        simd,
        x,
        f32::NEG_INFINITY,
        #[inline(always)]
        |x| exp(x - row_max),
    );
    (row_max, total)
}

/// `ln Σ eˣ`, or NaN if any value is not finite.
#[inline(always)]
pub fn log_sum_exp<S: Simd>(simd: S, x: &[f32]) -> f64 {
    let (row_max, total) = sum_exp(simd, x);
    f64::from(row_max) + total.ln()
}

/// The micro-kernel of every float matrix product: `sums[r] += Σₖ a[r][k] · b(k)` for k below `depth`.
#[inline(always)]
pub fn multiply<S: Simd, const R: usize>(
    mut sums: [f32x16<S>; R],
    mut a: [&[f32]; R],
    depth: usize,
    b: impl Fn(usize) -> f32x16<S>,
) -> [f32x16<S>; R] {
    for a in &mut a {
        *a = &a[..depth];
    }
    for k in 0..depth {
        let b = b(k);
        for (sum, a) in sums.iter_mut().zip(&a) {
            *sum = b.mul_add(a[k], *sum);
        }
    }
    sums
}

/// Transposes `from`, which has rows of `cols`. Both its sides are multiples of 4.
#[inline(always)]
pub fn transpose<S: Simd>(simd: S, from: &[f32], cols: usize, to: &mut [f32]) {
    let (from, to) = (from.as_chunks::<4>().0, to.as_chunks_mut::<4>().0);
    let (across, down) = (cols / 4, from.len() / cols);
    for (col, to) in to.chunks_exact_mut(4 * down).take(across).enumerate() {
        for (row, from) in from.chunks_exact(4 * across).enumerate() {
            let even = f32x4::simd_from(simd, from[col]).interleave(from[2 * across + col]);
            let odd = f32x4::simd_from(simd, from[across + col]).interleave(from[3 * across + col]);
            let (low, high) = (even.0.interleave(odd.0), even.1.interleave(odd.1));
            (to[row], to[down + row], to[2 * down + row], to[3 * down + row]) = (*low.0, *low.1, *high.0, *high.1);
        }
    }
}

/// The first four 32-bit words of each of [`LANES`] rows: a vector for each word, with a row in each lane.
#[inline(always)]
pub fn columns<'a, S: Simd>(simd: S, row: impl Fn(usize) -> &'a [u8]) -> [u32x16<S>; 4] {
    let load = {
        #[inline(always)]
        |at: usize| u8x16::from_slice(simd, &row(at)[..16])
    };
    let stack = {
        #[inline(always)]
        |at: usize| load(at).combine(load(at + 4)).combine(load(at + 8).combine(load(at + 12))).bitcast()
    };
    transpose_quads([stack(0), stack(1), stack(2), stack(3)])
}

/// As [`columns`], for the first four words and the next four. AVX-512 does that with half the loads.
#[inline(always)]
pub fn more_columns<'a, S: Simd>(simd: S, row: impl Fn(usize) -> &'a [u8]) -> [[u32x16<S>; 4]; 2] {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        use fearless_simd::u8x32;
        use std::arch::x86_64::{__m512i, _mm512_shuffle_i64x2};
        fearless_simd::kernel!(
            #[inline(always)]
            fn deinterleave(avx512: Avx512, a: __m512i, b: __m512i) -> [__m512i; 2] {
                [_mm512_shuffle_i64x2::<0b10_00_10_00>(a, b), _mm512_shuffle_i64x2::<0b11_01_11_01>(a, b)]
            }
        );
        let load = {
            #[inline(always)]
            |at: usize| u8x32::from_slice(simd, &row(at)[..32]).combine(u8x32::from_slice(simd, &row(at + 4)[..32])).into()
        };
        let (mut first, mut second) = ([u32x16::splat(simd, 0); 4], [u32x16::splat(simd, 0); 4]);
        for (at, (first, second)) in first.iter_mut().zip(&mut second).enumerate() {
            let [low, high] = deinterleave(avx512, load(at), load(at + 8));
            (*first, *second) = (low.simd_into(simd), high.simd_into(simd));
        }
        return [transpose_quads(first), transpose_quads(second)];
    }
    let later = {
        #[inline(always)]
        |at: usize| &row(at)[16..]
    };
    [columns(simd, &row), columns(simd, later)]
}

/// Transposes four squares of 4×4 words that lie side by side.
#[inline(always)]
fn transpose_quads<S: Simd>([a, b, c, d]: [u32x16<S>; 4]) -> [u32x16<S>; 4] {
    let (even, odd) = (interleave_quads(a, c), interleave_quads(b, d));
    let (low, high) = (interleave_quads(even[0], odd[0]), interleave_quads(even[1], odd[1]));
    [low[0], low[1], high[0], high[1]]
}

/// Interleaves each four lanes by themselves, which x86 does faster than whole vectors.
#[inline(always)]
fn interleave_quads<S: Simd>(a: u32x16<S>, b: u32x16<S>) -> [u32x16<S>; 2] {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = a.simd.level().as_avx512() {
        use std::arch::x86_64::{__m512i, _mm512_unpackhi_epi32, _mm512_unpacklo_epi32};
        fearless_simd::kernel!(
            #[inline(always)]
            fn interleave(avx512: Avx512, a: __m512i, b: __m512i) -> [__m512i; 2] {
                [_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b)]
            }
        );
        let [low, high] = interleave(avx512, a.into(), b.into());
        return [low.simd_into(a.simd), high.simd_into(a.simd)];
    }
    let ((a, c), (b, d)) = (a.split(), b.split());
    let (first, second) = (interleave_two_quads(a, b), interleave_two_quads(c, d));
    [first[0].combine(second[0]), first[1].combine(second[1])]
}

#[inline(always)]
fn interleave_two_quads<S: Simd>(a: u32x8<S>, b: u32x8<S>) -> [u32x8<S>; 2] {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = a.simd.level().as_avx2() {
        use std::arch::x86_64::{__m256i, _mm256_unpackhi_epi32, _mm256_unpacklo_epi32};
        fearless_simd::kernel!(
            #[inline(always)]
            fn interleave(avx2: Avx2, a: __m256i, b: __m256i) -> [__m256i; 2] {
                [_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)]
            }
        );
        let [low, high] = interleave(avx2, a.into(), b.into());
        return [low.simd_into(a.simd), high.simd_into(a.simd)];
    }
    let ((a, c), (b, d)) = (a.split(), b.split());
    let (first, second) = (a.interleave(b), c.interleave(d));
    [first.0.combine(second.0), first.1.combine(second.1)]
}

/// The sum of each of [`LANES`] rows, in its lane.
#[inline(always)]
pub fn sum_lanes<S: Simd>(row: impl Fn(usize) -> i32x8<S>) -> i32x16<S> {
    let merge = {
        #[inline(always)]
        |a: i32x8<S>, b: i32x8<S>| {
            let [low, high] = interleave_two_quads(a.bitcast(), b.bitcast());
            (low + high).bitcast::<i32x8<S>>()
        }
    };
    let four = {
        #[inline(always)]
        |at: usize| merge(merge(row(at), row(at + 2)), merge(row(at + 1), row(at + 3))).split()
    };
    let eight = {
        #[inline(always)]
        |at: usize| {
            let (first, second) = (four(at), four(at + 4));
            first.0.combine(second.0) + first.1.combine(second.1)
        }
    };
    eight(0).combine(eight(8))
}

/// Whether this is AVX-512. A vector of [`LANES`] is then one of 32 registers, and [`add_byte_products`] works.
pub const fn is_wide<S: Simd>() -> bool {
    S::f32s::LEN == LANES
}

/// Adds to each lane the dot product of its four unsigned `bytes` and the four signed ones in `x`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn add_byte_products<S: Simd>(sums: i32x16<S>, bytes: u16x32<S>, x: i32) -> i32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = sums.simd.level().as_avx512() {
        use std::arch::x86_64::{__m512i, _mm512_dpbusd_epi32, _mm512_set1_epi32};
        fearless_simd::kernel!(
            #[inline(always)]
            fn add(avx512: Avx512, sums: __m512i, bytes: __m512i, x: i32) -> __m512i {
                _mm512_dpbusd_epi32(sums, bytes, _mm512_set1_epi32(x))
            }
        );
        return add(avx512, sums.into(), bytes.into(), x).simd_into(sums.simd);
    }
    unreachable!("only AVX-512 multiplies bytes")
}

/// Adds to each lane the dot product of its two `pairs` and the two 16-bit integers in `x`. No sum may overflow.
#[inline(always)]
pub fn add_pair_products<S: Simd>(sums: i32x16<S>, pairs: i16x32<S>, x: i32) -> i32x16<S> {
    let simd = sums.simd;
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        use std::arch::x86_64::{__m512i, _mm512_dpwssds_epi32, _mm512_set1_epi32};
        // LLVM would split the form that does not saturate into two instructions.
        fearless_simd::kernel!(
            #[inline(always)]
            fn add(avx512: Avx512, sums: __m512i, pairs: __m512i, x: i32) -> __m512i {
                _mm512_dpwssds_epi32(sums, pairs, _mm512_set1_epi32(x))
            }
        );
        return add(avx512, sums.into(), pairs.into(), x).simd_into(simd);
    }
    if cfg!(target_arch = "x86_64") {
        return sums + pairs.pairwise_dot_product(i32x16::splat(simd, x).bitcast::<i16x32<S>>());
    }
    add_pair_products_apart(sums, pairs, x)
}

/// NEON has no products of pairs, but it multiplies, widens and adds in one instruction.
#[inline(always)]
pub fn add_pair_products_apart<S: Simd>(sums: i32x16<S>, pairs: i16x32<S>, x: i32) -> i32x16<S> {
    let (simd, (low, high)) = (sums.simd, pairs.split());
    let (first, second) = low.deinterleave(high);
    let first = first.widening_mul(i16x16::splat(simd, x as i16));
    let second = second.widening_mul(i16x16::splat(simd, (x >> 16) as i16));
    sums + first.0.combine(first.1) + second.0.combine(second.1)
}

/// Widens the bits of eight f16 values.
#[inline(always)]
pub fn widen_halves<S: Simd>(halves: u16x8<S>) -> f32x8<S> {
    let simd = halves.simd;
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd.level().as_avx2() {
        use std::arch::x86_64::{__m128i, __m256, _mm256_cvtph_ps};
        fearless_simd::kernel!(
            #[inline(always)]
            fn widen(avx2: Avx2, halves: __m128i) -> __m256 {
                _mm256_cvtph_ps(halves)
            }
        );
        return widen(avx2, halves.into()).simd_into(simd);
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(neon) = simd.level().as_neon() {
        use std::arch::aarch64::{float16x4_t, float32x4_t, vcvt_f32_f16};
        fearless_simd::kernel!(
            #[inline(always)]
            fn widen(neon: Neon, halves: [float16x4_t; 2]) -> [float32x4_t; 2] {
                [vcvt_f32_f16(halves[0]), vcvt_f32_f16(halves[1])]
            }
        );
        // SAFETY: any bits are valid f16 values. The safe casts ask for f16 arithmetic, which plain NEON lacks.
        #[expect(unsafe_code)]
        let halves = unsafe { std::mem::transmute::<[u16; 8], [float16x4_t; 2]>(*halves) };
        let [low, high] = widen(neon, halves);
        return f32x4::simd_from(simd, low).combine(f32x4::simd_from(simd, high));
    }
    // Moving the fields into place and rescaling is right for all but infinity and NaN.
    let (low, high) = halves.widen();
    let bits = low.combine(high);
    let magnitude = f32x8::from_bits((bits & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23);
    let magnitude = magnitude.simd_lt(65536.0).select(magnitude, f32x8::from_bits(magnitude.to_bits() | 0x7f80_0000));
    f32x8::from_bits(magnitude.to_bits() | (bits & 0x8000) << 16)
}

/// Asks for some `bytes` to be brought into the L1 cache. The address need not be valid.
#[inline(always)]
pub fn prefetch<S: Simd>(simd: S, start: *const u8, bytes: usize) {
    prefetch_into(simd, true, start, bytes);
}

/// As [`prefetch`], into the L2 cache.
#[inline(always)]
pub fn prefetch_far<S: Simd>(simd: S, start: *const u8, bytes: usize) {
    prefetch_into(simd, false, start, bytes);
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch_into<S: Simd>(simd: S, l1: bool, start: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(sse2) = simd.level().as_sse2() {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        fearless_simd::kernel!(
            #[inline(always)]
            fn fetch(sse2: Sse2, l1: bool, address: *const u8) {
                if l1 { _mm_prefetch::<_MM_HINT_T0>(address.cast()) } else { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
            }
        );
        for line in 0..bytes.div_ceil(64) {
            fetch(sse2, l1, start.wrapping_add(64 * line));
        }
    }
}
