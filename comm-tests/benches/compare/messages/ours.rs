//! The programs' calls, on this library.

use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{Result, Transfer};

use super::Library;
use super::stencil::neighbours;

impl Library for AnyCommunicator {
    fn place(&self) -> (usize, usize) {
        (self.rank(), self.size())
    }

    fn meet(&self) -> Result<()> {
        self.barrier()
    }

    fn sum(&self, mut own: f64) -> Result<f64> {
        self.all_reduce(&mut own, ReduceOp::Sum).map(|()| own)
    }

    fn max(&self, values: &mut [f64]) -> Result<()> {
        self.all_reduce(values, ReduceOp::Max)
    }

    fn swap_halos(
        &self,
        halos: &mut [Vec<f64>; 2],
        faces: [&[f64]; 2],
        interior: impl FnOnce(),
    ) -> Result<()> {
        let peers = neighbours(self.rank(), self.size());
        self.scope(|scope| {
            for (halo, peer) in halos.iter_mut().zip(peers) {
                if let Some(peer) = peer {
                    scope.start_recv(&mut halo[..], peer);
                }
            }
            for (face, peer) in faces.into_iter().zip(peers) {
                if let Some(peer) = peer {
                    scope.start_send(face, peer);
                }
            }
            interior();
            Ok(())
        })
    }

    fn send_tagged(&self, message: &[u64; 2], dst: usize, tag: u32) -> Result<()> {
        self.tagged(tag).send(message, dst)
    }

    fn recv_tagged(&self, src: Option<usize>, tag: u32) -> Result<([u64; 2], usize)> {
        let mut message = [0; 2];
        match src {
            Some(src) => self.tagged(tag).recv(&mut message, src).map(|()| (message, src)),
            None => self.tagged(tag).recv_any(&mut message).map(|src| (message, src)),
        }
    }

    fn stage(&self, batches: &mut [Vec<u64>], sleep: Duration) -> Result<()> {
        let [before, after] = neighbours(self.rank(), self.size());
        self.scope(|scope| {
            let mut batches = batches.iter_mut().map(|batch| match before {
                Some(before) => Err(scope.start_recv(batch, before)),
                None => Ok(batch),
            });
            let mut next = batches.next();
            while let Some(batch) = next {
                let batch = batch.or_else(Work::wait)?;
                next = batches.next();
                std::thread::sleep(sleep);
                if let Some(after) = after {
                    scope.start_send(batch, after);
                }
            }
            Ok(())
        })
    }

    fn receive_all(&self, values: &mut [u64]) -> Result<()> {
        self.scope(|scope| {
            for value in values {
                scope.start_recv(value, 1);
            }
            self.barrier()
        })
    }

    fn send_each(&self, values: &[u64]) -> Result<()> {
        self.barrier()?;
        values.iter().try_for_each(|value| self.send(value, 0))
    }

    fn exchange_each(&self, out: &mut [u64], input: &[u64], peer: usize) -> Result<()> {
        let receives = out.iter_mut().map(|value| Transfer::recv(value, peer));
        self.exchange(receives.chain(input.iter().map(|value| Transfer::send(value, peer))))
    }
}
