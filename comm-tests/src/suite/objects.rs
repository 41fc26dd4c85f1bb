//! Objects. They are in host memory, whatever the device under test.

use std::collections::BTreeMap;

use comm_api::ErrorKind::{InvalidArgument, Mismatch};
use comm_api::Result;
use comm_api::prelude::*;
use serde::{Deserialize, Serialize, Serializer};

use super::case::Ranks::{AtLeast, Groups};
use super::cases::Cases;
use super::context::Context;
use crate::reference::values::mix;

pub(super) fn add(cases: &mut Cases) {
    cases.add_program("usage/objects/collectives", AtLeast(1), collectives);
    cases.add_program("usage/objects/messages", Groups(2), messages);
    cases.add_program("refuse/objects/collectives", AtLeast(2), refused_collectives);
    cases.add_program("refuse/objects/messages", Groups(2), refused_messages);
    cases.add_program("refuse/objects/lossy", AtLeast(1), lossy_options);
    cases.add_program("refuse/objects/any_bytes", Groups(2), any_bytes);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Report {
    name: String,
    losses: BTreeMap<u64, f64>,
    parent: Option<Box<Report>>,
}

/// Each rank's has another length.
fn report(rank: usize) -> Report {
    let losses = (0..rank as u64 * 9).map(|step| (u64::MAX - step, 0.1 * step as f64)).collect();
    let parent = rank.checked_sub(1).filter(|_| rank < 4).map(|rank| report(rank).into());
    Report { name: format!("rank {rank} é"), losses, parent }
}

/// Refuses to be serialized if it is true.
#[derive(Debug, Deserialize)]
struct Secret(bool);

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        match self.0 {
            true => Err(serde::ser::Error::custom("it is a secret")),
            false => serializer.serialize_bool(false),
        }
    }
}

fn collectives(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (own, all, root) = (report(rank), Vec::from_iter((0..ranks).map(report)), ranks / 2);
    cx.expect_eq(comm.broadcast_object(Some(&own), root)?, report(root));
    cx.expect_eq(comm.gather_object(&own, root)?, (rank == root).then(|| all.clone()));
    cx.expect_eq(comm.scatter_object(if rank == root { &all } else { &[] }, root)?, own.clone());
    cx.expect_eq(comm.all_gather_object(&own)?, all);
    Ok(())
}

/// The long object is eager on some paths, and not on others.
fn messages(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let long = "0123456789é".repeat(90_000);
    if rank == 0 {
        comm.send_object(&long, 1)?;
        comm.send_object(&report(3), 1)?;
        comm.send_object(&report(2), 0)?;
        cx.expect_eq(comm.recv_object(0)?, report(2));
    } else {
        cx.expect_eq(comm.recv_object::<String>(0)? == long, true);
        cx.expect_eq(comm.recv_object(0)?, report(3));
    }
    Ok(())
}

/// The four collectives, each with `object` from every rank and with `root` where it has one.
fn each<T>(comm: &impl comm_api::Objects, objects: &[T], root: usize) -> [Result<()>; 4]
where
    T: Serialize + serde::de::DeserializeOwned,
{
    [
        comm.broadcast_object(objects.first(), root).map(drop),
        comm.scatter_object(objects, root).map(drop),
        comm.gather_object(&objects[0], 0).map(drop),
        comm.all_gather_object(&objects[0]).map(drop),
    ]
}

fn refused_collectives(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let last = ranks - 1;
    let kind = |culprit| if rank == culprit { InvalidArgument } else { Mismatch };
    let secrets: Vec<_> = (0..ranks).map(|_| Secret(rank == last)).collect();
    for result in each(&comm, &secrets, last) {
        cx.expect_error(result, kind(last), &["it is a secret"]);
    }
    // The last rank's are over its own limit, and then only over that of rank 0.
    let texts = vec!["x".repeat(if rank == last { 100 } else { 1 }); ranks];
    for culprit in [last, 0] {
        let limited = comm.with_object_limit(if rank == culprit { 50 } else { 500 });
        for result in each(&limited, &texts, last) {
            cx.expect_error(result, kind(culprit), &["over the limit of 50 bytes"]);
        }
    }
    cx.expect_error(comm.broadcast_object::<u8>(None, 0), kind(0), &["None"]);
    cx.expect_error(comm.scatter_object(&[1u8], 0), kind(0), &[format!("1 objects for {ranks}")]);
    cx.expect_error(comm.gather_object(&1u8, ranks), InvalidArgument, &[format!("root {ranks}")]);
    cx.expect_error(comm.gather_object(&1u8, rank), Mismatch, &["root"]);
    match rank {
        0 => cx.expect_eq(comm.broadcast_object(Some(&7u8), 0)?, 7),
        _ => cx.expect_error(
            comm.broadcast_object::<String>(None, 0),
            Mismatch,
            &["rank 0", "String"],
        ),
    }
    cx.expect_usable()
}

fn refused_messages(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let limited = comm.with_object_limit(50);
    if rank == 0 {
        cx.expect_error(comm.send_object(&Secret(true), 1), InvalidArgument, &["a secret"]);
        cx.expect_error(limited.send_object(&"x".repeat(50), 1), InvalidArgument, &["limit of 50"]);
        comm.send_object(&"x".repeat(1 << 20), 1)?;
        comm.send_object(&7u8, 1)?;
        comm.send(&[1u8; 9], 1)?;
        return comm.send_object("in step", 1);
    }
    cx.expect_error(limited.recv_object::<Secret>(0), Mismatch, &["rank 0", "a secret"]);
    cx.expect_error(comm.recv_object::<String>(0), Mismatch, &["rank 0", "limit of 50"]);
    cx.expect_error(limited.recv_object::<String>(0), InvalidArgument, &["1048581", "limit of 50"]);
    cx.expect_error(comm.recv_object::<Report>(0), Mismatch, &["rank 0", "Report"]);
    cx.expect_error(comm.recv_object::<u8>(0), Mismatch, &["9 u8", "not an object"]);
    cx.expect_eq(comm.recv_tensor(0)?.into_vec::<u8>()?, vec![1; 9]);
    cx.expect_eq(comm.recv_object::<String>(0)?.as_str(), "in step");
    Ok(())
}

/// CBOR would write each of the refused ones as it writes `None`.
fn lossy_options(cx: &mut Context) -> Result<()> {
    let (comm, _, ranks) = cx.parts();
    let words = ["would arrive as `None`"];
    cx.expect_error(comm.all_gather_object(&Some(None::<u8>)), InvalidArgument, &words);
    cx.expect_error(comm.all_gather_object(&vec![(1, Some(()))]), InvalidArgument, &words);
    let whole = (Some(Some(1u8)), None::<Option<u8>>, Some(vec![None::<u8>]));
    cx.expect_eq(comm.all_gather_object(&whole)?, vec![whole; ranks]);
    Ok(())
}

/// Rank 0 writes the messages and the header itself.
fn any_bytes(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let noise = (0..8).map(|seed| (0..=5 * seed).map(|at| mix(seed << 8 | at) as u8).collect());
    // A report whose parent is a report, and so on.
    let nested: Vec<u8> = b"\xa1\x66parent".repeat(500);
    for (index, bytes) in noise.chain([nested]).enumerate() {
        if rank == 0 {
            let is_refusal = u8::from(index % 4 == 3);
            let message = Vec::from_iter(bytes.into_iter().chain([is_refusal]).map(|byte| [byte]));
            comm.send(&message, 1)?;
        } else {
            let word = if index == 8 { "nested more than 128" } else { "rank 0" };
            cx.expect_error(comm.recv_object::<Report>(0), Mismatch, &[word]);
        }
    }
    let words = ["over the limit of 268435456 bytes"];
    if rank == 0 {
        comm.broadcast(&mut [u64::MAX.to_le_bytes()], 0)?;
        cx.expect_error(comm.broadcast(&mut [0u8; 0], 0), Mismatch, &words);
    } else {
        cx.expect_error(comm.broadcast_object::<Report>(None, 0), InvalidArgument, &words);
    }
    cx.expect_usable()
}
