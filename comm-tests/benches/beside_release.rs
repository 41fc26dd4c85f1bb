//! Times blocking calls on two ranks of one machine, in two builds of the library.
//! `scripts/beside-release` builds this program against each, so it uses only the release's API.
//!
//! A shared machine's speed changes from one second to the next. So both jobs stay up and run a
//! case straight after one another, and a ratio is taken within each such round.

use std::error::Error;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use comm_api::Transfer;
use comm_api::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A `send` is timed with the `recv` that answers it, and each other receive with its `send`.
const CALLS: [&str; 15] = [
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "broadcast",
    "reduce",
    "all_to_all",
    "barrier",
    "send",
    "send_one_way",
    "recv_any",
    "recv_tensor",
    "send_recv",
    "send_recv_shared",
    "send_recv_in_place",
    "exchange",
];
const SIZES: [usize; 5] = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20];

/// Each launch places the code and the buffers anew.
const LAUNCHES: usize = 12;
const ROUNDS_IN_A_LAUNCH: usize = 2;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.split_first() {
        Some((first, _)) if first == "--worker" => serve(),
        Some((release, calls)) => compare(Path::new(release), calls),
        None => Err("run scripts/beside-release".into()),
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// One call at one size, with the seconds that it took in each round.
struct Case<'a> {
    call: &'a str,
    bytes: usize,
    today: Vec<f64>,
    release: Vec<f64>,
}

/// Prints a table of the `chosen` calls, or of all.
fn compare(release: &Path, chosen: &[String]) -> Result<()> {
    if let Some(unknown) = chosen.iter().find(|call| !CALLS.contains(&call.as_str())) {
        return Err(format!("{unknown} is none of {CALLS:?}").into());
    }
    let mut cases = Vec::new();
    for call in CALLS {
        if chosen.is_empty() || chosen.iter().any(|name| name == call) {
            let sizes = if call == "barrier" { &SIZES[..1] } else { &SIZES };
            for &bytes in sizes {
                cases.push(Case { call, bytes, today: Vec::new(), release: Vec::new() });
            }
        }
    }
    let today: PathBuf = std::env::current_exe()?;
    for launch in 0..LAUNCHES {
        let mut new = Job::start(&today, &format!("today-{launch}"))?;
        let mut old = Job::start(release, &format!("release-{launch}"))?;
        for case in &mut cases {
            for round in launch..launch + ROUNDS_IN_A_LAUNCH {
                if round % 2 == 0 {
                    case.today.push(new.time(case.call, case.bytes)?);
                    case.release.push(old.time(case.call, case.bytes)?);
                } else {
                    case.release.push(old.time(case.call, case.bytes)?);
                    case.today.push(new.time(case.call, case.bytes)?);
                }
            }
        }
        new.finish()?;
        old.finish()?;
    }

    println!("| time over the release's (µs) | 8 B | 4 KiB | 64 KiB | 1 MiB | 16 MiB |");
    println!("|---|--:|--:|--:|--:|--:|");
    for row in cases.chunk_by(|a, b| a.call == b.call) {
        print!("| {} |", row[0].call);
        for case in row {
            let ratios = case.today.iter().zip(&case.release).map(|(new, old)| new / old);
            let micros = 1e6 * median(case.today.clone());
            print!(" {:.2} ({micros:.3}) |", median(ratios.collect()));
        }
        println!();
    }
    Ok(())
}

/// Two ranks, each on its own core, that sleep until they read a case.
struct Job {
    ranks: Vec<Child>,
    answers: BufReader<ChildStdout>,
}

impl Job {
    fn start(program: &Path, name: &str) -> Result<Self> {
        let mut ranks = Vec::new();
        for rank in ["0", "1"] {
            let mut command = Command::new("taskset");
            command.args(["--cpu-list", rank]).arg(program).arg("--worker");
            command.env("RANK", rank).env("WORLD_SIZE", "2");
            command.env("LOCAL_RANK", rank).env("LOCAL_WORLD_SIZE", "2");
            command.env("COMM_JOB_ID", format!("{name}-{}", std::process::id()));
            ranks.push(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        }
        let answers = BufReader::new(ranks[0].stdout.take().ok_or("rank 0 has no pipe")?);
        let mut job = Self { ranks, answers };
        // This returns once the job has started, so that its start slows no other job's case.
        job.time("barrier", 8)?;
        Ok(job)
    }

    fn time(&mut self, call: &str, bytes: usize) -> Result<f64> {
        for rank in &mut self.ranks {
            writeln!(rank.stdin.as_ref().ok_or("a rank has no pipe")?, "{call} {bytes}")?;
        }
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        answer.trim().parse().map_err(|_| format!("{call} of {bytes} bytes has failed").into())
    }

    fn finish(self) -> Result<()> {
        let mut ranks = self.ranks;
        for rank in &mut ranks {
            drop(rank.stdin.take());
        }
        for rank in &mut ranks {
            if !rank.wait()?.success() {
                return Err("a rank has failed".into());
            }
        }
        Ok(())
    }
}

/// A rank's side: it answers each case with the seconds of one call.
fn serve() -> Result<()> {
    let world = comm_api::init()?;
    for line in std::io::stdin().lines() {
        let line = line?;
        let (call, bytes) = line.split_once(' ').ok_or("a case has no size")?;
        let seconds = time(&world, call, bytes.parse()?)?;
        if world.rank() == 0 {
            println!("{seconds:e}");
        }
    }
    Ok(())
}

/// An input that is never rewritten would stay in the peer's cache. So each sample rewrites a batch
/// of buffers, and times one call on each. The result is the median of the slower rank's times.
fn time(world: &AnyCommunicator, call: &str, bytes: usize) -> Result<f64> {
    let len = bytes / size_of::<f32>();
    let batch = ((256 << 10) / bytes).clamp(1, 64);
    let samples = ((48 << 20) / bytes.max(256 << 10)).max(5);
    let buffer = || match call {
        "send_recv_shared" => world.alloc(DType::F32, &[len]),
        _ => Tensor::zeros(DType::F32, &[len]),
    };
    let mut tensors = Vec::new();
    for _ in 0..batch {
        tensors.push((buffer()?, buffer()?));
    }
    let mut buffers = Vec::new();
    for (out, input) in &mut tensors {
        buffers.push((out.as_mut_slice::<f32>()?, input.as_mut_slice::<f32>()?));
    }

    let make_call = maker_of(call);
    let mut times = Vec::new();
    for _ in 0..samples {
        for (_, input) in &mut buffers {
            input.fill(world.rank() as f32 + 1.0);
        }
        world.barrier()?;
        let start = Instant::now();
        for (out, input) in &mut buffers {
            make_call(world, out, input)?;
        }
        times.push(start.elapsed().as_secs_f64() / batch as f64);
    }
    world.all_reduce(&mut times, ReduceOp::Max)?;
    Ok(median(times))
}

type Call = fn(&AnyCommunicator, &mut [f32], &mut [f32]) -> comm_api::Result<()>;

fn maker_of(call: &str) -> Call {
    match call {
        "all_reduce" => |world, _, data| world.all_reduce(data, ReduceOp::Sum),
        "reduce_scatter" => |world, out, input| {
            world.reduce_scatter_base(&mut out[..input.len() / 2], input, ReduceOp::Sum)
        },
        "all_gather" => |world, out, input| world.all_gather_base(out, &input[..input.len() / 2]),
        "broadcast" => |world, _, data| world.broadcast(data, 0),
        "reduce" => |world, _, data| world.reduce(data, ReduceOp::Sum, 0),
        "all_to_all" => |world, out, input| world.all_to_all(out, input),
        "barrier" => |world, _, _| world.barrier(),
        "send" => |world, out, input| ping_pong(world, input, |peer| world.recv(out, peer)),
        "send_one_way" => |world, out, input| match world.rank() {
            0 => world.send(input, 1),
            _ => world.recv(out, 0),
        },
        "recv_any" => {
            |world, out, input| ping_pong(world, input, |_| world.recv_any(out).map(drop))
        }
        "recv_tensor" => {
            |world, _, input| ping_pong(world, input, |peer| world.recv_tensor(peer).map(drop))
        }
        "send_recv" | "send_recv_shared" => |world, out, input| {
            let peer = 1 - world.rank();
            world.send_recv(out, peer, input, peer)
        },
        "send_recv_in_place" => |world, _, data| {
            let peer = 1 - world.rank();
            world.send_recv_in_place(data, peer, peer)
        },
        "exchange" => |world, out, input| {
            let peer = 1 - world.rank();
            world.exchange([Transfer::send(input, peer), Transfer::recv(out, peer)])
        },
        _ => panic!("no call is named {call}"),
    }
}

fn ping_pong(
    world: &AnyCommunicator,
    input: &[f32],
    receive: impl FnOnce(usize) -> comm_api::Result<()>,
) -> comm_api::Result<()> {
    if world.rank() == 0 {
        world.send(input, 1)?;
        receive(1)
    } else {
        receive(0)?;
        world.send(input, 0)
    }
}
