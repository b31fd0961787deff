// The sliding window: a query sees the keys at the last WINDOW positions, its own included.
override WINDOW: u32; // 0 stands for no window

// The first position that a query sees.
fn window_start(position: u32) -> u32 {
    if WINDOW == 0u { return 0u; }
    return max(position + 1u, WINDOW) - WINDOW;
}
