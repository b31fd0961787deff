//! Draws the training and validation losses as `loss.svg`.

use super::metrics::Metric;
use crate::format::file;
use anyhow::Result;
use plotters::prelude::*;
use std::{io::Write, path::Path};

/// The most points in a curve. A longer run's steps are averaged in groups.
const MAX_POINTS: usize = 400;
const TRAINING: RGBColor = RGBColor(86, 148, 214);
const VALIDATION: RGBColor = RGBColor(213, 94, 0);
const FONT: (&str, u32) = ("sans-serif", 17);

pub fn write(folder: &Path, metrics: &[Metric]) -> Result<()> {
    let svg = draw(metrics)?;
    file::write_atomically(&folder.join("loss.svg"), |out| Ok(out.write_all(svg.as_bytes())?))
}

fn draw(metrics: &[Metric]) -> Result<String> {
    let (mut training, mut validation) = (Vec::new(), Vec::new());
    for &metric in metrics {
        match metric {
            Metric::Step { step, loss, .. } => training.push((step, f64::from(loss))),
            Metric::Validation { step, val_loss, .. } => validation.push((step, f64::from(val_loss))),
        }
    }
    let curves = [("training", TRAINING.stroke_width(1), training), ("validation", VALIDATION.stroke_width(2), validation)]
        .map(|(name, style, points)| (name, style, downsample(&points)));
    let losses = || curves.iter().flat_map(|curve| &curve.2).map(|&(_, loss)| loss);
    let (low, high) = (losses().reduce(f64::min).unwrap_or(0.0), losses().fold(0.0, f64::max));
    let margin = 0.04 * (high - low).max(0.01 * high).max(1e-3);
    let steps = metrics.last().map_or(1, |metric| metric.step());

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (760, 420)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut frame = ChartBuilder::on(&area);
        frame.margin(12).margin_right(32).x_label_area_size(44).y_label_area_size(60);
        let mut chart = frame.build_cartesian_2d(0..steps, low - margin..high + margin)?;
        let mut mesh = chart.configure_mesh();
        // With no light lines at all, plotters never finishes an axis of integers.
        mesh.max_light_lines(1).light_line_style(TRANSPARENT).bold_line_style(BLACK.mix(0.08));
        mesh.x_desc("step").y_desc("loss").label_style(FONT).draw()?;
        for (name, style, points) in curves.into_iter().filter(|curve| !curve.2.is_empty()) {
            let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
            chart.draw_series(LineSeries::new(points, style))?.label(name).legend(key);
        }
        chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).label_font(FONT).draw()?;
        area.present()?;
    }
    Ok(svg)
}

fn downsample(points: &[(usize, f64)]) -> Vec<(usize, f64)> {
    // A resume reads the earlier losses from a file that may have been edited.
    let points = Vec::from_iter(points.iter().copied().filter(|(_, loss)| loss.is_finite()));
    let mean =
        |group: &[(usize, f64)]| (group[group.len() / 2].0, group.iter().map(|point| point.1).sum::<f64>() / group.len() as f64);
    points.chunks(points.len().div_ceil(MAX_POINTS).max(1)).map(mean).collect()
}
