//! Queues the sends and receives that have matched on the host.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use comm_core::backend::{DeviceLink, Launch, Place, Timestamp};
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

    fn propose(&self, peer: usize) -> Box<dyn Place> {
        Box::new(Message { comm: self.comm.clone(), peer, slot: self.comm.order.propose() })
    }
}

struct Message {
    comm: Arc<Watched>,
    peer: usize,
    slot: Slot,
}

impl Place for Message {
    fn timestamp(&self) -> Timestamp {
        self.slot.timestamp()
    }

    fn commit(self: Box<Self>, agreed: Timestamp, launch: Launch) -> Result<()> {
        let Self { comm, peer, mut slot } = *self;
        slot.commit(agreed);
        comm.owed_messages.fetch_add(1, SeqCst);
        slot.run_when_due(Box::new(move || {
            let is_owed = Cell::new(true);
            launch(&|is_send, span, stream, wait| {
                if span.is_empty() {
                    return comm.verify();
                }
                let op = if is_send {
                    Op::Send { from: span, peer }
                } else {
                    Op::Recv { to: span, peer }
                };
                comm.queue(&[crate::op::Launch::Group(vec![op])], stream, wait)?;
                if is_owed.replace(false) {
                    comm.owed_messages.fetch_sub(1, SeqCst);
                }
                Ok(())
            })
        }))
    }
}
