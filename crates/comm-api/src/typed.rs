//! Communicators whose backend is part of their type.

use comm_core::{Handle, Sealed};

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
                    narrow(&any, BackendKind::$kind)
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
}

fn narrow<C: Communicator>(any: &AnyCommunicator, expected: BackendKind) -> Result<C> {
    match any.backend() {
        kind if kind == expected => Ok(C::from_handle(any.handle().clone())),
        kind => Err(Error::invalid(format!("the communicator is on {kind}, not {expected}"))),
    }
}
