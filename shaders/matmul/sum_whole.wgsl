// A sum that one workgroup has to itself goes straight to the epilogue.
#import output/*: epilogue

fn store_sum(split: u32, row: u32, quad: u32, sum: vec4f) {
    epilogue(row, quad, sum);
}
