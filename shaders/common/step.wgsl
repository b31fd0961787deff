// The step's table, as src/gpu/table.rs writes it, and the folded grid.
override ON_PICKS: bool; // the kernel's values have a row for each pick, not for each token
override TRAINING: bool; // a token's slot is its row, and src/gpu/train_table.rs writes the table
override WINDOW_PAGES: bool; // slots and block tables are those of the layers with a sliding window
override ONE_ROW: bool; // the count of rows is known, which saves a trip to memory before the first read
override ROW_PARTS: u32; // the kernel takes each of a row's heads as a row

override PAGE: u32;
override FOLD: u32;
override ROW_WORDS: u32;
override SPAN_WORDS: u32;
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
    spans: u32,
    spans_at: u32,
    longest: u32, // the length of the longest sequence
    words: array<u32>, // rows, picks, tiles, spans, block tables, then processors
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
    let cache_at = at + select(2u, 6u, WINDOW_PAGES);
    return Row(table.words[at], table.words[at + 1u], table.words[cache_at], table.words[cache_at + 1u]);
}

// The consecutive rows of one sequence.
struct Span {
    first: u32,
    rows: u32,
    position: u32,   // that of the first row; at 0 the state starts as zeros
    from_state: u32, // the slot that holds the recurrent state before the span
    to_state: u32,   // the slot that gets it afterwards, which may be the same
}

fn span_of(index: u32) -> Span {
    let at = table.spans_at + index * SPAN_WORDS;
    return Span(table.words[at], table.words[at + 1u], table.words[at + 2u], table.words[at + 3u], table.words[at + 4u]);
}

fn span_index(row: u32) -> u32 {
    return table.words[row * ROW_WORDS + 5u];
}

// The list of lone rows is one more column of the rows.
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
    if ONE_ROW { return 1u; }
    return select(table.rows, table.picks, ON_PICKS) * ROW_PARTS;
}

// A folded grid has spare workgroups. They must leave whole, so that barriers stay safe.
fn flat_group(group: vec3u) -> u32 {
    return group.y * FOLD + group.x;
}
