//! Tables in Markdown, and the forms of their figures.
//!
//! On the terminal a figure has its target beside it, in brackets.

use std::fmt::Write;

pub const MIB: usize = 1 << 20;

pub fn size_name(bytes: usize) -> String {
    match bytes {
        0..1024 => format!("{bytes} B"),
        1024..MIB => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}

/// A time to three significant digits, as [`Figures`](crate::figures::Figures) gives it.
pub fn micros(seconds: f64) -> String {
    let micros = seconds * 1e6;
    let decimals = match micros {
        ..0.9995 => 3,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{micros:.decimals$}")
}

pub fn at_least(figure: f64, target: f64) -> String {
    format!("{figure:.2} [target {target}{}]", if figure < target { ", MISSED" } else { "" })
}

pub fn at_most(figure: f64, target: f64) -> String {
    format!(
        "{figure:.2} [target {target} at most{}]",
        if figure > target { ", MISSED" } else { "" }
    )
}

/// A table as the manual shows it.
pub fn without_targets(table: &str) -> String {
    table.split(" [target").map(|part| part.split_once(']').map_or(part, |it| it.1)).collect()
}

pub struct Table(pub String);

impl Table {
    pub fn new(first: &str, rest: impl IntoIterator<Item = impl ToString>) -> Self {
        let rest: Vec<String> = rest.into_iter().map(|title| title.to_string()).collect();
        Self(format!("| {first} | {} |\n|---|{}\n", rest.join(" | "), "--:|".repeat(rest.len())))
    }

    pub fn row(&mut self, first: &str, rest: impl IntoIterator<Item = String>) {
        let shown = |cell: String| if cell.contains("NaN") { "none".to_owned() } else { cell };
        let cells: Vec<String> = rest.into_iter().map(shown).collect();
        _ = writeln!(self.0, "| {first} | {} |", cells.join(" | "));
    }
}
