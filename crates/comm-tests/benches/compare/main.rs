//! Compares this library with plain Open MPI, plain MPICH, torch's Gloo and the memory's own limit, in
//! alternating rounds of one run. `scripts/compare` runs it.

mod contestant;
mod plot;
mod sections;
mod worker;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use contestant::{Case, Programs};
use sections::Section;

#[derive(Parser)]
struct Options {
    /// The tables to measure. The default is all.
    sections: Vec<Section>,
    /// How many times each contestant runs. A figure is the median of its rounds.
    #[arg(long, default_value_t = 7)]
    rounds: usize,
    /// Rewrite the tables in this page, and the plot beside it.
    #[arg(long, conflicts_with = "quick")]
    write: Option<PathBuf>,
    /// One sample of small sizes: it shows that everything runs, and its figures mean nothing.
    #[arg(long)]
    quick: bool,
    /// A Python that has torch. Without one, Gloo is left out.
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    #[arg(long, hide = true, num_args = 0..)]
    worker: Option<Vec<String>>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// Figures by case. A first pass over the tables, with none yet, notes which cases they need.
#[derive(Default)]
struct Figures {
    measured: HashMap<Case, Vec<f64>>,
    wanted: RefCell<Vec<Case>>,
    largest: usize,
    has_gloo: bool,
}

impl Figures {
    fn get(&self, case: Case) -> f64 {
        let case = Case { bytes: case.bytes.min(self.largest), ..case };
        if !self.wanted.borrow().contains(&case) {
            self.wanted.borrow_mut().push(case);
        }
        self.measured.get(&case).map_or(f64::NAN, |rounds| median(rounds))
    }
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

fn measure(figures: &mut Figures, programs: &Programs, options: &Options) {
    // Memory is measured in a process that has done nothing else.
    let job_of = |case: &Case| {
        (case.contestant, case.ranks, (case.operation == "memory").then_some(case.bytes))
    };
    let mut jobs: Vec<Vec<Case>> = Vec::new();
    for case in figures.wanted.take() {
        match jobs.iter_mut().find(|job| job_of(&job[0]) == job_of(&case)) {
            Some(job) => job.push(case),
            None => jobs.push(vec![case]),
        }
    }
    for round in 1..=if options.quick { 1 } else { options.rounds } {
        eprintln!("round {round}");
        for job in &jobs {
            let specs: Vec<String> = job.iter().map(|case| case.spec(options.quick)).collect();
            for (case, figure) in
                job.iter().zip(programs.run(job[0].contestant, job[0].ranks, &specs))
            {
                figures.measured.entry(*case).or_default().push(figure);
            }
        }
        jobs.reverse();
    }
}

/// Replaces what is between `<!-- NAME -->` and `<!-- end -->`.
fn splice(page: &str, name: &str, table: &str) -> String {
    let marker = format!("<!-- {name} -->\n");
    let (before, rest) =
        page.split_once(&marker).unwrap_or_else(|| panic!("the page lacks {marker}"));
    let (_, after) = rest.split_once("<!-- end -->").expect("the page lacks an end marker");
    format!("{before}{marker}{table}<!-- end -->{after}")
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = Options::parse();
    if let Some(cases) = &options.worker {
        return Ok(worker::run(cases)?);
    }
    let programs = Programs::prepare(options.python.clone());
    let largest = if options.quick { 64 << 10 } else { usize::MAX };
    let mut figures =
        Figures { largest, has_gloo: programs.python.is_some(), ..Figures::default() };
    let chosen =
        if options.sections.is_empty() { Section::value_variants() } else { &options.sections };
    chosen.iter().for_each(|section| drop(section.table(&figures)));
    measure(&mut figures, &programs, &options);

    let mut tables = vec![("machine".to_owned(), sections::machine(&programs))];
    for section in chosen {
        let name =
            section.to_possible_value().ok_or("a section has no name")?.get_name().to_owned();
        tables.push((name, section.table(&figures)));
    }
    tables.iter().for_each(|(name, table)| println!("## {name}\n\n{table}"));
    if let Some(path) = &options.write {
        let page = std::fs::read_to_string(path)?;
        std::fs::write(
            path,
            tables.iter().fold(page, |page, (name, table)| splice(&page, name, table)),
        )?;
        if chosen.contains(&Section::OneMachine) {
            plot::draw(&figures, &path.with_extension("svg"))?;
        }
    }
    Ok(())
}
