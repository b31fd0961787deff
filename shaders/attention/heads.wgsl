// The shape of attention and of its cache. Inside attention a head is padded with zeros to whole quads.
override QUERY_HEADS: u32;
override KV_HEADS: u32;
override HEAD_SIZE: u32;

const HEAD_QUADS = (HEAD_SIZE + 3u) / 4u;
const GROUP = QUERY_HEADS / KV_HEADS;
const VALUES_AT = KV_HEADS * HEAD_QUADS; // a cell's quads are its keys, then its values
const OUT_PITCH = (QUERY_HEADS * HEAD_SIZE + 3u) / 4u * 4u;
const KV_PITCH = (KV_HEADS * HEAD_SIZE + 3u) / 4u * 4u;

// The cache is [pages, quads, PAGE], so that threads with neighbouring keys read neighbouring words.
fn cache_index(cell: u32, quad: u32) -> u32 {
    return (cell / PAGE * 2u * VALUES_AT + quad) * PAGE + cell % PAGE;
}

// The first and last row of a tile: consecutive rows of one sequence.
fn tile_ends(index: u32) -> vec2u {
    return vec2(table.words[table.tiles_at + 2u * index], table.words[table.tiles_at + 2u * index + 1u]);
}
