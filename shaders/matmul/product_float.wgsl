// matvec's product with f32 activations.
alias Operand = mat4x4f;

fn operand(input: mat4x4f) -> Operand { return input; }

fn product(chunk: Chunk, input: Operand) -> f32 {
    let w = widen(chunk);
    let sum = scaling(chunk).x * (dot(w[0], input[0]) + dot(w[1], input[1]) + dot(w[2], input[2]) + dot(w[3], input[3]));
    if !OFFSET { return sum; }
    return sum + scaling(chunk).y * dot(input[0] + input[1] + input[2] + input[3], vec4(1.0));
}
