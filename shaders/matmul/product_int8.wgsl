// matvec's product with int8 activations. Each thread rounds its own, so that costs no dispatch. Needs round.wgsl.
alias Operand = Rounded;

fn operand(input: mat4x4f) -> Operand { return round_chunk(input); }

fn product(chunk: Chunk, input: Operand) -> f32 {
    var sum = scaling(chunk).x * dot_digits(integers(chunk), input.digits);
    if OFFSET { sum += scaling(chunk).y * sum_digits(input.digits); }
    return sum * input.scale;
}
