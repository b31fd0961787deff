// For the matrix units, values are divided by a scale and rounded to f16. A scale is a power of two, so products with it
// are exact.
#import attention/heads: HEAD_SIZE, QUERY_HEADS
#import attention/tensors: DY

const F16_LIMIT = 32768.0;          // no value reaches this once it is divided
const MIN_SCALE = 0x1p-63f;    // the product of two scales is never zero
const HEAD_OCTS = (HEAD_SIZE + 7u) / 8u; // an oct is two quads, which are 16 bytes of f16
const SCALES_PITCH = DY + QUERY_HEADS;

// Returns the scale for values whose largest magnitude has these bits. The scale is infinite if a value is not finite.
fn scale_for(bits: u32) -> f32 {
    return max(bitcast<f32>(bits & 0x7f800000u) * (2.0 / F16_LIMIT), MIN_SCALE);
}
