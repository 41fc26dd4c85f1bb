//! Runs the engine for groups that span machines on a simulated network.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use clap::Parser;
use comm_tests::simulation::{Mishap, Run, name_an_absent_rank};

#[derive(Parser)]
enum Command {
    /// Random programs on 2 to 33 ranks, of which some are killed or stopped
    Runs(Seeds),
    /// Random programs in which one rank's packets are changed on their way
    Garbled(Seeds),
    /// One large job that starts, reduces, and names an absent rank
    Large {
        #[arg(default_value = "1024")]
        ranks: usize,
    },
}

#[derive(clap::Args)]
struct Seeds {
    #[arg(default_value = "10000")]
    count: u64,
    /// The first seed
    #[arg(long, default_value = "0")]
    from: u64,
    /// How many run at once. Those with a mishap spend most of their time asleep
    #[arg(long, default_value = "6")]
    jobs: usize,
}

/// The library catches the panics of its own threads, so they are counted here.
static PANICS: AtomicU64 = AtomicU64::new(0);

fn main() -> ExitCode {
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, Relaxed);
        print_panic(panic);
    }));
    let has_passed = match Command::parse() {
        Command::Runs(seeds) => check_all(&seeds, Run::draw),
        Command::Garbled(seeds) => check_all(&seeds, |seed| Run::with(seed, Some(Mishap::Garble))),
        Command::Large { ranks } => check_large(ranks),
    };
    if has_passed && PANICS.load(Relaxed) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn check_all(seeds: &Seeds, draw: fn(u64) -> Run) -> bool {
    let remaining = Mutex::new(seeds.from..seeds.from + seeds.count);
    let next_seed = || remaining.lock().unwrap().next();
    let counts = Mutex::new(BTreeMap::<&str, u64>::new());
    let work = || {
        while let Some(seed) = next_seed() {
            let kind = match draw(seed).check() {
                Ok(None) => "with no mishap",
                Ok(Some(Mishap::Kill)) => "with a kill",
                Ok(Some(Mishap::Stop)) => "with a stop",
                Ok(Some(Mishap::Garble)) => "with changed packets",
                Err(what) => {
                    println!("seed {seed}: {what}");
                    "FAILED"
                }
            };
            *counts.lock().unwrap().entry(kind).or_default() += 1;
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..seeds.jobs {
            scope.spawn(work);
        }
    });
    let counts = counts.into_inner().unwrap();
    for (kind, count) in &counts {
        println!("{count} runs {kind}");
    }
    !counts.contains_key("FAILED")
}

fn check_large(ranks: usize) -> bool {
    let allowed = 3 * ranks.next_power_of_two().ilog2() as usize;
    match name_an_absent_rank(ranks, Duration::from_secs(3)) {
        Ok(peers) => {
            println!("{ranks} ranks have named the absent one, with at most {peers} peers each");
            peers <= allowed
        }
        Err(what) => {
            println!("FAILED: {what}");
            false
        }
    }
}
