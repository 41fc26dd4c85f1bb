//! A running sum in Jittor's style: every rank all-reduces its sum after each row, and only rank 0 reads
//! the result. Jittor is lazy and hangs on this; here a call runs whether or not its result is read.

use comm_api::jittor;
use comm_api::prelude::*;

use crate::Result;
use crate::check::recorded;

/// Row `i` is `[i, i, i]`, and the rows are dealt to the ranks in turn.
const ROWS: usize = 10;

pub fn run(world: &AnyCommunicator) -> Result<()> {
    let mut own_sum = [0i32; 3];
    for dealt in (0..ROWS).step_by(world.size()) {
        let row = dealt + world.rank();
        if row < ROWS {
            own_sum = own_sum.map(|sum| sum + row as i32);
        }
        let total = jittor::all_reduce(world, &own_sum, "add".parse()?)?; // `own_sum` is unchanged
        if world.rank() == 0 {
            check(total.as_slice()?.iter().sum(), ROWS.min(dealt + world.size()))?;
        }
    }
    Ok(())
}

fn check(total: i32, rows: usize) -> Result<()> {
    let alone: i32 = (0..rows as i32).map(|row| 3 * row).sum();
    let torch = recorded("running sum")?["totals"][rows - 1];
    if total != alone || f64::from(total) != torch {
        return Err(format!("{total} after {rows} rows, not {alone}; torch has {torch}").into());
    }
    println!("{rows} rows add up to {total}");
    Ok(())
}
