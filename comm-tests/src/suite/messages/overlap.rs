//! Every rank starts one half of a halo exchange and blocks in the other, at every size.

use comm_api::Result;
use comm_api::prelude::*;

use super::payload;
use crate::suite::case::Ranks::AtLeast;
use crate::suite::cases::Cases;
use crate::suite::context::Context;

/// Where a message takes a second frame, stops being eager, or takes a second segment, on some path.
const THRESHOLDS: [usize; 5] = [4 << 10, 32 << 10, 64 << 10, 1 << 20, 4 << 20];
const LARGEST: usize = 64 << 20;

type Halo = fn(&mut Context, usize, Between) -> Result<()>;
type Between = fn(&mut Context) -> Result<()>;

pub(super) fn add(cases: &mut Cases) {
    let halos: [(_, Halo); 2] = [("recv_first", recv_first), ("send_first", send_first)];
    let betweens: [(_, Between); 2] =
        [("alone", |_| Ok(())), ("collective", |cx| cx.expect_usable())];
    let around = THRESHOLDS.into_iter().flat_map(|bytes| [bytes, bytes + 1]);
    for len in [0, 1].into_iter().chain(around).chain([LARGEST]) {
        let family = if len < 1 << 20 { "length" } else { "long" };
        for (order, halo) in halos {
            for (company, between) in betweens {
                let name = format!("{family}/overlap/{order}/{company}/{len}");
                cases.add_closure(name, AtLeast(1), move |cx| halo(cx, len, between));
            }
        }
    }
}

/// The source and destination of each message. The largest go only one way round, to save time.
fn routes(cx: &Context, len: usize) -> Vec<(usize, usize)> {
    let (before, after) = cx.neighbours();
    [(before, after), (after, before)][..if len < LARGEST { 2 } else { 1 }].to_vec()
}

fn recv_first(cx: &mut Context, len: usize, between: Between) -> Result<()> {
    let (comm, routes, mut works) = (cx.comm.clone(), routes(cx, len), Vec::new());
    for &(src, _) in &routes {
        works.push((src, comm.start_recv(cx.room(len)?, src)));
    }
    between(cx)?;
    for (number, &(_, dst)) in routes.iter().enumerate() {
        comm.send(&cx.message(number, len)?, dst)?;
    }
    between(cx)?;
    for (number, (src, work)) in works.into_iter().enumerate().rev() {
        cx.expect_array(&work.wait()?, payload(src, number, len))?;
    }
    Ok(())
}

fn send_first(cx: &mut Context, len: usize, between: Between) -> Result<()> {
    let (comm, routes, mut works) = (cx.comm.clone(), routes(cx, len), Vec::new());
    for (number, &(_, dst)) in routes.iter().enumerate() {
        works.push(comm.start_send(cx.message(number, len)?, dst));
    }
    between(cx)?;
    for (number, &(src, _)) in routes.iter().enumerate() {
        let mut out = cx.room(len)?;
        comm.recv(&mut out, src)?;
        cx.expect_array(&out, payload(src, number, len))?;
    }
    between(cx)?;
    works.into_iter().try_for_each(|work| work.wait().map(drop))
}
