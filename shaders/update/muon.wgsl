// A matrix that Muon updates. Newton-Schulz works on a copy, X, that lies on its long side and is LIFT times too large.
override ROWS: u32;
override COLS: u32;
override PITCH: u32; // of the matrix, in floats
override LONG: u32;  // of X
override LIFT: f32;

const TALL = ROWS > COLS;

// From a row and column of the matrix to those of X, or back.
fn turned(place: vec2u) -> vec2u {
    return select(place, place.yx, TALL);
}
