//! Queues the sends and receives that have matched on the host.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use comm_core::backend::{DeviceLink, DeviceTransfer, Launch, Place, Timestamp};
use comm_core::gpu::WorkLog;
use comm_core::{Device, Result};

use crate::op::Op;
use crate::order::Slot;
use crate::watched::Watched;

pub struct Messages {
    pub comm: Arc<Watched>,
    pub is_checked: bool,
    /// Whether the host channel is the control link, which is not for bulk data.
    pub carries_host_memory: bool,
}

impl DeviceLink for Messages {
    fn device(&self) -> Device {
        self.comm.gpu.device()
    }

    fn work_log(&self) -> Arc<WorkLog> {
        self.comm.log.clone()
    }

    fn orders_collectives(&self) -> bool {
        self.is_checked
    }

    fn carries_host_memory(&self) -> bool {
        self.carries_host_memory
    }

    fn propose(&self) -> Box<dyn Place> {
        Box::new(MessagePlace { comm: self.comm.clone(), slot: self.comm.order.propose() })
    }
}

struct MessagePlace {
    comm: Arc<Watched>,
    slot: Slot,
}

impl Place for MessagePlace {
    fn timestamp(&self) -> Timestamp {
        self.slot.timestamp()
    }

    /// Fixes the message's place at the `agreed` timestamp, and has the order's thread run `launch`
    /// when the message is due. `launch` gets a callback that queues transfers on NCCL.
    fn commit(self: Box<Self>, agreed: Timestamp, launch: Launch) -> Result<()> {
        let Self { comm, mut slot } = *self;
        slot.commit(agreed);
        comm.owed_messages.fetch_add(1, SeqCst);
        slot.run_when_due(Box::new(move || {
            // `owed_messages` counts the messages that are agreed but not yet queued on NCCL.
            // `launch` may call the callback several times. The first call that queues a transfer
            // takes this message out of `owed_messages`.
            let is_unqueued = Cell::new(true);
            launch(&|transfers, stream, wait| {
                // A call with no transfers only asks whether earlier work has failed.
                if transfers.is_empty() {
                    return comm.verify();
                }
                let group = crate::op::Launch::Group(transfers.iter().map(op_for).collect());
                comm.queue(&[group], stream, wait)?;
                if is_unqueued.get() {
                    is_unqueued.set(false);
                    comm.owed_messages.fetch_sub(1, SeqCst);
                }
                Ok(())
            })
        }))
    }
}

fn op_for<'a>(transfer: &DeviceTransfer<'a>) -> Op<'a> {
    let DeviceTransfer { peer, is_send, span } = *transfer;
    if is_send { Op::Send { from: span, peer } } else { Op::Recv { to: span, peer } }
}
