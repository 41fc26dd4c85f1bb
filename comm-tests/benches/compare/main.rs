//! Compares this library with plain Open MPI, MPICH and Intel MPI, torch's Gloo and the memory's own limit, in
//! alternating rounds of one run. `scripts/compare` runs it.

mod figures;
mod machine;
mod messages;
mod placement;
mod plot;
mod sections;
mod setup;
mod standby;
mod worker;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use figures::Figures;
use sections::{Section, without_targets};
use setup::{Programs, Setup};

#[derive(Parser)]
struct Options {
    /// The tables to measure. The default is all.
    sections: Vec<Section>,
    /// How many times each setup is started, at least.
    #[arg(long, default_value_t = 7)]
    launches: usize,
    /// Rewrite the tables in this page, and the plots beside it, if all are measured.
    #[arg(long, conflicts_with = "quick")]
    write: Option<PathBuf>,
    /// One sample of small sizes: it shows that everything runs, and its figures mean nothing.
    #[arg(long)]
    quick: bool,
    /// A Python that has torch. Without one, Gloo is left out.
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// Where Intel MPI is installed. Without it, that is left out.
    #[arg(long, value_name = "PREFIX")]
    intel: Option<PathBuf>,
    #[arg(long, hide = true)]
    worker: bool,
    #[arg(long, hide = true)]
    shared: bool,
    #[arg(long, hide = true)]
    rsmpi_worker: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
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
    if options.worker {
        return worker::run(options.shared);
    } else if options.rsmpi_worker {
        return worker::run_rsmpi();
    }
    let programs = Programs::prepare(options.python.clone(), options.intel.clone());
    let mut figures = Figures::new(options.quick, &programs);
    let chosen =
        if options.sections.is_empty() { Section::value_variants() } else { &options.sections };
    chosen.iter().for_each(|section| drop(section.table(&figures)));
    figures.measure(&programs, options.launches);

    let mut tables = vec![("machine".to_owned(), machine::describe(&programs))];
    for section in chosen {
        let name =
            section.to_possible_value().ok_or("a section has no name")?.get_name().to_owned();
        tables.push((name, section.table(&figures)));
    }
    tables.iter().for_each(|(name, table)| println!("## {name}\n\n{table}"));
    // The page names one machine for all its tables.
    if let Some(path) = options.write.filter(|_| options.sections.is_empty()).as_ref() {
        let page = std::fs::read_to_string(path)?;
        std::fs::write(
            path,
            tables
                .iter()
                .fold(page, |page, (name, table)| splice(&page, name, &without_targets(table))),
        )?;
        for (setup, name, caption) in [
            (Setup::Ours, "any", "Speed over the fastest MPI: 2 ranks, any buffer"),
            (Setup::OursShared, "alloc", "Speed over the fastest MPI: 2 ranks, buffers from alloc"),
            (Setup::OursSpanning, "machines", "Speed over Open MPI: 2 machines of 2 ranks"),
        ] {
            plot::draw(
                &figures,
                setup,
                caption,
                &path.with_file_name(format!("speed-{name}.svg")),
            )?;
        }
    }
    Ok(())
}
