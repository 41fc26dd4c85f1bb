//! One binary picks NCCL, MPI or the local backend, and says why.

use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::simulator::{folder, with_gpus};

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpu-checks");

/// Three ranks that run the shell command `prepare`, then all-reduce in host memory.
fn job(launcher: Launcher, prepare: &str) -> Job {
    let script = format!("{prepare}\nexec '{PROGRAM}' host-only");
    with_gpus(Job::new(launcher, 3, "sh").args(["-c", &script]))
}

#[track_caller]
fn falls_back(job: impl Fn() -> Job, backend: &str, why: &str) {
    let outcome = job().run();
    outcome.assert_success().assert_prints(&format!("using {backend}")).assert_prints(why);
    assert_eq!(outcome.stdout.matches(&format!("of {backend}\n")).count(), 3, "{outcome}");

    let forced = job().env("COMM_BACKEND", "nccl").run();
    forced.assert_failure().assert_prints("the nccl backend was asked for").assert_prints(why);
}

#[test]
fn nccl_where_there_are_gpus() {
    job(Launcher::Commctl, "").run().assert_success().assert_prints("using nccl");
    let alone = with_gpus(Job::new(Launcher::Alone, 1, PROGRAM).args(["host-only"]));
    alone.run().assert_success().assert_prints("using nccl");
    // As under `srun --gpus-per-task=1`.
    let own_gpu = job(Launcher::Commctl, "export CUDA_VISIBLE_DEVICES=$RANK");
    own_gpu.run().assert_success().assert_prints("using nccl");
}

#[test]
fn whatever_is_missing_is_the_reason_to_fall_back() {
    for (prepare, why) in [
        ("export GPU_SIM_DEVICES=0", "no CUDA-capable device"),
        ("export COMM_NCCL_LIB=/no/libnccl.so.2", "install NCCL 2.19.3 or later"),
        ("export COMM_NCCL_LIB=libc.so.6", "has no ncclGetVersion"),
        ("export GPU_SIM_NCCL_VERSION=21901", "is NCCL 2.19.1"),
        ("export GPU_SIM_NCCL_CUDA=13", "CUDA driver version is insufficient"),
        (
            "export GPU_SIM_NCCL_CUDA=13 GPU_SIM_DRIVER_VERSION=13000 GPU_SIM_CAPABILITY=70",
            "no kernel image",
        ),
        ("export NCCL_COMM_ID=127.0.0.1:1", "NCCL_COMM_ID gives every communicator"),
        ("export GPU_SIM_MIG_SLICES=2 GPU_SIM_NCCL_VERSION=22809", "ranks 0-1 are on MIG slices"),
        ("export GPU_SIM_FAULT=cuDevicePrimaryCtxRetain", "CUDA failed to open cuda:"),
    ] {
        falls_back(|| job(Launcher::Commctl, prepare), "local", why);
    }
}

#[test]
fn gpus_that_go_unused_get_one_warning_with_the_package_for_their_driver() {
    let warnings = |job: Job| {
        let outcome = job.run();
        let lines = outcome.assert_success().stderr.lines().map(str::to_owned);
        lines.filter(|line| line.starts_with("comm: warning")).collect::<Vec<_>>()
    };
    let run =
        |prepare: &str| job(Launcher::Commctl, &format!("export GPU_SIM_NCCL_CUDA=14 {prepare}"));
    for (prepare, package) in [
        ("GPU_SIM_DRIVER_VERSION=11080", "nvidia-nccl-cu11"),
        ("GPU_SIM_DRIVER_VERSION=12040", "nvidia-nccl-cu12"),
        ("GPU_SIM_DRIVER_VERSION=13000", "nvidia-nccl-cu13"),
        ("GPU_SIM_DRIVER_VERSION=13000 GPU_SIM_CAPABILITY=70", "nvidia-nccl-cu12"),
        ("GPU_SIM_DEVICES=$((RANK * 8))", "nvidia-nccl-cu12"),
    ] {
        let [warning] = &warnings(run(prepare))[..] else { panic!("not one warning: {prepare}") };
        assert!(warning.contains("through the CPU") && warning.contains(package), "{warning}");
    }
    for prepare in ["GPU_SIM_DEVICES=0", "COMM_BACKEND=local", "GPU_SIM_NCCL_CUDA=12"] {
        assert_eq!(warnings(run(prepare)), [""; 0]);
    }
}

#[test]
fn nccl_is_found_where_pip_and_conda_put_it_past_one_that_cannot_run() {
    let (root, simulator) = (tempfile::tempdir().unwrap(), folder().join("libnccl.so.2"));
    let place = |file: &str| {
        let path = root.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    };
    let in_pip =
        |prefix| format!("{prefix}/lib/python3.12/site-packages/nvidia/nccl/lib/libnccl.so.2");
    for file in ["driver/libcuda.so", "conda/lib/libnccl.so.2", &in_pip("venv")] {
        std::os::unix::fs::symlink(&simulator, place(file)).unwrap();
    }
    // A copy is a library of its own, which does not know the driver's context.
    std::fs::copy(&simulator, place(&in_pip("broken"))).unwrap();
    let run = |variables: &str| {
        let root = root.path().display();
        let variables = variables.replace("ROOT", &format!("'{root}'"));
        job(Launcher::Commctl, &format!("export LD_LIBRARY_PATH='{root}'/driver {variables}")).run()
    };
    for variables in [
        "VIRTUAL_ENV=ROOT/venv",
        "CONDA_PREFIX=ROOT/conda",
        "VIRTUAL_ENV=ROOT/broken CONDA_PREFIX=ROOT/conda",
    ] {
        run(variables).assert_success().assert_prints("using nccl");
    }
    let outcome = run("VIRTUAL_ENV=ROOT/broken");
    outcome.assert_success().assert_prints_all(&["using local", "/broken/", "cannot run"]);
}

#[test]
fn mig_slices_serve_where_nccl_tells_them_apart() {
    for prepare in ["GPU_SIM_NCCL_VERSION=23007", "GPU_SIM_NCCL_VERSION=22809 NCCL_HOSTID=$RANK"] {
        let outcome =
            job(Launcher::Commctl, &format!("export GPU_SIM_MIG_SLICES=2 {prepare}")).run();
        outcome.assert_success().assert_prints("using nccl");
    }
}

#[test]
fn a_driver_that_lacks_a_function_is_no_panic() {
    let folder = tempfile::tempdir().unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    std::os::unix::fs::symlink(libc, folder.path().join("libcuda.so")).unwrap();
    let prepare = format!("export LD_LIBRARY_PATH='{}':$LD_LIBRARY_PATH", folder.path().display());
    falls_back(|| job(Launcher::Commctl, &prepare), "local", "the CUDA driver has no cuInit");
}

#[test]
fn one_rank_without_a_gpu_takes_all_with_it() {
    let prepare = "[ $RANK != 1 ] || export CUDA_VISIBLE_DEVICES=";
    falls_back(|| job(Launcher::Commctl, prepare), "local", "on rank 1, CUDA failed to find a GPU");
}

#[test]
fn two_ranks_on_one_gpu_are_named_unless_they_pose_as_two_machines() {
    let two_gpus = || job(Launcher::Commctl, "export GPU_SIM_DEVICES=2");
    two_gpus().run().assert_failure().assert_prints("ranks 0, 2 are on the same GPU");
    two_gpus().env("COMM_BACKEND", "local").run().assert_success().assert_prints("using local");
    let posing = job(Launcher::Commctl, "export GPU_SIM_DEVICES=1 NCCL_HOSTID=rank$RANK");
    posing.run().assert_success().assert_prints("using nccl");
}

#[test]
fn nccl_runs_over_the_rendezvous() {
    // Without these, the ranks know only `MASTER_ADDR`.
    let outcome = job(Launcher::Commctl, "unset COMM_JOB_ID LOCAL_WORLD_SIZE").run();
    outcome.assert_success().assert_prints("using nccl").assert_prints("met at the rendezvous");
}

#[cfg(feature = "mpi")]
#[test]
fn under_mpirun_nccl_or_else_mpi() {
    job(Launcher::mpi(), "").run().assert_success().assert_prints("using nccl");
    let no_gpu = || job(Launcher::mpi(), "export GPU_SIM_DEVICES=0");
    falls_back(no_gpu, "mpi", "no CUDA-capable device");
    let too_new = || job(Launcher::mpi(), "export GPU_SIM_NCCL_CUDA=13 COMM_MPI_SHM=0");
    falls_back(too_new, "mpi", "CUDA driver version is insufficient");
}
