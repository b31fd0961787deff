// matvec's product of a load of weights with f32 activations.
#import weights/*: LOAD_QUADS, Load, scaling, widen
#import weights/matrix: OFFSET

alias Operand = array<vec4f, LOAD_QUADS>;

const GROUP_QUADS = min(LOAD_QUADS, 4u); // that share a scale in every type

fn operand(quads: array<vec4f, LOAD_QUADS>) -> Operand { return quads; }

fn product(w: Load, input: Operand) -> f32 {
    var sum = 0.0;
    /* unroll */ for (var g = 0u; g < LOAD_QUADS / GROUP_QUADS; g++) {
        var dots = 0.0;
        var total = vec4f();
        /* unroll */ for (var q = 0u; q < GROUP_QUADS; q++) {
            dots += dot(widen(w, 4u * g + q), input[4u * g + q]);
            total += input[4u * g + q];
        }
        sum += scaling(w, 4u * g).x * dots;
        if OFFSET { sum += scaling(w, 4u * g).y * dot(total, vec4(1.0)); }
    }
    return sum;
}
