//! Launchers that say little, or that contradict each other. None may give a silent world of one.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use comm_tests::harness::HAS_MPI;
use comm_tests::harness::job::{Job, Launcher, Outcome};
use comm_tests::harness::trials::{Skip, Trial, need_program};

use crate::programs::HELLO;
use crate::ranks::{all_succeed, doctor, hello, start};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        mpiexec_with_a_pmi_port,
        prterun_of_any_mpi,
        rank_and_size_come_from_mpi,
        a_launchers_mark_with_no_mpi_behind_it_is_never_silent,
        half_of_a_launchers_variables_is_an_error,
        a_world_size_of_one_inherited_on_another_host_is_an_error,
        a_world_of_one_inside_a_larger_job_is_warned_about,
        a_wrapper_that_copies_slurms_rank_meets_where_slurm_would,
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        forcing_mpi_under_srun_tries_it,
        bench_learns_the_size_from_mpi_too,
    ]
}

/// Keeps an MPI that starts with no launcher on this machine.
const SINGLETON: &str = "OMPI_MCA_btl=self OMPI_MCA_pml=ob1 OMPI_MCA_oob_tcp_if_include=lo \
                         OMPI_MCA_ess_singleton_isolated=1 UCX_TLS=self,posix";

/// Each launcher's name, and its variables for rank `$R` of 3 on several machines.
const IMITATED: [(&str, &str); 5] = [
    ("PALS", "PALS_RANKID=$R"),
    ("aprun", "ALPS_APP_PE=$R"),
    ("mpirun_rsh", "MV2_COMM_WORLD_RANK=$R MV2_COMM_WORLD_SIZE=3"),
    ("jsrun", "JSM_NAMESPACE_RANK=$R JSM_NAMESPACE_SIZE=3"),
    ("Flux", "FLUX_TASK_RANK=$R FLUX_JOB_SIZE=3"),
];

/// MPICH's `mpiexec` in the mode in which it sets no `PMI_RANK` or `PMI_SIZE`.
fn under_pmi_port(job: Job) -> Result<Job, Skip> {
    Launcher::Mpich.installed()?;
    let options = "-launcher fork -iface lo -pmi-port -n 3".split(' ');
    Ok(job.inside(Job::command("mpiexec.mpich").args(options).vars(SINGLETON)))
}

/// The job is one world if this build's MPI understands the launcher, and an error if not.
#[track_caller]
fn assert_joined_or_refused(out: &Outcome, launcher: &str, is_ours: bool) {
    match (HAS_MPI, is_ours) {
        (true, true) => out.assert_success().assert_prints("rank 2 of 3 on mpi"),
        (true, false) => out.assert_error(&[launcher, "built against"]),
        (false, _) => out.assert_error(&[launcher, "`mpi` feature"]),
    };
}

fn mpiexec_with_a_pmi_port() -> Result<(), Skip> {
    let out = under_pmi_port(hello(""))?.run();
    let is_ours = !cfg!(feature = "mpi") || Launcher::mpi() == Launcher::Mpich;
    assert_joined_or_refused(&out, "PMI_PORT", is_ours);
    assert!(!out.stdout.contains("of 1"), "{out}");
    Ok(())
}

/// Whether this build's MPI can talk to that `prterun` depends on their versions.
fn prterun_of_any_mpi() -> Result<(), Skip> {
    need_program("prterun")?;
    let options = "--allow-run-as-root --map-by :oversubscribe -n 3".split(' ');
    let prterun = Job::command("prterun").args(options).vars("OMPI_MCA_btl=self,vader");
    let out = hello("").inside(prterun).run();
    match out.code() {
        Some(0) => out.assert_prints("rank 2 of 3 on mpi"),
        _ => out.assert_error(&["prterun"]),
    };
    Ok(())
}

/// A real `mpirun` serves MPI, with its own marks swapped for those of another launcher.
fn rank_and_size_come_from_mpi() -> Result<(), Skip> {
    let mpi = Launcher::mpi().installed()?;
    let marks = IMITATED.into_iter().take(3).chain([("", "")]);
    for (name, variables) in marks {
        let script = format!(
            "R=${{PMIX_RANK:-$PMI_ID}}; unset $(env | grep -o '^OMPI_COMM_WORLD[A-Z_]*'); exec env {variables} $0"
        );
        let rank = Job::shell(&script).arg(HELLO);
        let job = if mpi == Launcher::Mpich { under_pmi_port(rank)? } else { rank.under(mpi, 3) };
        assert_joined_or_refused(&job.run(), name, true);
    }
    Ok(())
}

fn a_launchers_mark_with_no_mpi_behind_it_is_never_silent() {
    for (name, variables) in IMITATED.into_iter().chain([("prterun", "PMIX_RANK=$R")]) {
        let rank = |rank: usize| hello(&variables.replace("$R", &rank.to_string())).vars(SINGLETON);
        let [first, second] = [0, 1].map(|index| rank(index).spawn()).map(|rank| rank.wait());
        second.assert_error(&[name]);
        // Rank 0 may have no way to know that there are others.
        assert!(first.stderr.contains(name), "{first}");
    }
}

fn half_of_a_launchers_variables_is_an_error() {
    for name in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"] {
        hello(&format!("{name}=4")).run().assert_error(&[&format!("{name} is set but")]);
    }
}

fn a_world_size_of_one_inherited_on_another_host_is_an_error() -> Result<(), Skip> {
    Launcher::Mpich.installed()?;
    // As with ssh, no process on the other host has mpiexec's own variables.
    let folder = tempfile::tempdir().unwrap();
    let ssh = folder.path().join("ssh");
    let script =
        "#!/bin/sh\nwhile [ $1 != 127.0.0.2 ]; do shift; done; shift\nexec env -i sh -c \"$*\"";
    fs::write(&ssh, script).unwrap();
    fs::set_permissions(&ssh, fs::Permissions::from_mode(0o755)).unwrap();
    let options = "-iface lo -hosts 127.0.0.2 -n 2 -launcher ssh -launcher-exec".split(' ');
    let mpiexec = Job::command("mpiexec.mpich").args(options).arg(ssh);
    let out = hello("RANK=0 WORLD_SIZE=1").inside(mpiexec).run();
    out.assert_error(&["WORLD_SIZE=1", "MPICH's mpiexec", "PMI_SIZE=2"]);
    Ok(())
}

fn a_world_of_one_inside_a_larger_job_is_warned_about() -> Result<(), Skip> {
    let out = hello("").under(Launcher::Commctl, 1).under(Launcher::mpi().installed()?, 2).run();
    assert_eq!(out.assert_success().stderr.matches("a world of one").count(), 2, "{out}");
    assert_eq!(out.stdout.matches("rank 0 of 1").count(), 2, "{out}");
    Ok(())
}

fn a_wrapper_that_copies_slurms_rank_meets_where_slurm_would() {
    let step =
        format!("SLURM_JOB_ID={} SLURM_STEP_ID=7 SLURM_STEP_NUM_TASKS=3", std::process::id());
    for (tasks, channel) in [("3", "shared memory"), ("2,1", "the rendezvous at 127.0.0.12:2")] {
        let nodes =
            format!("SLURM_STEP_TASKS_PER_NODE={tasks} SLURM_STEP_NODELIST=127.0.0.[12-13]");
        let task =
            |rank| doctor(&format!("{step} {nodes} SLURM_PROCID={rank} RANK={rank} WORLD_SIZE=3"));
        all_succeed(start(3, task)).assert_prints_all(&[channel, "passed on 3 ranks"]);
    }
}

/// No process manager answers here, so the MPI that is tried counts one rank.
#[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
fn forcing_mpi_under_srun_tries_it() -> Result<(), Skip> {
    Launcher::mpi().installed()?;
    let task = |tasks| {
        let step = format!("SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS={tasks}");
        doctor(&step).vars(SINGLETON)
    };
    task(1).run().assert_success().assert_prints_all(&["local     in use", "COMM_BACKEND=mpi"]);
    task(1).vars("COMM_BACKEND=mpi").run().assert_success().assert_prints("mpi       in use");
    let out = task(2).vars("COMM_BACKEND=mpi I_MPI_PMI_LIBRARY=libpmi2.so").run();
    out.assert_error(&["MPI counts 1", "the launcher is srun"]);
    Ok(())
}

fn bench_learns_the_size_from_mpi_too() -> Result<(), Skip> {
    let mpi = Launcher::mpi().installed()?;
    let script =
        "unset $(env | grep -o '^OMPI_COMM_WORLD[A-Z_]*'); exec $COMMCTL bench --shape 6 --iters 1";
    let rank = Job::shell(script);
    let out = if mpi == Launcher::Mpich { under_pmi_port(rank)? } else { rank.under(mpi, 3) }.run();
    match HAS_MPI {
        true => out.assert_success().assert_prints("backend mpi, ranks 3"),
        false => out.assert_error(&["`mpi` feature"]),
    };
    Ok(())
}
