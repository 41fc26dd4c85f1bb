//! Four workers sum a series. One is killed halfway, and the others connect again and finish the sum.
//!
//! ```text
//! recovery [VICTIM]                        # on this machine; the victim is worker 0 to 3
//! recovery VICTIM --listen HOST:PORT       # on two machines: this runs workers 0 and 1,
//! recovery VICTIM --join HOST:PORT         # and this, on the other machine, workers 2 and 3
//! ```
//!
//! The first process is the coordinator. It holds the store, so that any worker may die, and it alone says
//! who is in each world: survivors that decided by themselves might not agree.

use std::error::Error;
use std::ops::Range;
use std::process::Command;
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{Config, ErrorKind, Rendezvous, Store};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const WORKERS: u8 = 4;
const STEPS: u64 = 20;
/// The terms of one step, which the workers share out however many they are.
const TERMS: u64 = 1000;
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => coordinate("127.0.0.1:0", 0..WORKERS, 0),
        [victim] => coordinate("127.0.0.1:0", 0..WORKERS, victim.parse()?),
        [victim, "--listen", address] => coordinate(address, 0..WORKERS / 2, victim.parse()?),
        [victim, "--join", address] => {
            let store = Rendezvous::connect(address, PATIENCE)?;
            supervise(&store, WORKERS / 2..WORKERS, victim.parse()?)?;
            Ok(store.set("other machine/done", &[])?)
        }
        [victim, "--work", address, id] => work(address, id.parse()?, id == victim),
        _ => Err("usage: recovery [VICTIM [--listen HOST:PORT | --join HOST:PORT]]".into()),
    }
}

/// Holds the store, and runs the workers `own`.
fn coordinate(address: &str, own: Range<u8>, victim: u8) -> Result<()> {
    if victim >= WORKERS {
        return Err(format!("there is no worker {victim}").into());
    }
    let store = Rendezvous::listen(address)?;
    let mut members: Vec<u8> = (0..WORKERS).collect();
    store.set("members/0", &members)?;
    std::thread::scope(|scope| {
        let supervisor = scope.spawn(|| supervise(&store, own.clone(), victim));
        let dead = store.wait("dead", PATIENCE)?.ok_or("no worker has died")?;
        members.retain(|member| !dead.contains(member));
        store.set("members/1", &members)?;
        supervisor.join().expect("the supervisor has panicked")
    })?;
    if own.end < WORKERS {
        store.wait("other machine/done", PATIENCE)?.ok_or("the other machine has failed")?;
    }
    Ok(())
}

/// Starts this machine's workers, kills the victim halfway if it is among them, and waits for the rest.
fn supervise(store: &Rendezvous, ids: Range<u8>, victim: u8) -> Result<()> {
    let mut workers = Vec::new();
    for id in ids.clone() {
        let args = [victim.to_string(), "--work".into(), store.address(), id.to_string()];
        workers.push(Command::new(std::env::current_exe()?).args(args).spawn()?);
    }
    if ids.contains(&victim) {
        store.wait("halfway", PATIENCE)?.ok_or("the workers are stuck")?;
        workers[usize::from(victim - ids.start)].kill()?;
        store.set("dead", &[victim])?;
    }
    for (id, mut worker) in ids.zip(workers) {
        if !worker.wait()?.success() && id != victim {
            return Err("a survivor has failed".into());
        }
    }
    Ok(())
}

fn work(address: &str, id: u8, is_victim: bool) -> Result<()> {
    let store = Rendezvous::connect(address, PATIENCE)?;
    // How many steps are done, and their sum.
    let mut state = [0u64; 2];
    for generation in 0.. {
        let members = store.wait(&format!("members/{generation}"), PATIENCE)?;
        let members = members.ok_or("the coordinator is silent")?;
        let rank = members.iter().position(|&member| member == id).ok_or("no longer a member")?;
        let config = Config::new().name(format!("generation-{generation}")).timeout(PATIENCE);
        let world = comm_api::connect(store.clone(), rank, members.len(), config)?;

        match advance(&world, &mut state, if is_victim { STEPS / 2 } else { STEPS }) {
            Ok(()) if is_victim => {
                store.set("halfway", &[])?;
                std::thread::sleep(PATIENCE);
                return Err("nobody has killed this worker".into());
            }
            Ok(()) => {
                let terms = STEPS * TERMS;
                assert_eq!(state, [STEPS, terms * (terms - 1) / 2]);
                println!("worker {id}: the sum is right, as rank {rank} of {}", world.size());
                break;
            }
            Err(lost) if lost.kind() == ErrorKind::PeerLost => println!("worker {id}: {lost}"),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Takes steps until `last` are done. A step that fails leaves `state` as it was.
fn advance(world: &AnyCommunicator, state: &mut [u64; 2], last: u64) -> comm_api::Result<()> {
    // A call may have succeeded on some ranks and failed on others, so all go on from one rank's state.
    let mut agreed = *state;
    world.broadcast(&mut agreed, 0)?;
    *state = agreed;
    while let [step, sum] = *state
        && step < last
    {
        let terms = (step * TERMS..(step + 1) * TERMS).skip(world.rank()).step_by(world.size());
        let mut part: u64 = terms.sum();
        world.all_reduce(&mut part, ReduceOp::Sum)?;
        *state = [step + 1, sum + part];
    }
    Ok(())
}
