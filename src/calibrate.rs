//! Runs a model on some text, to learn from its matrices' inputs how their weights are best rounded.

use crate::{
    Device, Engine, Options,
    graph::{ExpertOp, Graph, Op, Rows, Value},
    model::{self, Calibration, Checkpoint, Conversion, Converted},
    tensor::Hessian,
};
use anyhow::{Result, ensure};
use rayon::prelude::*;
use std::{collections::BTreeMap, path::Path, sync::Arc};

/// The most tokens that run as one sequence. Each is scored, so that the head's input has a row for it too.
pub(crate) const WINDOW: usize = 512;

impl Checkpoint {
    /// As [`Self::convert`] to a quantized GGUF file, with the rounding that changes the outputs least on `texts`.
    ///
    /// The model runs on `device`, within the memory and with the math of `options`.
    pub fn convert_with_data(
        &self,
        out: &Path,
        conversion: &Conversion,
        texts: impl IntoIterator<Item = Vec<u32>>,
        device: &Device,
        options: &Options,
    ) -> Result<Converted> {
        self.convert_calibrated(out, conversion, Some(|model: &Self| calibrate(model, texts, device, options)))
    }
}

fn calibrate(
    model: &Checkpoint,
    texts: impl IntoIterator<Item = Vec<u32>>,
    device: &Device,
    options: &Options,
) -> Result<Calibration> {
    let (graph, context) = (model::build(model)?, WINDOW.min(model.config.context));
    let options = Options { context: Some(context), batch: context, keep_values: true, ..options.clone() };
    let mut engine = Engine::from_graph(&graph, context, &device.checked(&graph, options.math, options.cache)?, &options)?;
    let inputs = matrix_inputs(&graph);
    let mut hessians = Vec::from_iter(inputs.keys().map(|&x| (x, Hessian::new(graph[x].width))));
    let mut tokens = 0;
    for text in texts {
        // Values can be read only from the latest step, so a window is no longer than a step.
        for window in text.chunks(context.min(engine.chunk())) {
            // The last token of a scored text is not fed.
            engine.add_scoring([window, &[0]].concat())?;
            while engine.next_output()?.is_some() {}
            hessians.iter_mut().try_for_each(|(x, hessian)| engine.read(*x).map(|rows| hessian.add(&rows)))?;
            tokens += window.len();
        }
    }
    ensure!(tokens > 0, "the data has no tokens");
    drop(engine);

    let factored = Vec::from_par_iter(hessians.into_par_iter().map(|(x, hessian)| (x, hessian.factor().map(Arc::new))));
    let named =
        factored.iter().flat_map(|(x, feedback)| inputs[x].iter().map(move |name| Some((name.clone(), feedback.clone()?))));
    Ok(named.flatten().collect())
}

/// Each value that matrices multiply, with their names.
fn matrix_inputs(graph: &Graph) -> BTreeMap<Value, Vec<String>> {
    let mut inputs = BTreeMap::<_, Vec<_>>::new();
    for node in graph.nodes() {
        // Experts share the inputs that have a row for each token. Between their own matrices, each has its own channels.
        if let Op::Linear { x, weight, .. } | Op::Experts(ExpertOp::Linear { x, weight, .. }) = node.op
            && !matches!(graph[x].rows, Rows::Routed(_))
        {
            inputs.entry(x).or_default().push(graph.weights()[weight.0].name.clone());
        }
    }
    inputs
}
