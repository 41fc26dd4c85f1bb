//! The results of collectives and messages.

use candle_core::{D, DType, Device, Result, Tensor};
use comm_candle::ReduceOp::{Max, Sum};
use comm_candle::comm_api::{Communicator, ErrorKind};

use crate::{assert_close, assert_fails, assert_last_refused, flat, is_last, on_ranks, values};

const DTYPES: [DType; 10] = {
    use DType::*;
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3]
};

#[test]
fn every_dtype_is_reduced_gathered_and_sent() {
    on_ranks(&[3], |comm| {
        for dtype in DTYPES {
            let of = |values: &[f32]| Tensor::new(values, &Device::Cpu)?.to_dtype(dtype);
            let own = of(&[comm.rank() as f32, 4.0])?;
            assert_close(&comm.all_reduce(&own, Sum)?, &of(&[3.0, 12.0])?);
            assert_close(&comm.all_gather(&own, 0)?, &of(&[0.0, 4.0, 1.0, 4.0, 2.0, 4.0])?);
            assert_close(&comm.broadcast(Some(&own), 2)?, &of(&[2.0, 4.0])?);
        }
        Ok(())
    });
}

/// One matrix as a whole tensor, a slice of a larger one, and a transposed one.
fn layouts(matrix: &Tensor) -> Result<[Tensor; 3]> {
    let inside = Tensor::cat(&[&(matrix * 7.0)?, matrix, matrix], 0)?;
    let rows = matrix.dim(0)?;
    Ok([matrix.clone(), inside.narrow(0, rows, rows)?, matrix.t()?.contiguous()?.t()?])
}

#[test]
fn each_collective_matches_one_process_in_any_layout() {
    on_ranks(&[1, 2, 3], |comm| {
        let (rank, size, last) = (comm.rank(), comm.size(), comm.size() - 1);
        let all = (0..size).map(|rank| values(rank, (6, 5))).collect::<Result<Vec<_>>>()?;
        let stack = Tensor::stack(&all, 0)?;
        let (sum, columns, rows) = (stack.sum(0)?, comm.share(5), comm.share(6));
        let own_rows = |of: &Tensor| of.narrow(0, rows.start, rows.len());
        for own in layouts(&all[rank])? {
            assert_close(&comm.all_reduce(&own, Max)?, &stack.max(0)?);
            assert_close(&comm.start_all_reduce(&own, Sum)?.wait()?, &sum);
            let both = comm.all_reduce_coalesced(&[own.clone(), own.get(1)?], Sum)?;
            assert_close(&both[0], &sum);
            assert_close(&both[1], &sum.get(1)?);
            assert_close(&comm.scan(&own, Sum)?, &stack.narrow(0, 0, rank + 1)?.sum(0)?);
            let before = all[..rank].iter().try_fold(own.zeros_like()?, |sum, it| sum + it)?;
            assert_close(&comm.exclusive_scan(&own, Sum)?, &before);
            assert_close(&comm.broadcast(is_last(comm).then_some(&own), last)?, &all[last]);
            assert_close(&comm.all_gather_stack(&own)?, &stack);
            assert_close(&comm.all_gather(&own, D::Minus1)?, &Tensor::cat(&all, 1)?);
            assert_close(&comm.reduce_scatter(&own, 0, Sum)?, &own_rows(&sum)?);
            let piece = |of: &Tensor| of.narrow(1, columns.start, columns.len());
            assert_close(&comm.reduce_scatter(&own, 1, Sum)?, &piece(&sum)?);
            assert_close(&comm.scatter(Some(&own), 1, last)?, &piece(&all[last])?);
            let parts = all.iter().map(own_rows).collect::<Result<Vec<_>>>()?;
            assert_close(&comm.all_to_all(&own)?, &Tensor::cat(&parts, 0)?);

            let rooted = [comm.reduce(&own, Sum, last)?, comm.gather(&own, 0, last)?];
            for (found, expected) in rooted.iter().zip([&sum, &Tensor::cat(&all, 0)?]) {
                assert_eq!(found.is_some(), is_last(comm));
                found.iter().for_each(|found| assert_close(found, expected));
            }
            assert_close(&own, &values(rank, (6, 5))?);
        }
        Ok(())
    });
}

#[test]
fn scalars_and_empty_tensors_work() {
    on_ranks(&[3], |comm| {
        let scalar = Tensor::new(comm.rank() as f64, &Device::Cpu)?;
        assert_close(&comm.all_reduce(&scalar, Sum)?, &Tensor::new(3f64, &Device::Cpu)?);
        assert_eq!(flat(&comm.all_gather_stack(&scalar)?), [0.0, 1.0, 2.0]);
        let empty = values(0, (4, 2))?.narrow(0, 4, 0)?;
        assert_eq!(comm.all_reduce(&empty, Sum)?.dims(), [0, 2]);
        comm.broadcast_in_place(&empty, 0)
    });
}

#[test]
fn calls_in_place_write_only_their_slice_of_the_storage() {
    on_ranks(&[3], |comm| {
        let rows = Tensor::full(comm.rank() as f64, (3, 1), &Device::Cpu)?.force_contiguous()?;
        comm.all_reduce_in_place(&rows.get(1)?, Sum)?;
        comm.broadcast_in_place(&rows.get(2)?, 2)?;
        assert_eq!(flat(&rows), [comm.rank() as f64, 3.0, 2.0]);
        Ok(())
    });
}

#[test]
fn messages_carry_their_shapes() {
    on_ranks(&[3], |comm| {
        let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
        let of = |rank: usize| values(rank, (rank + 1, 40_000));
        let (pending, own) = (comm.tagged(5).start_recv(previous), of(comm.rank())?);
        let sent = comm.start_send(&own, next)?;
        comm.tagged(5).send(&own.t()?, next)?;
        own.zero_set()?;
        assert_close(&pending.wait()?, &of(previous)?.t()?);
        let (found, sender) = comm.recv_any()?;
        assert_eq!(sender, previous);
        assert_close(&found, &of(previous)?);
        sent.wait()?;
        assert!(comm.tagged(9).start_recv(previous).cancel().is_ok());

        let own = values(comm.rank(), (2, 3))?;
        assert_close(&comm.send_recv(previous, &own, next)?, &values(previous, (2, 3))?);
        let sent = [comm.start_send(&own, next)?, comm.start_send(&own, next)?];
        assert_fails(
            comm.recv_in_place(&values(0, (3, 2))?, previous),
            ErrorKind::Mismatch,
            "[2, 3]",
        );
        comm.recv_in_place(&own, previous)?;
        assert_close(&own, &comm.recv(previous)?);
        sent.into_iter().try_for_each(|sent| sent.wait())
    });
}

#[test]
fn one_ranks_bad_argument_fails_on_all_at_once() {
    on_ranks(&[3], |comm| {
        let good = values(0, (3, 3))?;
        let on_last = |bad: Tensor| if is_last(comm) { bad } else { good.clone() };
        let dim = if is_last(comm) { 2 } else { 0 };
        assert_last_refused(comm, comm.all_gather(&good, dim), "out of range");
        assert_last_refused(comm, comm.reduce_scatter(&good, dim, Sum), "out of range");
        assert_last_refused(comm, comm.all_to_all(&on_last(values(0, (4, 3))?)), "do not divide");
        assert_last_refused(comm, comm.all_reduce_in_place(&on_last(good.t()?), Sum), "contiguous");
        assert_last_refused(comm, comm.scatter(None, 0, 2), "the root has no tensor");
        let packed = Tensor::from_raw_buffer(&[0; 9], DType::F8E8M0, &[3, 3], &Device::Cpu)?;
        assert_last_refused(comm, comm.all_reduce(&on_last(packed), Sum), "F8E8M0");
        let reshaped = on_last(good.flatten_all()?);
        assert_fails(comm.all_reduce(&reshaped, Sum), ErrorKind::Mismatch, "shape");

        let sent = comm.raw().start_send([true], comm.rank());
        assert_fails(comm.recv(comm.rank()), ErrorKind::InvalidArgument, "bool");
        sent.wait().unwrap();
        Ok(())
    });
}

#[test]
fn the_librarys_errors_pass_through_a_question_mark() {
    on_ranks(&[2], |comm| {
        let uneven = || -> Result<()> {
            comm.raw().all_reduce(&mut vec![0f32; 1 + comm.rank()], Sum)?;
            Ok(())
        };
        assert_fails(uneven(), ErrorKind::Mismatch, "all_reduce");
        Ok(())
    });
}

#[test]
fn a_started_call_can_be_awaited() {
    on_ranks(&[3], |comm| {
        let own = Tensor::new(&[1 + comm.rank() as u32], comm.device())?;
        let sum = pollster::block_on(async { comm.start_all_reduce(&own, Sum)?.await })?;
        assert_eq!(sum.to_vec1::<u32>()?, [6]);
        Ok(())
    });
}
