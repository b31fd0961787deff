// Which square of the result a workgroup owns, and which stretch of its sum. Neighbours go down the rows, and so share
// their weights in cache. A form_*.wgsl says which product it is, and a sum_*.wgsl where the results go.
// An operand lies "across" if the sum runs over its rows, not along them.
override TILE: u32;
override SPLITS: u32; // workgroups that share a square
override RESULT_QUADS: u32;

struct Corner { row: u32, channel: u32 }
struct Stretch { first: u32, end: u32 } // in chunks

fn tiles_down() -> u32 { return (result_rows() + TILE - 1u) / TILE; }
fn group_count() -> u32 { return tiles_down() * ((4u * RESULT_QUADS + TILE - 1u) / TILE) * SPLITS; }

fn corner_of(group: vec3u) -> Corner {
    let square = flat_group(group) / SPLITS;
    return Corner(square % tiles_down() * TILE, square / tiles_down() * TILE);
}

// Whole slices of `slice` chunks. The last stretches may be empty.
fn stretch_of(group: vec3u, slice: u32) -> Stretch {
    let length = (depth() + SPLITS * slice - 1u) / (SPLITS * slice) * slice;
    let first = flat_group(group) % SPLITS * length;
    return Stretch(first, min(first + length, depth()));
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
