//! A plot of each operation's lead over MPI, by size.

use std::path::Path;

use plotters::prelude::*;

use crate::figures::Figures;
use crate::placement::Placement::Near;
use crate::sections::leads::lead;
use crate::sections::{OPERATIONS, SIZES};
use crate::setup::Setup;
use crate::table::size_name;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];

pub(crate) fn draw(
    figures: &Figures,
    ours: Setup,
    caption: &str,
    path: &Path,
) -> Result<(), Box<dyn std::error::Error>> {
    let leads =
        OPERATIONS.map(|operation| SIZES.map(|bytes| lead(figures, ours, Near, operation, bytes)));
    let top = leads.as_flattened().iter().copied().fold(1.0, f64::max).ceil() + 1.0;
    let area = SVGBackend::new(path, (800, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(caption, ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(28)
        .y_label_area_size(44)
        .build_cartesian_2d(-0.5..SIZES.len() as f64 - 0.5, 0.0..top)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .x_labels(SIZES.len())
        .x_label_formatter(&|at| {
            SIZES.get(at.round() as usize).map_or(String::new(), |&b| size_name(b))
        })
        .y_label_formatter(&|ratio| format!("{ratio}×"))
        .label_style(("sans-serif", 15))
        .draw()?;
    for (index, (operation, leads)) in OPERATIONS.iter().zip(leads).enumerate() {
        let style = COLOURS[index].filled();
        let bars = leads.into_iter().enumerate().map(|(size, lead)| {
            let left = size as f64 - 0.4 + 0.16 * index as f64;
            Rectangle::new([(left, 0.0), (left + 0.15, lead)], style)
        });
        let key = move |(x, y)| Rectangle::new([(x, y - 5), (x + 12, y + 5)], style);
        chart.draw_series(bars)?.label(*operation).legend(key);
    }
    chart.draw_series([PathElement::new([(-0.5, 1.0), (SIZES.len() as f64 - 0.5, 1.0)], BLACK)])?;
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15)).draw()?;
    Ok(area.present()?)
}
