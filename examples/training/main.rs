//! Distributed training on `ndarray`, in examples that check themselves: each compares its outputs and
//! gradients with one process, and with values recorded from torch.
//!
//! ```text
//! commctl run -n 4 -- training data tensor pipeline sharded running-sum
//! commctl run -n 8 -- training mesh
//! ```
//!
//! Each example is one file. They share `network` (the model), `inputs` and `check`.

mod check;
mod data_parallel;
mod inputs;
mod matrix;
mod mesh;
mod network;
mod pipeline;
mod running_sum;
mod sharded;
mod tensor_parallel;

use comm_api::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Example = fn(&AnyCommunicator) -> Result<()>;

const EXAMPLES: [(&str, Example); 6] = [
    ("data", data_parallel::run),
    ("tensor", tensor_parallel::run),
    ("pipeline", pipeline::run),
    ("mesh", mesh::run),
    ("sharded", sharded::run),
    ("running-sum", running_sum::run),
];

fn main() -> Result<()> {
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
            let (ranks, backend) = (world.size(), world.backend());
            println!("{name} on {ranks} ranks of {backend} matches one process and torch");
        }
    }
    Ok(())
}
