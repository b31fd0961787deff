// The keys that a query sees. With a sliding window they are those at the last WINDOW positions, its own included.
#import common/step: Row, row_of, table

override WINDOW: u32;  // 0 stands for no window
override CAUSAL: bool; // If not, a query also sees the later rows of its span.

// The first position that a query sees.
fn window_start(position: u32) -> u32 {
    if WINDOW == 0u { return 0u; }
    return max(position + 1u, WINDOW) - WINDOW;
}

// The last position that the query in `row` sees. `place` is that row's entry in the step's table.
fn window_end(row: u32, place: Row) -> u32 {
    if CAUSAL { return place.position; }
    // A binary search finds how many later rows continue the same sequence.
    var ahead = 0u;
    for (var stride = 1u << firstLeadingBit(table.rows); stride > 0u; stride /= 2u) {
        let other = row_of(min(row + ahead + stride, table.rows - 1u));
        if other.pages_at == place.pages_at && other.position == place.position + ahead + stride { ahead += stride; }
    }
    return place.position + ahead;
}
