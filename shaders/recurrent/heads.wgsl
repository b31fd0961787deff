// The shape of a gated delta rule. src/graph/recurrent.rs has its formula.
// A block is a mat4x4f of the state: column i is the state's row for key channel i, over a quad of value channels.
override KEY_HEADS: u32;
override VALUE_HEADS: u32;
override KEY_SIZE: u32;
override VALUE_SIZE: u32;
override TILED: bool; // value head j reads key head j % KEY_HEADS

const GROUP = VALUE_HEADS / KEY_HEADS;
const KEYS = KEY_HEADS * KEY_SIZE;
const KEY_QUADS = (KEY_SIZE + 3u) / 4u;
const VALUE_QUADS = (VALUE_SIZE + 3u) / 4u;

const QKV_PITCH = (2u * KEYS + VALUE_HEADS * VALUE_SIZE + 3u) / 4u * 4u;
const GATE_PITCH = (VALUE_HEADS + 3u) / 4u * 4u;
const Y_PITCH = (VALUE_HEADS * VALUE_SIZE + 3u) / 4u * 4u;
// A head's gradients are those for q, k, v, b, a and a_log.
const GRADS_SIZE = 2u * KEY_SIZE + VALUE_SIZE + 3u;
const GRADS_PITCH = (VALUE_HEADS * GRADS_SIZE + 3u) / 4u * 4u;
