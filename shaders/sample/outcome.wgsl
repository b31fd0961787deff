// What a step sends back to the host.
struct Choice { token: u32, logprob: f32 }

struct Outcome {
    serial: u32,            // proof that the step ran to its end: Metal may not report a failure
    choices: array<Choice>, // [picks], then [picks, top]
}

@group(0) @binding(6) var<storage, read_write> outcome: Outcome;
