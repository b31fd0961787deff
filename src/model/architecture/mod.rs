//! What a family's file is written with.

mod config;
mod conv;
mod declare;
mod experts;
mod gguf;
mod layer;
mod module;
mod names;
mod param;
mod rope;

pub use config::{Architecture, Config};
pub use conv::conv_taps;
pub use experts::{Experts, ExpertsForm};
pub use gguf::{GgufReader, GgufWriter, LAYER_NORM_EPS, RMS_NORM_EPS, SLIDING_PATTERN, SLIDING_WINDOW};
pub use layer::{Layer, LayerType, Sizes, head_size};
pub use module::Module;
pub use names::{ExpertLayout, Family};
pub use param::{Axis, GgufValues, HEAD, Order, Param, Role};
pub use rope::Rotary;
