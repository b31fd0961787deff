//! Makes `residual + rms_norm(update)` the prologue of the next matvec. Gemma and LFM3 end each branch of a layer with it.

use super::{KernelSelector, Launch, Per, operand::Operand, parts::Destination};
use crate::{
    gpu::{
        buffer::{Buffer, Weights},
        fuse::Elementwise,
        shader::part,
    },
    graph::{Norm, Weight},
};

/// `sum = (residual + norm(update)) · scalar`
#[derive(Clone)]
pub struct NormedResidual {
    update: Buffer,
    residual: Buffer,
    sum: Buffer,
    norm: Norm,
    scalar: Option<Weight>,
}

impl KernelSelector {
    /// The work of a kernel that takes `rows` to `y` and then applies `scalar`, if it has this form.
    pub(super) fn normed_residual(&self, rows: &Operand, y: &Destination, scalar: Option<Weight>) -> Option<NormedResidual> {
        let norm = rows.norm.filter(|norm| norm.gain.is_some() && norm.bias.is_none() && rows.is_stored_whole())?;
        let Elementwise::Plus(residual) = y.finish.clone() else { return None };
        scalar.is_none_or(|scalar| self.graph[scalar].cols() == 1).then(|| NormedResidual {
            update: rows.reads[0].0.clone(),
            residual,
            sum: y.buffer.clone(),
            norm,
            scalar,
        })
    }

    /// Where a matvec reads such a sum in the very next dispatch, it computes the sum too.
    pub fn fuse_residuals(&self, stages: &mut [Vec<Launch>]) {
        let mut before: &mut Vec<Launch> = &mut Vec::new();
        for stage in stages.iter_mut().filter(|stage| !stage.is_empty()) {
            if let Some(work) = before.last().and_then(|launch| launch.residual.as_deref())
                && let Some(fused) = self.with_residual(&stage[0], work)
            {
                stage[0] = fused;
                before.pop();
            }
            before = stage;
        }
    }

    fn with_residual(&self, matvec: &Launch, work: &NormedResidual) -> Option<Launch> {
        let takes_whole_rows = ["matmul/batch_dense", "input/from_value"].into_iter().all(|part| matvec.has(part))
            && matvec.shader.constants["SELECT"] == false.into();
        // No other epilogue leaves room for two more bindings.
        let has_room =
            matvec.bound("bias") == Some(&Buffer::Unused) && (matvec.has("output/store") || matvec.has("output/gated"));
        // An epilogue cannot read what another workgroup is storing.
        let readers = matvec.buffers.iter().filter(|(_, buffer)| *buffer.whole() == work.sum).map(|&(name, _)| name);
        if !(takes_whole_rows && has_room && readers.eq(["x"])) {
            return None;
        }

        let mut vectors = match matvec.bound("affine") {
            Some(Buffer::Weights(Weights::Vectors(vectors))) => vectors.clone(),
            _ => Vec::new(),
        };
        let [gain_at, scalar_at] = [work.norm.gain, work.scalar].map(|vector| {
            let quads_before = Weights::Vectors(vectors.clone()).bytes(&self.graph) as usize / 16;
            vectors.extend(vector);
            vector.map_or(0, |_| quads_before)
        });
        let mut launch = matvec.clone().without("input/from_value").without("input/no_residual").without("output/bias");
        launch.buffers.retain(|(name, _)| !["x", "bias"].contains(name));
        let launch = launch
            .with(part!("input/from_residual"))
            .with(part!("output/unbiased"))
            .set("UPDATE_EPS", work.norm.eps)
            .set("UPDATE_OFFSET", work.norm.offset)
            .set("UPDATE_GAIN_AT", gain_at)
            .set("SCALAR_AT", scalar_at)
            .bind("update", work.update.clone())
            .bind("residual", work.residual.clone())
            .bind("new_residual", work.sum.clone())
            .bind("affine", Buffer::Weights(Weights::Vectors(vectors)))
            .moves(Per::Count, 8 * work.norm.size);
        Some(launch.called("residual,"))
    }
}
