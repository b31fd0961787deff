// How many workgroups share the keys of a row in decoding.
#import common/step: table

override MAX_SPLITS: u32; // A window has too few keys for more, however long the sequences are.

fn split_count() -> u32 {
    return min(table.splits, MAX_SPLITS);
}
