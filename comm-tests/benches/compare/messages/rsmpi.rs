//! The programs' calls, on plain MPI through the `mpi` crate. An error there ends the job.

use std::time::Duration;

use comm_api::Result;
use comm_mpi::mpi::collective::SystemOperation;
use comm_mpi::mpi::request::{Request, multiple_scope};
use comm_mpi::mpi::topology::SimpleCommunicator;
use comm_mpi::mpi::traits::*;

use super::Library;
use super::stencil::neighbours;

pub struct Rsmpi(pub SimpleCommunicator);

impl Rsmpi {
    fn peers(&self) -> [Option<impl Source + Destination>; 2] {
        let (rank, size) = self.place();
        neighbours(rank, size).map(|peer| peer.map(|peer| self.0.process_at_rank(peer as i32)))
    }
}

impl Library for Rsmpi {
    fn place(&self) -> (usize, usize) {
        (self.0.rank() as usize, self.0.size() as usize)
    }

    fn meet(&self) -> Result<()> {
        self.0.barrier();
        Ok(())
    }

    fn sum(&self, own: f64) -> Result<f64> {
        let mut sum = 0.0;
        self.0.all_reduce_into(&own, &mut sum, SystemOperation::sum());
        Ok(sum)
    }

    fn max(&self, values: &mut [f64]) -> Result<()> {
        let own = values.to_vec();
        self.0.all_reduce_into(&own, values, SystemOperation::max());
        Ok(())
    }

    fn swap_halos(
        &self,
        halos: &mut [Vec<f64>; 2],
        faces: [&[f64]; 2],
        interior: impl FnOnce(),
    ) -> Result<()> {
        let peers = self.peers();
        multiple_scope(4, |scope, requests| {
            for (halo, peer) in halos.iter_mut().zip(&peers) {
                if let Some(peer) = peer {
                    requests.add(peer.immediate_receive_into(scope, &mut halo[..]));
                }
            }
            for (face, peer) in faces.into_iter().zip(&peers) {
                if let Some(peer) = peer {
                    requests.add(peer.immediate_send(scope, face));
                }
            }
            interior();
            requests.wait_all(&mut Vec::new());
        });
        Ok(())
    }

    fn send_tagged(&self, message: &[u64; 2], dst: usize, tag: u32) -> Result<()> {
        self.0.process_at_rank(dst as i32).send_with_tag(message, tag as i32);
        Ok(())
    }

    fn recv_tagged(&self, src: Option<usize>, tag: u32) -> Result<([u64; 2], usize)> {
        let (mut message, tag) = ([0; 2], tag as i32);
        let status = match src {
            Some(src) => {
                self.0.process_at_rank(src as i32).receive_into_with_tag(&mut message, tag)
            }
            None => self.0.any_process().receive_into_with_tag(&mut message, tag),
        };
        Ok((message, status.source_rank() as usize))
    }

    fn stage(&self, batches: &mut [Vec<u64>], sleep: Duration) -> Result<()> {
        let [before, after] = self.peers();
        multiple_scope(batches.len(), |scope, sends| {
            let mut batches = batches.iter_mut().map(|batch| match &before {
                Some(before) => Err(before.immediate_receive_into(scope, &mut batch[..])),
                None => Ok(&batch[..]),
            });
            let mut next = batches.next();
            while let Some(batch) = next {
                let batch = batch.unwrap_or_else(Request::wait_for_data);
                next = batches.next();
                std::thread::sleep(sleep);
                if let Some(after) = &after {
                    sends.add(after.immediate_send(scope, batch));
                }
            }
            sends.wait_all(&mut Vec::new());
        });
        Ok(())
    }

    fn receive_all(&self, values: &mut [u64]) -> Result<()> {
        let sender = self.0.process_at_rank(1);
        multiple_scope(values.len(), |scope, requests| {
            for value in values {
                requests.add(sender.immediate_receive_into(scope, value));
            }
            self.0.barrier();
            requests.wait_all(&mut Vec::new());
        });
        Ok(())
    }

    fn send_each(&self, values: &[u64]) -> Result<()> {
        let receiver = self.0.process_at_rank(0);
        self.0.barrier();
        values.iter().for_each(|value| receiver.send(value));
        Ok(())
    }

    fn exchange_each(&self, out: &mut [u64], input: &[u64], peer: usize) -> Result<()> {
        let peer = self.0.process_at_rank(peer as i32);
        multiple_scope(2 * input.len(), |scope, requests| {
            for value in out {
                requests.add(peer.immediate_receive_into(scope, value));
            }
            for value in input {
                requests.add(peer.immediate_send(scope, value));
            }
            requests.wait_all(&mut Vec::new());
        });
        Ok(())
    }
}
