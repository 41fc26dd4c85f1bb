//! Communicators whose backend is part of their type.

use comm_core::communicator::{Handle, Sealed};

use crate::{AnyCommunicator, BackendKind, Communicator, Error, Result};

macro_rules! communicators {
    ($($(#[doc = $doc:literal])* $(#[cfg($cfg:meta)])? $name:ident: $kind:ident,)*) => {$(
        $(#[doc = $doc])*
        $(#[cfg($cfg)])?
        #[derive(Clone, Debug)]
        pub struct $name(Handle);

        $(#[cfg($cfg)])?
        const _: () = {
            impl Sealed for $name {
                #[inline]
                fn handle(&self) -> &Handle {
                    &self.0
                }

                fn from_handle(handle: Handle) -> Self {
                    Self(handle)
                }
            }

            impl Communicator for $name {}

            impl TryFrom<AnyCommunicator> for $name {
                type Error = Error;

                fn try_from(any: AnyCommunicator) -> Result<Self> {
                    let kind = any.backend();
                    let expected = BackendKind::$kind;
                    if kind != expected {
                        let cause = format!("the communicator is on {kind}, not {expected}");
                        return Err(Error::invalid(cause));
                    }
                    Ok(Self(any.handle().clone()))
                }
            }

            impl From<$name> for AnyCommunicator {
                fn from(typed: $name) -> Self {
                    Self::from_handle(typed.0)
                }
            }
        };
    )*};
}

communicators! {
    /// A communicator that is known to be on the local backend. Get one with `try_from`.
    LocalCommunicator: Local,
    /// A communicator that is known to be on MPI. Get one with `try_from` or, with the `mpi`
    /// feature, `wrap`.
    #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
    MpiCommunicator: Mpi,
    /// A communicator that is known to be on NCCL. Get one with `try_from`.
    #[cfg(feature = "nccl")]
    NcclCommunicator: Nccl,
    /// A communicator that is known to be on UCX. Get one with `try_from`.
    #[cfg(feature = "ucx")]
    UcxCommunicator: Ucx,
}

#[cfg(feature = "mpi")]
impl MpiCommunicator {
    /// Makes a communicator with the same ranks as `communicator`, which comes from the `mpi` crate
    /// (version 0.8). All of those ranks must call this. The result uses a private copy of
    /// `communicator`, so its messages never mix with the program's own MPI messages.
    ///
    /// The program initialized MPI, so the program finalizes it. Across machines, nonblocking calls
    /// and calls from other threads need `Threading::Multiple`.
    ///
    /// ```no_run
    /// use comm_api::{Config, MpiCommunicator, prelude::*};
    /// # use comm_mpi::mpi;
    ///
    /// let universe = mpi::initialize().expect("MPI starts once");
    /// let world = MpiCommunicator::wrap(&universe.world(), Config::new())?;
    /// world.barrier()?;
    /// # comm_api::Result::Ok(())
    /// ```
    pub fn wrap(
        communicator: &comm_mpi::mpi::topology::SimpleCommunicator,
        config: crate::Config,
    ) -> Result<Self> {
        let rank = comm_mpi::mpi::traits::Communicator::rank(communicator) as usize;
        let settings = config.settings()?;
        let wait = comm_core::wait::Wait::new(&"wrap", rank, &settings);
        let (backend, survey) =
            comm_mpi::wrap(communicator, &settings, &wait).map_err(|error| wait.explain(error))?;
        let handle = Handle::world(backend, survey.local_rank(), settings)?;
        handle.leave_at_exit(Some(comm_mpi::LIBRARY));
        Ok(Self(handle))
    }
}
