// What prepare.wgsl stores for each row and value head. A chunk is a span's part of CHUNK aligned rows of the step.
//
// With S the state before a chunk, and D[i][j] the decay from its token j to its token i:
//   u = W (v - e k S)       W = (I + beta D k kᵀ, below the diagonal)⁻¹ beta
//   y = e q S + P u         P = D q kᵀ, up to the diagonal
//   S ← e[last] S + kᵀ f u  e is the decay from before the chunk to a token, and f that from a token to the last
#import recurrent/heads: KEY_QUADS, VALUE_HEADS

override CHUNK: u32;

// In quads. The normed q comes first.
const K_AT = KEY_QUADS;
const W_AT = 2u * KEY_QUADS;
const P_AT = W_AT + CHUNK / 4u;
const GATES_AT = P_AT + CHUNK / 4u; // as gates_of gives them
const FACTORS_AT = GATES_AT + 1u;   // e, f, and the scales of q and k
const RECORD = FACTORS_AT + 1u;

fn record_at(row: u32, head: u32) -> u32 { return (row * VALUE_HEADS + head) * RECORD; }
