//! Environments, as launchers and people set them, and what is read from each.

use proptest::prelude::*;

use super::ancestry::Ancestor;
use super::place::MAX_RANKS;
use super::*;
use crate::ErrorKind;
use crate::rendezvous::Address;

const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 \
                    SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=3(x2),1 SLURM_STEP_NODELIST=b[09-11]";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 \
                        MASTER_ADDR=localhost MASTER_PORT=29500 TORCHELASTIC_USE_AGENT_STORE=True";
const OPEN_MPI: &str =
    "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=9";
const HYDRA: &str = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3";

/// Later variables override earlier ones.
fn env(pairs: &str) -> Environment {
    pairs.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect()
}

/// As if MPI gave rank 2 of 3.
fn read_under(env: &Environment, ancestors: &[Ancestor]) -> Result<Launcher> {
    Launcher::read(&Nesting::new(env, ancestors), &|| {
        Ok(place::MpiAnswer { rank: 2, size: 3, advice: "an MPI".into() })
    })
}

fn parent(pid: u32, pairs: &str) -> [Ancestor; 1] {
    [Ancestor { pid, environment: env(pairs), ..Ancestor::default() }]
}

fn read(pairs: &str) -> Launcher {
    read_under(&env(pairs), &[]).unwrap()
}

fn found(launcher: &Launcher) -> (&'static str, usize, usize) {
    (launcher.name, launcher.place.rank, launcher.place.size)
}

fn address(host: &str, port: u16) -> Address {
    Address::new(host, port).unwrap()
}

#[test]
fn srun_meets_at_its_first_host_on_a_port_of_the_steps_own() {
    let step = |extra| match read(&format!("{SRUN} {extra}")).endpoint {
        Ok(Endpoint::Server(address)) => address,
        other => panic!("{other:?}"),
    };
    assert_eq!(found(&read(SRUN)), (Kind::Srun.name(), 6, 7));
    assert!(step("").to_string().starts_with("b09:2"));
    assert_eq!(step(""), step("SLURM_PROCID=0 SLURM_NODEID=0"));
    assert_ne!(step(""), step("SLURM_STEP_ID=1"));
    assert_eq!(step("MASTER_ADDR=head MASTER_PORT=5"), address("head", 5));
}

#[test]
fn srun_offers_mpi_only_with_a_process_manager_interface() {
    assert_eq!(read(SRUN).mpi, None);
    assert_eq!(read(&format!("{SRUN} PMI_RANK=6 PMI_SIZE=7")).mpi, None);
    let pmi = read(&format!("{SRUN} PMI_RANK=6 PMI_SIZE=7 PMI_FD=9"));
    assert_eq!((pmi.name, pmi.mpi), (Kind::Srun.name(), Some(MpiProtocol::Pmi)));
    assert_eq!(read(&format!("{SRUN} PMIX_RANK=6")).mpi, Some(MpiProtocol::Pmix));
}

#[test]
fn an_allocation_without_srun_is_a_world_of_one() {
    for step in ["", "SLURM_STEP_ID=4294967290", "SLURM_STEP_ID=-5"] {
        let launcher = read(&format!("SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 {step}"));
        assert_eq!(found(&launcher), (Kind::None.name(), 0, 1));
        assert!(launcher.warning.as_ref().unwrap().contains("srun"));
    }
    assert_eq!(read("SLURM_JOB_ID=7 SLURM_NTASKS=1").warning, None);
}

#[test]
fn torchrun_inside_srun_gives_all_the_values() {
    let srun = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0 PMIX_RANK=0";
    let launcher = read(&format!("{srun} {TORCHRUN}"));
    assert_eq!(found(&launcher), (Kind::Torchrun.name(), 1, 2));
    assert_eq!((launcher.place.local_rank, launcher.mpi), (Some(1), None));
    assert!(launcher.variables.keys().all(|name| !name.starts_with("SLURM")));
}

#[test]
fn the_process_tree_says_which_launcher_is_inside() {
    let both = env(&format!("{TORCHRUN} {OPEN_MPI}"));
    for (outer, inner) in [(TORCHRUN, Kind::OpenMpi), (OPEN_MPI, Kind::Torchrun)] {
        let ancestors = parent(2, outer);
        assert_eq!(read_under(&both, &ancestors).unwrap().name, inner.name());
    }
}

#[test]
fn a_wrapper_that_copies_mpis_rank_keeps_mpi() {
    assert_eq!(read(&format!("{OPEN_MPI} RANK=2 WORLD_SIZE=3")).mpi, Some(MpiProtocol::Pmix));
    assert_eq!(read(&format!("{OPEN_MPI} RANK=2 WORLD_SIZE=4")).mpi, None);
    let wrapped = read(&format!("{SRUN} PMI_RANK=6 PMI_SIZE=7 RANK=6 WORLD_SIZE=7"));
    assert_eq!((wrapped.name, wrapped.origin), (Kind::Variables.name(), Kind::Srun));
}

#[test]
fn a_world_size_that_a_batch_script_exports_leaves_the_rank_to_the_launcher() {
    for (launcher, kind) in [(SRUN, Kind::Srun), (OPEN_MPI, Kind::OpenMpi), (HYDRA, Kind::Hydra)] {
        assert_eq!(read(&format!("{launcher} WORLD_SIZE=7")).name, kind.name());
    }
}

#[test]
fn torchrun_across_machines_uses_its_store_if_there_is_one() {
    let endpoint = |extra| read(&format!("{TORCHRUN} WORLD_SIZE=4 {extra}")).endpoint.unwrap();
    let master = address("localhost", 29500);
    assert_eq!(endpoint(""), Endpoint::Store(master.clone()));
    assert_eq!(endpoint("TORCHELASTIC_USE_AGENT_STORE=False"), Endpoint::Server(master));
}

#[test]
fn jobs_on_one_machine_have_names_of_their_own() {
    let name = |pairs: String, pid| {
        let ancestors = parent(pid, "");
        match read_under(&env(&pairs), &ancestors).unwrap().endpoint {
            Ok(Endpoint::SharedMemory(name)) => name,
            other => panic!("{pairs}: {other:?}"),
        }
    };
    let srun = format!("{SRUN} SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=7");
    for (job, peer, other_job) in [
        ("RANK=1 WORLD_SIZE=2 COMM_JOB_ID=a", "RANK=0", "COMM_JOB_ID=b"),
        (TORCHRUN, "RANK=0", "MASTER_PORT=29501"),
        (TORCHRUN, "RANK=0", "TORCHELASTIC_RESTART_COUNT=1"),
        (OPEN_MPI, "OMPI_COMM_WORLD_RANK=0", "PMIX_NAMESPACE=10"),
        (&srun, "SLURM_PROCID=0", "SLURM_STEP_ID=1"),
    ] {
        assert_eq!(name(job.into(), 2), name(format!("{job} {peer}"), 3));
        assert_ne!(name(job.into(), 2), name(format!("{job} {other_job}"), 2));
    }
    assert_eq!(name(HYDRA.into(), 2), name(format!("{HYDRA} PMI_RANK=0"), 2));
    assert_ne!(name(HYDRA.into(), 2), name(HYDRA.into(), 3));
}

#[test]
fn a_minor_launcher_counts_unless_it_only_repeats_anothers_rank() {
    let name = |pairs: &str, outer| read_under(&env(pairs), &parent(2, outer)).unwrap().name;
    let one_task = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
    assert_eq!(name(&format!("{SRUN} PMIX_RANK=6 PALS_RANKID=6"), ""), "srun");
    assert_eq!(name(&format!("{SRUN} PALS_RANKID=6"), SRUN), "srun");
    assert_eq!(name(&format!("{TORCHRUN} PALS_RANKID=1"), TORCHRUN), "torchrun");
    assert_eq!(name(&format!("{one_task} PALS_RANKID=0"), one_task), "PALS's mpiexec");
    assert!(name(&format!("{SRUN} PMIX_RANK=6 PRTE_LAUNCHED=1"), SRUN).starts_with("prterun"));
    assert_eq!(read(&format!("{one_task} PMIX_RANK=0")).warning, None);
    assert_eq!(found(&read("PMI_ID=2 PMI_PORT=a:1 WORLD_SIZE=3")).2, 3);
}

#[test]
fn a_wrapper_under_a_minor_launcher_does_without_mpi() {
    let launcher = read("PALS_RANKID=1 RANK=1 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=1");
    assert_eq!((found(&launcher), launcher.mpi), ((Kind::Variables.name(), 1, 4), None));
}

#[test]
fn a_world_of_one_inside_any_larger_job_is_an_error_or_a_warning() {
    for outer in [SRUN, OPEN_MPI, HYDRA, "PMIX_RANK=1", "PALS_RANKID=0 PALS_LOCAL_SIZE=2"] {
        let both = env(&format!("{outer} RANK=0 WORLD_SIZE=1"));
        let error = read_under(&both, &[]).unwrap_err().to_string();
        assert!(
            error.contains("started several ranks") && error.contains("WORLD_SIZE=1"),
            "{error}"
        );
        assert!(read_under(&both, &parent(2, outer)).unwrap().warning.is_some(), "{outer}");
    }
    assert!(read("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2").warning.is_some());
}

#[test]
fn a_bad_variable_is_named() {
    for (pairs, expected) in [
        ("RANK=x WORLD_SIZE=2", "RANK is \"x\""),
        ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\""),
        ("RANK=2 WORLD_SIZE=2", "less than WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE is \"0\""),
        ("RANK=0 WORLD_SIZE=99999999999", "from 1 to"),
        ("WORLD_SIZE=2", "RANK is not"),
        ("RANK=0", "WORLD_SIZE is not"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=2", "LOCAL_RANK is \"2\""),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=3", "LOCAL_WORLD_SIZE is \"3\""),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", "COMM_JOB_ID"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT is not set"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=0", "MASTER_PORT is \"0\""),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a:1 MASTER_PORT=1", "MASTER_ADDR is \"a:1\""),
        (&format!("{SRUN} SLURM_STEP_NODELIST=a[1"), "SLURM_STEP_NODELIST"),
        (&format!("{SRUN} SLURM_STEP_TASKS_PER_NODE=x"), "SLURM_STEP_TASKS_PER_NODE"),
    ] {
        let error = read_under(&env(pairs), &[]).and_then(|found| found.endpoint).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Launch);
        assert!(error.to_string().contains(expected), "{pairs}: {error}");
    }
}

proptest! {
    #[test]
    fn any_values_give_an_error_or_a_rank_within_the_job(
        job in prop::sample::select(&[SRUN, TORCHRUN, OPEN_MPI, HYDRA]),
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![
            prop::collection::vec(any::<u8>(), 0..20),
            "[0-9]{1,2}|[0-9]{1,22}".prop_map(String::into_bytes),
        ]), 1..4),
    ) {
        let pairs: Vec<_> = job.split_whitespace().collect();
        let mut block = pairs.join("\0").into_bytes();
        for (which, value) in changes {
            let name = which.get(&pairs).split_once('=').unwrap().0;
            block.extend([b"\0", name.as_bytes(), b"=", &value].concat());
        }
        match read_under(&Environment::from_block(&block), &[]) {
            Ok(launcher) => prop_assert!(launcher.place.rank < launcher.place.size && launcher.place.size <= MAX_RANKS),
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Launch),
        }
    }
}
