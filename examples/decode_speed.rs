//! Prints the tokens a second of four answers, with q8 weights. `scripts/compare` sets them beside `bench`.

use shadelm::{DType, Engine, Options, Result, Sampling};
use std::time::Instant;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, model, device, tokens] = &arguments[..] else { anyhow::bail!("usage: decode_speed MODEL DEVICE TOKENS") };
    let tokens: usize = tokens.parse()?;
    let mut engine = Engine::load(model, &Options { device: device.parse()?, weights: Some(DType::Q8), ..Options::default() })?;
    for _ in 0..4 {
        let mut request = engine.request(vec![1]);
        (request.max_tokens, request.ignore_eos) = (Some(tokens + 1), true);
        request.sampling = Sampling { temperature: 0.8, top_p: 0.9, ..Sampling::GREEDY };
        let times = engine.generate(request)?.map(|output| output.map(|_| Instant::now())).collect::<Result<Vec<_>>>()?;
        println!("{}", tokens as f64 / (times[tokens] - times[0]).as_secs_f64());
    }
    Ok(())
}
