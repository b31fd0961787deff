// What a training table holds for each row in place of picks.
#import common/step: table

override LINK_WORDS: u32;
override FIRST_OF_KIND: u32;
override NO_ROW: u32;

// The next row with the same token (0) or position (1). FIRST_OF_KIND is set if no earlier row has it.
fn link_of(row: u32, by: u32) -> u32 {
    return table.words[table.picks_at + row * LINK_WORDS + by];
}

fn last_row_of_sequence(row: u32) -> u32 {
    return table.words[table.picks_at + row * LINK_WORDS + 2u];
}
