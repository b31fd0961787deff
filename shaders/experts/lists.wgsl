// Where the lists are in the buffer that sort.wgsl fills.
#import common/step: row_count

override EXPERTS: u32;

const STARTS_AT = 0u;                // each expert's first place in the sorted order, then the number of pairs
const FIRST_TILES_AT = EXPERTS + 1u; // each expert's first tile, then the number of tiles
const PAIRS_AT = 2u * EXPERTS + 2u;  // the pair at each place

// Each tile's expert.
fn tiles_at() -> u32 { return PAIRS_AT + row_count(); }
