//! The ways to get a communicator, and what the ranks of each job do.

use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{BackendKind, Config, Device, ErrorKind, LocalCommunicator, Result};

fn everything(comm: &impl Communicator) -> Result<()> {
    crate::calls::check(comm)?;
    crate::asynchronous::check(comm)?;
    crate::parallel::check(comm)?;
    println!("rank {} passed on {}", comm.rank(), comm.backend());
    Ok(())
}

pub fn threads() -> Result<()> {
    let ranks = comm_api::launch(3, |any| {
        let local = LocalCommunicator::try_from(any)?;
        assert_eq!((local.backend(), local.device()), (BackendKind::Local, Device::Cpu));
        everything(&local)?;
        Result::Ok(AnyCommunicator::from(local).local_rank())
    })?;
    assert_eq!((ranks, comm_api::selection().is_none()), (vec![0, 1, 2], true));

    let config = Config::new().backend(BackendKind::Local).device(Device::Cpu);
    let config = config.timeout(None).reproducible(true).check(false).sample_every(4);
    comm_api::launch_with(config, 3, |comm| {
        for _ in 0..8 {
            // Only the left fold in rank order gives 1.
            let mut sum = [1e8f32, -1e8, 1.0][comm.rank()];
            comm.all_reduce(&mut sum, ReduceOp::Sum)?;
            assert_eq!(sum, 1.0);
        }
        let metrics = comm.metrics();
        assert_eq!((metrics[0].calls, metrics[0].timed_calls), (8, 2));

        let doomed = comm.duplicate()?;
        comm.barrier()?;
        if comm.rank() == 1 {
            doomed.abort("no cheese");
        }
        let error = doomed.barrier().unwrap_err();
        let expected = if comm.rank() == 1 { ErrorKind::Backend } else { ErrorKind::PeerLost };
        assert_eq!(error.kind(), expected);

        let slow = comm.duplicate()?;
        if comm.rank() == 0 {
            let error =
                slow.with_timeout(Duration::from_millis(50)).recv(&mut [0u8], 2).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[2][..]));
        }
        comm.barrier()
    })?;
    let refused =
        comm_api::launch_with(Config::new().backend(BackendKind::Mpi), 1, |comm| comm.barrier());
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
    Ok(())
}

pub fn play(role: &str) -> Result<()> {
    match role {
        "everything" => {
            let world = comm_api::init()?;
            let selection = comm_api::selection().unwrap();
            assert_eq!(selection.why_not(world.backend()), None);
            assert!(selection.to_string().contains(&world.backend().to_string()));
            everything(&world)
        }
        "local_rank" => {
            let world = comm_api::init()?;
            println!("rank {} is local rank {}", world.rank(), world.local_rank());
            world.labeled("last").barrier()
        }
        "late" => {
            let world = comm_api::init_with(Config::new().timeout(Duration::from_secs(100)))?;
            if world.rank() == 1 {
                std::thread::sleep(Duration::from_secs(3));
            }
            world.labeled("slow").barrier()
        }
        "absent" => {
            let kind = comm_api::launch(2, |comm| {
                // Each waits for the other, which sends nothing.
                Result::Ok(comm.recv(&mut [0u8], 1 - comm.rank()).unwrap_err().kind())
            })?;
            assert!(kind.contains(&ErrorKind::Timeout), "{kind:?}");
            Ok(())
        }
        #[cfg(feature = "mpi")]
        "mpi" => {
            let typed = comm_api::MpiCommunicator::try_from(comm_api::init()?)?;
            let any = AnyCommunicator::from(typed.clone());
            assert_eq!(
                LocalCommunicator::try_from(any).unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
            everything(&typed)
        }
        #[cfg(feature = "mpi")]
        "wrap" => {
            let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
            everything(&comm_api::MpiCommunicator::wrap(&universe.world(), Config::new())?)
        }
        #[cfg(feature = "cuda")]
        "gpu" => {
            let world = comm_api::init()?;
            crate::gpu::check(&world)?;
            println!("rank {} passed on {}", world.rank(), world.backend());
            Ok(())
        }
        #[cfg(feature = "nccl")]
        "nccl" => {
            let typed = comm_api::NcclCommunicator::try_from(comm_api::init()?)?;
            assert_eq!(AnyCommunicator::from(typed.clone()).device(), Device::Cuda(typed.rank()));
            crate::gpu::check(&typed)?;
            everything(&typed)
        }
        _ => panic!("no role {role}"),
    }
}
