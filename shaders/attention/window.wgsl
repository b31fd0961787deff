// The keys that a query sees. With a sliding window they are those at the last WINDOW positions, its own included.
#import common/step: Row, span_index, span_of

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
    let span = span_of(span_index(row));
    return span.position + span.rows - 1u;
}
