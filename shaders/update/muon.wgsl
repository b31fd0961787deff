// A matrix that Muon updates. Newton-Schulz works on a copy, X, which is transposed if the matrix is tall.
// X is multiplied by LIFT, so that its values are not subnormal in f16.
override ROWS: u32;
override COLS: u32;
override PITCH: u32; // of the matrix, in floats
override LONG: u32;  // This is the length of a row of X.
override LIFT: f32;

const TALL = ROWS > COLS;

// From a row and column of the matrix to those of X, or back.
fn turned(place: vec2u) -> vec2u {
    return select(place, place.yx, TALL);
}
