// The shape of a tiled product's result. A form_*.wgsl says which product it is, and how many rows it has.
override RESULT_QUADS: u32;
override TILE_ROWS: u32;
override SPLITS: u32;     // workgroups that share each sum
override BIAS_GRAD: bool; // one more quad in each row takes the sum of the left operand, which is a bias's gradient

const SUMMED_QUADS = RESULT_QUADS + u32(BIAS_GRAD);
