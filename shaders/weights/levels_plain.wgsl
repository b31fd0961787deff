// The bits of nibbles.wgsl are the levels themselves.
#import weights/*: Load
#import weights/nibbles: codes

fn levels(load: Load, quad: u32) -> u32 { return codes(load, quad); }
