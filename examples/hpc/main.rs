//! Four programs of the kind that is written with MPI. Each checks its own result, on any number of ranks.
//!
//! ```text
//! commctl run -n 3 -- hpc conjugate-gradients sample-sort sparse-exchange task-farm
//! ```

mod conjugate_gradients;
mod sample_sort;
mod sparse_exchange;
mod stencil;
mod task_farm;

use comm_api::prelude::*;

type Example = fn(&AnyCommunicator) -> comm_api::Result<()>;

const EXAMPLES: [(&str, Example); 4] = [
    ("conjugate-gradients", conjugate_gradients::run),
    ("sample-sort", sample_sort::run),
    ("sparse-exchange", sparse_exchange::run),
    ("task-farm", task_farm::run),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let find = |name: String| EXAMPLES.into_iter().find(|example| example.0 == name);
    let chosen: Option<Vec<_>> = std::env::args().skip(1).map(find).collect();
    let Some(chosen) = chosen.filter(|chosen| !chosen.is_empty()) else {
        let names = EXAMPLES.map(|example| example.0).join(" ");
        return Err(format!("name one or more of these examples: {names}").into());
    };

    let world = comm_api::init()?;
    for (name, run) in chosen {
        run(&world)?;
        world.barrier()?; // every rank's checks have passed
        if world.rank() == 0 {
            println!("{name} on {} ranks of {} is right", world.size(), world.backend());
        }
    }
    Ok(())
}
