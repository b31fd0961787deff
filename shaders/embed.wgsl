// y = table[token], table[position] or table[0]. One workgroup per row; it acts if that entry is in this part of the table.
#import common/history: history
#import common/step: flat_group, row_count, row_of
#import output/*: OUT_QUADS, emit
#import weights/*: LOAD_QUADS
#import weights/matrix: CHANNELS, FIRST_CHANNEL, decode, fetch

override BY_TOKEN: bool;
override BY_POSITION: bool;
override PICKED: u32; // in place of a token: take what was picked at the slot in the low bits

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    let place = row_of(row);
    var entry = select(0u, place.position, BY_POSITION);
    if BY_TOKEN {
        entry = place.token;
        if entry >= PICKED { entry = history[entry - PICKED].picked; }
        if thread == 0u { history[place.slot].fed = entry; }
    }
    if entry < FIRST_CHANNEL || entry >= FIRST_CHANNEL + CHANNELS { return; }

    for (var quad = thread; quad < OUT_QUADS; quad += 64u) {
        emit(row, quad, decode(fetch(entry - FIRST_CHANNEL, quad / LOAD_QUADS), quad % LOAD_QUADS));
    }
}
