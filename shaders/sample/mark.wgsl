// Marks the tokens of each pick's sequence, for the repeat penalty. One workgroup per pick.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let pick = flat_group(group);
    if pick >= table.picks { return; }
    for (var word = thread.index; word < SEEN_WORDS; word += THREADS) { atomicStore(&seen[pick * SEEN_WORDS + word], 0u); }
    storageBarrier();
    let place = row_of(picked_row(pick));
    for (var position = thread.index; position <= place.position; position += THREADS) {
        let token = history[cell_of(place, position)].fed;
        if token < VOCAB { atomicOr(&seen[pick * SEEN_WORDS + token / 32u], 1u << (token % 32u)); }
    }
}
