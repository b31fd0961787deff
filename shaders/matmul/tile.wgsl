// Which square of the result a workgroup owns. Neighbours go down the rows, and so share their weights in cache.
// A form_*.wgsl says which product it is. An operand lies "across" if the sum runs over its rows, not along them.
override TILE: u32;

struct Corner { row: u32, channel: u32 }

fn corner_of(group: vec3u) -> Corner {
    let down = (result_rows() + TILE - 1u) / TILE;
    return Corner(flat_group(group) % down * TILE, flat_group(group) / down * TILE);
}

// The row and chunk, in an operand as it is stored, of load i in a slice that is `depth` chunks deep.
fn load_place(across: bool, first: u32, slice: u32, depth: u32, i: u32) -> vec2u {
    if across { return vec2(16u * slice + i / (TILE / 16u), first / 16u + i % (TILE / 16u)); }
    return vec2(first + i / depth, slice + i % depth);
}

// The left operand is zero outside this, which silences whatever the right one holds there.
fn within_left(place: vec2u) -> bool {
    return place.x < row_count() && place.y < LEFT_CHUNKS;
}
