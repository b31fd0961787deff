// Which square of the result a workgroup owns. Neighbours go down the rows, and so share their weights in cache.
override TILE: u32;

struct Corner { row: u32, channel: u32 }

fn corner_of(group: vec3u) -> Corner {
    let down = (row_count() + TILE - 1u) / TILE;
    return Corner(flat_group(group) % down * TILE, flat_group(group) / down * TILE);
}

// Where channel c of a tile goes in workgroup memory, so that threads with neighbouring quads read neighbouring words.
fn spread(c: u32) -> u32 {
    return c % 4u * (TILE / 4u) + c / 4u;
}
