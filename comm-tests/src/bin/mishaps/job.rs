//! Starts one job on two machines, and inflicts its mishap.

use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitStatus;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use comm_tests::harness::job::{Job, Running};
use comm_tests::harness::machines::{Machines, WIRE};
use comm_tests::harness::within;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::{Arguments, Mishap, Trial};

const PATIENCE: Duration = Duration::from_secs(40);

/// How long a job under an MPI launcher gets to end. Some MPIs mend a connection that was reset, and go on.
const MPI_PATIENCE: Duration = Duration::from_secs(5);

/// What was seen of a job.
pub struct Record {
    /// When the mishap came, or `None` if the job never started.
    pub struck_at: Option<SystemTime>,
    pub output: String,
    /// That of each rank, or of the one launcher. It is `None` for one that had to be ended.
    pub statuses: Vec<Option<ExitStatus>>,
}

pub fn run(trial: &Trial, machines: &Machines, arguments: &Arguments) -> Record {
    let beside = || std::env::current_exe().unwrap().with_file_name("until-failure");
    let program = arguments.program.clone().unwrap_or_else(beside).canonicalize().unwrap();
    let ucx = arguments.ucx.clone().unwrap_or_default();
    let rank = || {
        Job::command(&program).args(trial.arguments.split_whitespace()).env("COMM_UCX_LIB", &ucx)
    };
    let folder = tempfile::tempdir().unwrap();
    let mut processes = match &arguments.launcher {
        Some(launcher) => vec![under_mpi(launcher, rank(), trial, machines, folder.path())],
        None => (0..trial.ranks).map(|it| by_variables(it, rank(), trial, machines)).collect(),
    };
    let output = |processes: &[Running]| -> String {
        processes.iter().map(|process| process.stdout() + &process.stderr()).collect()
    };

    let ranks = within(PATIENCE, || find_ranks(&output(&processes), trial.ranks));
    let struck_at = ranks.as_ref().map(|ranks| {
        sleep(trial.calm);
        strike(trial, machines, ranks)
    });
    let patience = if arguments.launcher.is_some() { MPI_PATIENCE } else { PATIENCE };
    if let Some(ranks) = ranks.as_ref().filter(|_| trial.mishap == Mishap::Stop) {
        let have_all_failed = |processes: &mut [Running]| {
            let failures = output(processes).matches(" failed at ").count();
            failures + 1 >= trial.ranks || processes.iter_mut().all(Running::has_ended)
        };
        within(patience, || have_all_failed(&mut processes).then_some(()));
        signal(&ranks[trial.victim], Signal::CONT);
    }
    within(patience, || processes.iter_mut().all(Running::has_ended).then_some(()));

    let output = output(&processes);
    let status = |mut process: Running| process.has_ended().then(|| process.wait().status)?;
    let statuses = processes.into_iter().map(status).collect();
    // A launcher that is ended may leave its helpers on these machines, which are this program's own.
    for pid in (0..2).flat_map(|machine| machines.processes(machine)).filter_map(Pid::from_raw) {
        _ = rustix::process::kill_process(pid, Signal::KILL);
    }
    Record { struck_at, output, statuses }
}

fn machine_of(rank: usize, trial: &Trial) -> usize {
    rank * 2 / trial.ranks
}

fn by_variables(rank: usize, job: Job, trial: &Trial, machines: &Machines) -> Running {
    let master = format!(
        "MASTER_ADDR={} MASTER_PORT={}",
        Machines::address(0),
        20_000 + trial.seed % 10_000
    );
    let job = job.vars(&format!("RANK={rank} WORLD_SIZE={} {master}", trial.ranks));
    machines.on(machine_of(rank, trial), job).spawn()
}

fn under_mpi(
    launcher: &Path,
    job: Job,
    trial: &Trial,
    machines: &Machines,
    folder: &Path,
) -> Running {
    let shell = folder.join("remote-shell");
    std::fs::write(&shell, machines.remote_shell(folder)).unwrap();
    std::fs::set_permissions(&shell, std::fs::Permissions::from_mode(0o700)).unwrap();
    let shell = shell.display();
    let each = trial.ranks / 2;
    let hosts = format!("{}:{each},{}:{each}", Machines::address(0), Machines::address(1));
    let version = Job::command(launcher).arg("--version").run().stdout;
    let options = if version.contains("open-mpi.org") {
        format!("--allow-run-as-root --bind-to none --host {hosts} --mca plm_rsh_agent {shell}")
    } else {
        // Intel's launcher ignores the counts in the list of hosts.
        format!("-launcher rsh -launcher-exec {shell} -iface {WIRE} -hosts {hosts} -ppn {each}")
    };
    let options = format!("{options} -n {}", trial.ranks);
    let launcher = Job::command(launcher).args(options.split_whitespace());
    // Intel MPI leaves a file in the working folder for each rank that it aborts.
    machines.on(0, job.inside(launcher)).current_dir(folder).spawn()
}

struct Rank {
    pid: Pid,
    handle: OwnedFd,
}

/// The ranks' processes, once all have said which they are.
fn find_ranks(output: &str, count: usize) -> Option<Vec<Rank>> {
    let find = |rank| {
        let (_, rest) = output.split_once(&format!("rank {rank} is process "))?;
        let pid = Pid::from_raw(rest.split_once('\n')?.0.parse().ok()?)?;
        Some(Rank { pid, handle: pidfd_open(pid, PidfdFlags::empty()).ok()? })
    };
    (0..count).map(find).collect()
}

/// The rank may have ended already.
fn signal(rank: &Rank, signal: Signal) {
    _ = pidfd_send_signal(&rank.handle, signal);
}

/// Returns when the survivors could first know.
fn strike(trial: &Trial, machines: &Machines, ranks: &[Rank]) -> SystemTime {
    let victim = &ranks[trial.victim];
    let machine = machine_of(trial.victim, trial);
    let sockets = |args: &str| {
        let between = format!("--tcp --numeric {args} dst {}", Machines::address(1 - machine));
        machines.on(machine, Job::command("ss").args(between.split_whitespace())).run().stdout
    };
    match trial.mishap {
        Mishap::Kill => signal(victim, Signal::KILL),
        Mishap::KillUnseen => {
            let opposite = &ranks[(trial.victim + trial.ranks / 2) % trial.ranks];
            signal(opposite, Signal::STOP);
            sleep(Duration::from_millis(2));
            signal(victim, Signal::KILL);
            sleep(Duration::from_millis(10));
            signal(opposite, Signal::CONT);
        }
        Mishap::Stop => signal(victim, Signal::STOP),
        Mishap::ResetAll => _ = sockets("--kill"),
        Mishap::ResetBusiest => {
            let list = sockets("--no-header --oneline --info --processes");
            // A rank that is not the first on its machine may have sent nothing to the other.
            let own = busiest_port(&list, &format!("pid={},", victim.pid), 10_000);
            let port = own.or_else(|| busiest_port(&list, "", 0)).expect("a connection");
            sockets(&format!("--kill sport = :{port}"));
        }
    }
    SystemTime::now()
}

/// Of the connections that `ss` has listed with `owner` in their lines, the local port of the one that has
/// received the most, unless that is less than `least` bytes.
fn busiest_port(list: &str, owner: &str, least: u64) -> Option<u16> {
    let parse = |line: &str| {
        let received =
            line.split_once("bytes_received:")?.1.split(' ').next()?.parse::<u64>().ok()?;
        let port = line.split_whitespace().nth(3)?.rsplit_once(':')?.1.parse().ok()?;
        Some((received, port))
    };
    let (received, port) =
        list.lines().filter(|line| line.contains(owner)).filter_map(parse).max()?;
    (received >= least).then_some(port)
}
