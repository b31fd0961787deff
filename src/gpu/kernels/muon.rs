//! Muon's update of one matrix: its momentum, Newton-Schulz's products on the tiled kernels, and the step.

use super::{
    KernelSelector, Launch,
    operand::Operand,
    parts::{with_bias, with_decoder},
    tiled::Form,
    update::{PARTIALS, THREADS, with_weights_out},
};
use crate::{
    gpu::{
        arenas::{Place, role},
        buffer::Buffer,
        matrix::CHUNK,
        shader::part,
        table::Count,
    },
    graph::{Muon, State, Value, Weight},
    tensor::DType,
};

/// Every matrix of the iteration is stored this many times too large. Matrix units narrow their right operand to f16
/// as it is, and the values of a large matrix with a norm of 1 would be subnormal there.
const LIFT: f32 = 256.0;
/// Each step expands its polynomial in A = X Xᵀ around this multiple of I. A is near I in the later steps, where terms that
/// cancel would otherwise magnify the rounding to f16 about fourfold.
const CENTRES: [f32; Muon::STEPS] = [0.0, 0.0, 0.75, 0.75, 0.75];

impl KernelSelector {
    /// `owner` is an op that reads `weight`, and names the temporaries.
    pub(super) fn muon(&self, owner: Value, weight: Weight, place: &Place) -> Vec<Launch> {
        let (rows, cols) = (self.graph[weight].rows(), self.graph[weight].cols());
        // X lies on its long side, so that A is small. Padding with zeros changes no product.
        let [short, long] = [rows.min(cols), rows.max(cols)].map(|size| size.next_multiple_of(2 * CHUNK));
        let temporary =
            |role: &str, floats: usize| Buffer::Temporary { owner, role: format!("muon {role}"), bytes: 4 * floats as u64 };
        let [mut x, mut next, gram, factor] =
            [("x", long), ("next", long), ("gram", short), ("factor", short)].map(|(role, width)| {
                Operand::plain(temporary(role, short * width), width, Count::Fixed(short), short, owner).labelled("muon")
            });
        let bind = |launch: Launch, state| launch.bind(role(state), self.training().arenas.view(place, state));
        let start = |name, threads: usize| {
            bind(self.updating(name, threads.div_ceil(THREADS)), State::Gradient)
                .set("ROWS", rows)
                .set("COLS", cols)
                .set("PITCH", place.pitch)
                .set("LONG", long)
                .set("LIFT", LIFT)
        };

        let momentum = start("muon momentum", PARTIALS * THREADS);
        let squares = temporary("squares", PARTIALS);
        let normalize = start("muon normalize", short * long).with(part!("update/muon_normalize")).set("EPS", Muon::EPS);
        let mut launches = vec![
            bind(momentum, State::Mean).with(part!("update/muon_momentum")).bind("squares", squares.clone()),
            normalize.set("SHORT", short).bind("squares", squares).bind("x", x.reads[0].0.clone()),
        ];
        let ([a, b, c], dtype) = (Muon::QUINTIC, DType::F32);
        for centre in CENTRES {
            let (a, b) = (a + centre * (b + centre * c), b + 2.0 * centre * c);
            launches.extend(self.product(&gram, (1.0, &x, &x), Form::Forward { dtype, chunks: long / CHUNK }, [0.0, -centre]));
            launches.extend(self.product(&factor, (c, &gram, &gram), Form::InputGrad { dtype }, [b, 0.0]));
            launches.extend(self.product(&next, (1.0, &factor, &x), Form::InputGrad { dtype }, [a, 0.0]));
            (x, next) = (next, x);
        }
        let arenas = &self.training().arenas;
        let step = with_weights_out(
            start("muon step", rows * place.pitch / 4),
            arenas.view(place, State::Weights),
            arenas.f16_view(place),
        );
        launches.push(step.with(part!("update/muon_step")).set("SCALE", Muon::scale(rows, cols)).bind("x", x.reads[0].0.clone()));
        launches
    }

    /// `y = times · left · right + plus · right + diagonal · I`, where the forward form transposes `right`.
    fn product(
        &self,
        y: &Operand,
        (times, left, right): (f32, &Operand, &Operand),
        form: Form,
        [plus, diagonal]: [f32; 2],
    ) -> Vec<Launch> {
        let (launch, factor) = (self.start(format!("muon {}×{}×{}", y.rows, left.width, y.width), y.count), &right.reads[0].0);
        let launch = with_decoder(launch, DType::F32, factor.clone())
            .set("CHANNELS", right.rows)
            .set("CHUNKS", right.width / CHUNK)
            .set("FIRST_CHANNEL", 0)
            .with(part!("update/muon_product"))
            .set("OUT_QUADS", y.width / 4)
            .set("TIMES", times / LIFT)
            .set("PLUS", plus)
            .set("DIAGONAL", diagonal * LIFT)
            .bind("other", factor.clone())
            .bind("y", y.reads[0].0.clone())
            .work(left.width * y.width, 0);
        let launch = match form {
            Form::Forward { .. } => with_bias(launch, Buffer::Unused, 0),
            _ => launch,
        };
        self.tiled(launch, left, form, [y.rows, y.width])
    }
}
