//! A hash of the dispatches that a step would make. Settings that give the same one need not be timed twice.

use super::{
    Device, Variants,
    kernels::Target,
    program::{Program, Shape, Staged},
    train::stages::stages,
};
use crate::graph::{Graph, Settings, Step, TrainSettings};
use anyhow::Result;
use std::hash::{DefaultHasher, Hash, Hasher};

impl Device {
    pub(crate) fn step_fingerprint(&self, variants: &Variants, graph: &Graph, settings: &Settings, step: &Step) -> Result<u64> {
        let program = Program::new(graph, settings, Target::on(self, variants, settings.math), settings.fuse)?;
        Ok(fingerprint(program.launches(Shape::of(step))))
    }

    pub(crate) fn pass_fingerprint(&self, variants: &Variants, graph: &Graph, train_settings: &TrainSettings) -> Result<u64> {
        let (_, stages) = stages(graph, train_settings, Target::on(self, variants, train_settings.math), true)?;
        Ok(fingerprint(stages.into_iter().flat_map(|stage| stage.launches)))
    }
}

fn fingerprint(launches: impl IntoIterator<Item = Staged>) -> u64 {
    let mut hasher = DefaultHasher::new();
    launches.into_iter().for_each(|(_, launch)| (launch.shader, launch.grid.per, launch.grid.times).hash(&mut hasher));
    hasher.finish()
}
