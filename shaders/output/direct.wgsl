// Where a product with no bias ends.
#import output/* | update/muon_product: emit

fn epilogue(row: u32, quad: u32, sum: vec4f) {
    emit(row, quad, sum);
}
