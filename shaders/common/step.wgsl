// The step's table, as src/gpu/table.rs writes it, and the folded grid.
override ON_PICKS: bool; // the kernel's values have a row for each pick, not for each token
override TRAINING: bool; // a token's slot is its row, and src/gpu/train_table.rs writes the table
override ROW_PARTS: u32; // the kernel takes each of a row's heads as a row

override PAGE: u32;
override FOLD: u32;
override ROW_WORDS: u32;
override PICK_WORDS: u32;

const LOWEST = -1e30; // stands for minus infinity, which compilers assume never occurs

struct Table {
    serial: u32,
    rows: u32,
    picks: u32,
    tiles: u32,
    lone_rows: u32, // those that no tile of attention covers
    splits: u32,
    picks_at: u32,
    tiles_at: u32,
    words: array<u32>, // rows, picks, tiles, page lists, then processors
}

@group(0) @binding(0) var<storage> table: Table;

struct Row {
    token: u32,
    position: u32,
    slot: u32,
    pages_at: u32, // in training, the first row of the sequence
}

fn row_of(row: u32) -> Row {
    let at = row * ROW_WORDS;
    return Row(table.words[at], table.words[at + 1u], table.words[at + 2u], table.words[at + 3u]);
}

// The list of lone rows is the last column of the rows.
fn lone_row(index: u32) -> u32 {
    return table.words[index * ROW_WORDS + 4u];
}

fn slot_of(row: Row, position: u32) -> u32 {
    if TRAINING { return row.pages_at + position; }
    return table.words[row.pages_at + position / PAGE] * PAGE + position % PAGE;
}

fn real_at(at: u32) -> f32 {
    return bitcast<f32>(table.words[at]);
}

fn picked_row(pick: u32) -> u32 {
    return table.words[table.picks_at + pick * PICK_WORDS];
}

fn row_count() -> u32 {
    return select(table.rows, table.picks, ON_PICKS) * ROW_PARTS;
}

// A folded grid has spare workgroups. They must leave whole, so that barriers stay safe.
fn flat_group(group: vec3u) -> u32 {
    return group.y * FOLD + group.x;
}
