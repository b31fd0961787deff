// Where the product for a weight's gradient ends. The quad after a channel's last holds the gradient of its bias.
#import matmul/merge | weights/matrix: CHUNKS, FIRST_CHANNEL
#import matmul/result: BIAS_GRAD, RESULT_QUADS

@group(0) @binding(5) var<storage, read_write> gradient: array<vec4f>;    // [CHANNELS, 4 * CHUNKS]
@group(0) @binding(6) var<storage, read_write> bias_gradient: array<f32>; // of the whole matrix

fn epilogue(channel: u32, quad: u32, sum: vec4f) {
    if BIAS_GRAD && quad == RESULT_QUADS {
        bias_gradient[FIRST_CHANNEL + channel] += sum.x;
    } else {
        gradient[channel * 4u * CHUNKS + quad] += sum;
    }
}
