// The shape of attention and of its cache. Inside attention a head is padded with zeros to whole quads.
#import common/step: PAGE, TRAINING

override QUERY_HEADS: u32;
override KV_HEADS: u32;
override HEAD_SIZE: u32;
override SCALE: f32; // of q·k

const HEAD_QUADS = (HEAD_SIZE + 3u) / 4u;
const GROUP = QUERY_HEADS / KV_HEADS;
const VALUES_AT = KV_HEADS * HEAD_QUADS; // a slot's quads are its keys, then its values
const OUT_PITCH = (QUERY_HEADS * HEAD_SIZE + 3u) / 4u * 4u;
const KV_PITCH = (KV_HEADS * HEAD_SIZE + 3u) / 4u * 4u;

// Queries are stored times this, so that softmax is a plain exp2 of q·k. Maxima and log-sum-exps are in base 2 too.
const QUERY_SCALE = LOG2_E * SCALE;
const LOG2_E = 1.442695041;

// The paged cache is [pages, entries, PAGE], so that threads with neighbouring keys read neighbouring words.
// In training it is [rows, entries]. An entry is usually a quad.
fn cache_index(slot: u32, entry: u32, entries_in_head: u32) -> u32 {
    let entries = 2u * KV_HEADS * entries_in_head;
    if TRAINING { return slot * entries + entry; }
    return (slot / PAGE * entries + entry) * PAGE + slot % PAGE;
}
