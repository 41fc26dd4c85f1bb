//! Which MPI library a build with `mpi-dynamic` loads, and what happens where there is none.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::trials::{Skip, Trial};

use crate::ranks::{doctor, hello};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        each_mpi_launcher_gets_its_own_library,
        mpi_is_not_loaded_without_its_launcher,
        the_mpi_beside_the_launcher_comes_first,
        the_variable_chooses_the_mpi,
        a_missing_or_wrong_mpi_is_the_reason_to_fall_back,
        an_mpi_that_counts_one_rank_is_the_reason_to_fall_back,
        an_mpi_that_the_process_has_is_the_only_one,
        mpi_is_found_in_pips_and_condas_folders,
    ]
}

/// The file that Debian's MPICH has its library in.
fn mpich() -> Result<PathBuf, Skip> {
    let job = doctor("").arg("--json").under(Launcher::Mpich.installed()?, 1);
    Ok(job.run().assert_success().json()["system"]["mpi_path"].as_str().unwrap().into())
}

/// Puts MPICH's library in `prefix`, as its own installer names it.
fn install_mpich(prefix: &Path) -> Result<String, Skip> {
    let library = prefix.canonicalize().unwrap().join("lib/libmpi.so.12");
    fs::create_dir(prefix.join("lib")).unwrap();
    symlink(mpich()?, &library).unwrap();
    Ok(library.display().to_string())
}

fn each_mpi_launcher_gets_its_own_library() -> Result<(), Skip> {
    for (mpi, name) in [(Launcher::OpenMpi, "Open MPI v"), (Launcher::Mpich, "MPICH Version")] {
        let out = doctor("COMM_MPI_SHM=0").under(mpi.installed()?, 3).run();
        out.assert_success().assert_prints_all(&[name, "mpi       in use", "passed on 3 ranks"]);
    }
    Ok(())
}

fn mpi_is_not_loaded_without_its_launcher() -> Result<(), Skip> {
    let looks = |job: Job| job.run().assert_success().stderr.contains("libmpi");
    let watched = || hello("LD_DEBUG=files");
    assert!(!looks(watched()));
    assert!(!looks(watched().under(Launcher::Commctl, 3)));
    assert!(!looks(watched().vars("SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1")));
    assert!(looks(watched().under(Launcher::Mpich.installed()?, 1)));
    Ok(())
}

fn the_mpi_beside_the_launcher_comes_first() -> Result<(), Skip> {
    let prefix = tempfile::tempdir().unwrap();
    let library = install_mpich(prefix.path())?;
    let copy = "mkdir bin; cp $(which mpiexec.hydra hydra_pmi_proxy) bin";
    Job::shell(copy).current_dir(&prefix).run().assert_success();
    let (_, options) = Launcher::Mpich.command_line().unwrap();
    let mpiexec = Job::command(prefix.path().join("bin/mpiexec.hydra")).args(options);
    let out = doctor("UCX_TLS=self,posix").inside(mpiexec.args(["-n", "2"])).run();
    out.assert_success().assert_prints_all(&[&library, "mpi       in use"]);
    Ok(())
}

fn the_variable_chooses_the_mpi() -> Result<(), Skip> {
    let prefix = tempfile::tempdir().unwrap();
    let library = install_mpich(prefix.path())?;
    let out = doctor("").env("COMM_MPI_LIB", &library).under(Launcher::Mpich, 2).run();
    out.assert_success().assert_prints_all(&[&library, "mpi       in use"]);
    Ok(())
}

fn a_missing_or_wrong_mpi_is_the_reason_to_fall_back() -> Result<(), Skip> {
    let (open_mpi, mpich) = (Launcher::OpenMpi.installed()?, Launcher::Mpich.installed()?);
    for (launcher, library, why) in [
        (mpich, "/no/libmpi.so", "No such file"),
        (mpich, "libc.so.6", "libc.so.6: it has no MPI_"),
        (mpich, "libmpi.so.40", "this job needs MPICH"),
        (open_mpi, "libmpich.so.12", "this job needs Open MPI"),
    ] {
        let job = || doctor("").env("COMM_MPI_LIB", library).under(launcher, 3);
        let reason = "mpi       not usable: COMM_MPI_LIB cannot be used";
        let fallback = [reason, why, "local     in use", "passed on 3 ranks"];
        job().run().assert_success().assert_prints_all(&fallback);
        let forced = job().env("COMM_BACKEND", "mpi").run();
        forced.assert_error(&["mpi backend was asked for", why]);
    }
    Ok(())
}

/// Cut off from its launcher, MPICH starts as Open MPI 4 does under the launcher of 5.
fn an_mpi_that_counts_one_rank_is_the_reason_to_fall_back() -> Result<(), Skip> {
    let rank = Job::shell("unset PMI_FD; exec $COMMCTL doctor");
    let out = rank.under(Launcher::Mpich.installed()?, 3).run();
    out.assert_success().assert_prints_all(&["MPI counts 1 rank of 3", "passed on 3 ranks"]);
    Ok(())
}

fn an_mpi_that_the_process_has_is_the_only_one() -> Result<(), Skip> {
    let open_mpi = Launcher::OpenMpi.installed()?;
    Launcher::Mpich.installed()?;
    let with_open_mpi = || Job::shell("LD_PRELOAD=libmpi.so.40 exec $COMMCTL doctor");
    with_open_mpi().under(open_mpi, 2).run().assert_success().assert_prints("mpi       in use");
    for (library, why) in [("", "this process has loaded Open MPI"), ("libmpich.so.12", "another")]
    {
        let out = with_open_mpi().env("COMM_MPI_LIB", library).under(Launcher::Mpich, 2).run();
        out.assert_success().assert_prints_all(&[why, "local     in use"]);
    }
    Ok(())
}

fn mpi_is_found_in_pips_and_condas_folders() -> Result<(), Skip> {
    // The system's loader stops at these empty files, and so finds none of its own.
    let [broken, prefix] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for name in ["libmpi.so.12", "libmpich.so.12", "libmpi.so.40", "libmpi_abi.so.1"] {
        fs::write(broken.path().join(name), "").unwrap();
    }
    let job = || {
        let no_python = doctor("PATH= HOME= VIRTUAL_ENV= CONDA_PREFIX= PYTHONUSERBASE=");
        no_python.env("LD_LIBRARY_PATH", broken.path())
    };
    let none = ["MPI       not loaded", "libmpi.so.12", "pip install mpich", "COMM_MPI_LIB"];
    job().run().assert_success().assert_prints_all(&none);
    let library = install_mpich(prefix.path())?;
    for variable in ["VIRTUAL_ENV", "CONDA_PREFIX"] {
        job().env(variable, prefix.path()).run().assert_success().assert_prints(&library);
    }
    Ok(())
}
