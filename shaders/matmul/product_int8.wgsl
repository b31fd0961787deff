// matvec's product of a load of weights with int8 activations. Each thread rounds its own, so that costs no dispatch.
#import input/round: Rounded, dot_digits, round_chunk, sum_digits
#import weights/*: LOAD_QUADS, Load, levels, scaling
#import weights/blocks: BITS, ZERO, signed_bytes
#import weights/matrix: OFFSET

const LOAD_CHUNKS = LOAD_QUADS / 4u;

struct Operand { chunks: array<Rounded, LOAD_CHUNKS>, totals: array<f32, LOAD_CHUNKS> }

fn operand(quads: array<vec4f, LOAD_QUADS>) -> Operand {
    var input: Operand;
    /* unroll */ for (var c = 0u; c < LOAD_CHUNKS; c++) {
        input.chunks[c] = round_chunk(mat4x4(quads[4u * c], quads[4u * c + 1u], quads[4u * c + 2u], quads[4u * c + 3u]));
        input.totals[c] = sum_digits(input.chunks[c].digits);
    }
    return input;
}

fn product(w: Load, input: Operand) -> f32 {
    var sum = 0.0;
    /* unroll */ for (var c = 0u; c < LOAD_CHUNKS; c++) {
        // Levels of under 8 bits are signed bytes as they are, so ZERO comes off once for the whole chunk.
        var bytes: vec4u;
        /* unroll */ for (var q = 0u; q < 4u; q++) { bytes[q] = select(levels(w, 4u * c + q), signed_bytes(w, 4u * c + q), BITS == 8u); }
        var dots = dot_digits(bytes, input.chunks[c].digits);
        if BITS < 8u && ZERO > 0u { dots -= f32(ZERO) * input.totals[c]; }
        var scaled = scaling(w, 4u * c).x * dots;
        if OFFSET { scaled += scaling(w, 4u * c).y * input.totals[c]; }
        sum += scaled * input.chunks[c].scale;
    }
    return sum;
}
