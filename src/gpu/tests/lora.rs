//! The memory that QLoRA plans for.

use super::{training::lesson, *};
use crate::{
    Model, Options,
    gpu::GpuLearner,
    graph::{Lesson, Recompute, TooLarge},
    train::Lora,
};

#[test]
fn four_bit_models_train_on_1024_tokens_in_little_memory() {
    let options = Options { weights: Some(DType::Q4), ..Options::default() };
    for (shape, limit) in [("shape:llama3.2-1b", 5 << 29), ("shape:llama2-7b", 7 << 30)] {
        let lora = Lora { rank: Some(16), ..Lora::default() };
        let model = lora.prepare(Model::open(shape, &options).unwrap(), &options, 1).unwrap().graph;
        let (graph, setup) = (model.differentiate(&model.trainable(), Recompute::Layers).unwrap(), Setup::exact());
        let lesson = Lesson { longest: 1024, memory: Some(0), ..lesson(Math::Fast, 1024) };
        let refused = GpuLearner::new(&setup.device(), &setup.variants, &graph, &lesson).err().unwrap();
        let needed = refused.downcast::<TooLarge>().unwrap().needed;
        assert!(needed < limit, "{shape} needs {needed}");
    }
}
