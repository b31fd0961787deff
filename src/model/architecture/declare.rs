//! Declares a module's tensors, and says how the files differ from memory.

use super::{Axis, GgufValues, Module, Order, Param, Role};
use crate::{
    graph::{Value, Weight},
    tensor::Tensor,
};
use std::ops::Range;

/// The three matrices of an expert, with GGUF's names for them.
const EXPERT_MATRICES: [(&str, &str); 3] =
    [("gate_proj", "ffn_gate_exps"), ("up_proj", "ffn_up_exps"), ("down_proj", "ffn_down_exps")];

impl Module {
    /// A norm's scale.
    pub fn gain(&mut self, module: &str, size: usize) -> Weight {
        self.parameter(module, Role::Gain, 1, size)
    }

    /// The `w` of a norm that scales by `1 + w`.
    pub fn offset_gain(&mut self, module: &str, size: usize) -> Weight {
        let gain = self.gain(module, size);
        self.gguf_values(module, GgufValues::PlusOne { times: 1.0 });
        gain
    }

    /// A row of values that is no module's weight, such as attention's sinks. Fresh values are spread over `initial`.
    pub fn vector(&mut self, name: &str, width: usize, initial: Range<f32>) -> Weight {
        let vector = self.parameter(name, Role::Vector, 1, width);
        self.declared(name).initial = initial;
        vector
    }

    /// The weights of depthwise convolutions that are stored as one. The graph has each as one row, with a channel's taps together.
    pub fn kernel<const N: usize>(&mut self, module: &str, channels: [usize; N], taps: usize) -> [Weight; N] {
        let name = self.declare(module, Role::Kernel, channels.iter().sum(), taps);
        channels.map(|rows| self.placeholder(&name, 1, rows * taps))
    }

    /// The gate, up and down matrices of `count` experts, each as `[count · out, in]`, with biases of `count · out` in one row.
    pub fn expert_weights(&mut self, module: &str, count: usize, ffn: usize, has_bias: bool) -> [(Weight, Option<Weight>); 3] {
        let width = self.sizes.width;
        EXPERT_MATRICES.map(|(matrix, kind)| {
            let (outputs, inputs) = if matrix == "down_proj" { (width, ffn) } else { (ffn, width) };
            let mut declare = |ending, role, rows, cols| {
                let name = format!("{}{module}.{matrix}{ending}", self.scope);
                self.layout.push(Param { experts: Some(count), ..self.param(name.clone(), kind, role, rows, cols) });
                if role == Role::Bias { self.placeholder(&name, 1, rows * cols) } else { self.placeholder(&name, rows, cols) }
            };
            (declare("", Role::Matrix, count * outputs, inputs), has_bias.then(|| declare("_bias", Role::Bias, count, outputs)))
        })
    }

    /// Linear layers that are stored as one, in which each of `heads` has rows of these widths in turn.
    pub fn interleaved_linear<const N: usize>(&mut self, module: &str, x: Value, heads: usize, widths: [usize; N]) -> [Value; N] {
        let outputs = self.fused_linear(module, x, widths.map(|width| heads * width), false);
        let part = |head, index: usize| {
            let start = heads * widths[..index].iter().sum::<usize>() + head * widths[index];
            start..start + widths[index]
        };
        let rows = (0..heads).flat_map(|head| (0..N).flat_map(move |index| part(head, index)));
        let (order, param) = (Order { rows: Some(rows.collect()), columns: None }, self.declared(module));
        (param.huggingface_order, param.gguf_order) = (order.clone(), order);
        outputs
    }

    /// Says what GGUF stores for the values of a tensor that has been declared.
    pub fn gguf_values(&mut self, module: &str, values: GgufValues) {
        self.declared(module).gguf_values = values;
    }

    /// Says that GGUF's row or column i of a tensor that has been declared is Hugging Face's `order[i]`.
    ///
    /// The columns of a quantized matrix cannot move, so memory keeps the order of its file: see [`Self::is_in_gguf_order`].
    pub fn gguf_order(&mut self, module: &str, axis: Axis, order: Vec<usize>) {
        if order.is_sorted() {
            return;
        }
        let order = match axis {
            Axis::Rows => Order { rows: Some(order.into()), columns: None },
            Axis::Columns => Order { rows: None, columns: Some(order.into()) },
        };
        if self.is_in_gguf_order {
            self.declared(module).huggingface_order = order.inverse();
        } else {
            self.declared(module).gguf_order = order;
        }
    }

    /// A weight that files may hold and that nothing reads.
    pub fn unused(&mut self, module: &str) {
        let param = self.param(self.name_of(module, Role::Matrix), self.family.gguf_name(module), Role::Matrix, 0, 0);
        self.unused.push(param);
    }

    pub(super) fn parameter(&mut self, module: &str, role: Role, rows: usize, cols: usize) -> Weight {
        let name = self.declare(module, role, rows, cols);
        self.placeholder(&name, rows, cols)
    }

    /// Adds a tensor to the layout, and returns its name.
    pub(super) fn declare(&mut self, module: &str, role: Role, rows: usize, cols: usize) -> String {
        let name = self.name_of(module, role);
        self.layout.push(self.param(name.clone(), self.family.gguf_name(module), role, rows, cols));
        name
    }

    pub(super) fn placeholder(&mut self, name: &str, rows: usize, cols: usize) -> Weight {
        self.weight(name, Tensor::constant(rows, cols, 0.0))
    }

    fn name_of(&self, module: &str, role: Role) -> String {
        format!("{}{module}{}", self.scope, role.ending())
    }

    fn param(&self, name: String, kind: &'static str, role: Role, rows: usize, cols: usize) -> Param {
        let (experts, initial, head_size, huggingface_order, gguf_order) = Default::default();
        let (layer, gguf_values) = (self.layer, GgufValues::Same);
        Param { name, kind, layer, rows, cols, role, experts, initial, head_size, huggingface_order, gguf_order, gguf_values }
    }

    /// The weight or the vector that `module` last declared.
    fn declared(&mut self, module: &str) -> &mut Param {
        let names = [Role::Matrix, Role::Vector].map(|role| self.name_of(module, role));
        let found = self.layout.iter_mut().rfind(|param| names.contains(&param.name));
        found.unwrap_or_else(|| panic!("`{module}` has not been declared"))
    }
}
