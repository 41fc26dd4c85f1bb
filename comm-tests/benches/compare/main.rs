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
mod table;
mod worker;

use std::path::{Path, PathBuf};

use clap::{Parser, ValueEnum};

use figures::Figures;
use placement::Placement;
use sections::Section;
use setup::{Link, Programs, Setup, Ucx};
use table::without_targets;

#[derive(Parser)]
struct Options {
    /// The tables to measure. The default is those of the page that is to be written.
    sections: Vec<Section>,
    /// How many times each setup is started, at least.
    #[arg(long, default_value_t = 7)]
    launches: usize,
    /// Rewrite the tables in this page, and the plots beside it, unless tables are named.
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
    /// The library of the newest UCX, for the tables that have it.
    #[arg(long, value_name = "PATH")]
    newest_ucx: Option<PathBuf>,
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

type Outcome = Result<(), Box<dyn std::error::Error>>;

const PLOTS: [(Setup, &str, &str); 4] = [
    (Setup::Ours, "any", "Speed over the fastest MPI: 2 ranks, any buffer"),
    (Setup::OursShared, "alloc", "Speed over the fastest MPI: 2 ranks, buffers from alloc"),
    (
        Setup::OursUcx(Ucx::Debian, Link::Fast),
        "ucx",
        "Speed over Open MPI: 2 machines of 1 rank, on UCX",
    ),
    (Setup::OursSpanning, "machines", "Speed over Open MPI: 2 machines of 2 ranks, under mpirun"),
];

fn name_of(section: Section) -> String {
    section.to_possible_value().expect("every section has a name").get_name().to_owned()
}

/// The line of a page after which the table `name` stands.
fn marker(name: &str) -> String {
    format!("<!-- {name} -->\n")
}

/// Replaces what is between the table's marker and `<!-- end -->`.
fn splice(page: &str, name: &str, table: &str) -> String {
    let marker = marker(name);
    let (before, rest) =
        page.split_once(&marker).unwrap_or_else(|| panic!("the page lacks {marker}"));
    let (_, after) = rest.split_once("<!-- end -->").expect("the page lacks an end marker");
    format!("{before}{marker}{table}<!-- end -->{after}")
}

fn write_page(path: &Path, tables: &[(String, String)], figures: &Figures) -> Outcome {
    let mut page = std::fs::read_to_string(path)?;
    for (name, table) in tables {
        page = splice(&page, name, &without_targets(table));
    }
    std::fs::write(path, page)?;
    for (setup, name, caption) in PLOTS {
        plot::draw(figures, setup, caption, &path.with_file_name(format!("speed-{name}.svg")))?;
    }
    Ok(())
}

fn main() -> Outcome {
    let options = Options::parse();
    if options.worker {
        return worker::run(options.shared);
    } else if options.rsmpi_worker {
        return worker::run_rsmpi();
    }
    // The page names one machine for all its tables, so it is written only whole.
    let page_path = options.write.filter(|_| options.sections.is_empty());
    let mut sections = options.sections;
    if let Some(path) = &page_path {
        let page = std::fs::read_to_string(path)?;
        sections = Section::value_variants().to_vec();
        sections.retain(|&section| page.contains(&marker(&name_of(section))));
    }
    if sections.is_empty() {
        eprintln!("no table was named; `scripts/compare` measures those of docs/performance.md");
        return Ok(());
    }

    let programs = Programs::prepare(options.python, options.intel, options.newest_ucx);
    let mut figures = Figures::new(options.quick, &programs);
    // This first pass only tells `figures` which cases are needed.
    for section in &sections {
        section.table(&figures);
    }
    figures.measure(&programs, options.launches);

    let machine = machine::describe(&programs, figures.round_trip(Placement::Near));
    let mut tables = vec![("machine".to_owned(), machine)];
    tables.extend(sections.iter().map(|&section| (name_of(section), section.table(&figures))));
    for (name, table) in &tables {
        println!("## {name}\n\n{table}");
    }
    match page_path {
        Some(path) => write_page(&path, &tables, &figures),
        None => Ok(()),
    }
}
