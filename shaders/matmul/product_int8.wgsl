// matvec's product with int8 activations. Each thread rounds its own, so that costs no dispatch. Needs round.wgsl.
alias Operand = Rounded;

fn operand(input: mat4x4f) -> Operand { return round_chunk(input); }

fn product(chunk: Chunk, input: Operand) -> f32 {
    return scale_of(chunk) * input.scale * dot_bytes(integers(chunk), input.bytes);
}
