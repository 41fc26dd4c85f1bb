//! `parallel::Mesh`.

use std::collections::HashSet;

use comm_api::ErrorKind;
use comm_api::parallel::Mesh;
use comm_api::prelude::*;

use crate::on_threads;

#[test]
fn groups_are_in_megatrons_order() {
    on_threads(12, |world| {
        let mesh = Mesh::megatron(&world, 3, 2, 2)?;
        let (dp, pp, tp) = (mesh.axis("dp")?, mesh.axis("pp")?, mesh.axis("tp")?);
        assert_eq!((dp.size(), pp.size(), tp.size()), (3, 2, 2));
        assert_eq!(world.rank(), tp.index() + 2 * dp.index() + 6 * pp.index());
        for (axis, stride) in [(tp, 1), (dp, 2), (pp, 6)] {
            let first = world.rank() - stride * axis.index();
            let expected: Vec<_> =
                (0..axis.size()).map(|at| (first + stride * at) as u64).collect();
            let (found, _) = axis.comm().all_gather_cat(&[world.rank() as u64], 0)?;
            assert_eq!(found.as_slice::<u64>()?, expected);
        }
        Ok(())
    });
}

#[test]
fn balanced_sizes_are_the_most_even() {
    for ranks in 1..=200usize {
        let mut all = Vec::new();
        for a in 1..=ranks {
            for b in (1..=a).filter(|b| ranks.is_multiple_of(a * b) && ranks / (a * b) <= *b) {
                all.push(vec![a, b, ranks / (a * b)]);
            }
        }
        assert_eq!(Mesh::balanced_sizes(ranks, 3).ok(), all.into_iter().min());
    }
    assert!(Mesh::balanced_sizes(1, 0).unwrap().is_empty());
    assert_eq!(Mesh::balanced_sizes(1 << 32, 4).unwrap(), [256; 4]);
    // The first has the most divisors within the limit, and the second a large prime factor.
    assert_eq!(Mesh::balanced_sizes(3_491_888_400, 64).unwrap()[..3], [19, 17, 13]);
    assert_eq!(Mesh::balanced_sizes(720_720 * 5953, 64).unwrap()[..2], [5953, 13]);
    for (ranks, axes) in [(0, 2), (0, 0), (2, 0), (4, 65), (usize::MAX, 2)] {
        let error = Mesh::balanced_sizes(ranks, axes).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn ranks_and_coordinates_convert_both_ways() {
    on_threads(12, |world| {
        let mesh = Mesh::new(&world, &[("x", 2), ("y", 3), ("z", 2)])?;
        let own = [mesh.axis("x")?.index(), mesh.axis("y")?.index(), mesh.axis("z")?.index()];
        assert_eq!(mesh.coordinates_of(world.rank())?, own);
        assert_eq!(mesh.rank_at(&own)?, world.rank());
        assert!(mesh.coordinates_of(12).unwrap_err().to_string().contains("has 12 ranks"));
        assert!(mesh.rank_at(&[0, 3, 0]).unwrap_err().to_string().contains("\"y\" has size 3"));
        assert!(mesh.rank_at(&[0, 0]).unwrap_err().to_string().contains("has 3 axes"));
        Ok(())
    });
}

#[test]
fn stages_know_their_ends_neighbours_and_layers() {
    let stages = on_threads(3, |world| {
        let mesh = Mesh::new(&world, &[("pp", 3), ("tp", 1)])?;
        let (pp, tp) = (mesh.axis("pp")?, mesh.axis("tp")?);
        assert!(tp.is_first() && tp.is_last() && tp.share(usize::MAX) == (0..usize::MAX));
        Ok((pp.is_first(), pp.is_last(), pp.previous(), pp.next(), pp.share(7), pp.share(2)))
    });
    let expected = [
        (true, false, None, Some(1), 0..3, 0..1),
        (false, false, Some(0), Some(2), 3..5, 1..2),
        (false, true, Some(1), None, 5..7, 2..2),
    ];
    assert_eq!(stages, expected);
}

#[test]
fn seeds_differ_along_just_the_axes_asked_for() {
    // Each with the bits of a rank that those axes are.
    const CASES: [(&[&str], usize); 5] =
        [(&[], 0), (&["tp"], 1), (&["dp"], 2), (&["tp", "pp"], 5), (&["dp", "pp", "tp"], 7)];
    let seeds = on_threads(8, |world| {
        let mesh = Mesh::megatron(&world, 2, 2, 2)?;
        assert_eq!(mesh.seed(1, &["tp", "pp"])?, mesh.seed(1, &["pp", "tp", "pp"])?);
        let error = mesh.seed(1, &["ep"]).unwrap_err();
        assert_eq!(error.to_string(), r#"the mesh has no axis "ep", only ["pp", "dp", "tp"]"#);
        Ok([1, 2].map(|base| CASES.map(|(axes, _)| mesh.seed(base, axes).unwrap())))
    });
    for (case, (axes, bits)) in CASES.into_iter().enumerate() {
        for (a, b) in (0..8).flat_map(|a| (0..8).map(move |b| (a, b))) {
            let equal = seeds[a][0][case] == seeds[b][0][case];
            assert_eq!(equal, a & bits == b & bits, "ranks {a} and {b} along {axes:?}");
        }
    }
    // Users reproduce runs from a seed, so its value must not change between releases.
    assert_eq!(seeds[1][0][1], 0xb23a6989b78e9f6d);
    let distinct: HashSet<_> = seeds.iter().flatten().flatten().collect();
    assert_eq!(distinct.len(), 2 * (1 + 2 + 2 + 4 + 8), "bases or lists of axes share a seed");
}

#[test]
fn bad_axes_fail_on_every_rank_with_the_numbers() {
    on_threads(4, |world| {
        for (axes, text) in [
            (&[("dp", 2), ("tp", 3)], "[dp=2 x tp=3] needs 6 ranks, but there are 4"),
            (&[("dp", 0), ("tp", 4)], "needs 0 ranks"),
            (&[("dp", usize::MAX), ("tp", 2)], "needs over"),
            (&[("dp", 2), ("dp", 2)], "two axes called \"dp\""),
        ] {
            let (given, kind) = match world.rank() {
                1 => (axes, ErrorKind::InvalidArgument),
                _ => (&[("dp", 2), ("tp", 2)], ErrorKind::Mismatch),
            };
            let error = Mesh::new(&world, given).unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
        }
        let axes = if world.rank() == 3 { [("dp", 4), ("tp", 1)] } else { [("dp", 2), ("tp", 2)] };
        let error = Mesh::new(&world, &axes).unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[3][..]));
        assert!(error.to_string().contains("rank 3 has \"mesh dp=4 x tp=1\""), "{error}");
        world.barrier()
    });
}

#[test]
fn neighbours_wrap_around_by_any_offset() {
    let found = on_threads(3, |world| {
        let mesh = Mesh::new(&world, &[("ring", 3), ("alone", 1)])?;
        assert_eq!(mesh.axis("alone")?.neighbor(-1), 0);
        let ring = mesh.axis("ring")?;
        Ok([-1, 0, 1, 5, isize::MIN, isize::MAX].map(|offset| ring.neighbor(offset)))
    });
    assert_eq!(found, [[2, 0, 1, 2, 1, 1], [0, 1, 2, 0, 2, 2], [1, 2, 0, 1, 0, 0]]);
}

#[test]
fn values_and_metrics_are_summed_over_axes() {
    on_threads(12, |world| {
        let mesh = Mesh::megatron(&world, 3, 2, 2)?;
        let mut ranks = 1u32 << world.rank();
        mesh.all_reduce(&mut ranks, ReduceOp::Sum, &["dp", "pp", "dp"])?;
        assert_eq!(ranks, 0b0101_0101_0101 << (world.rank() % 2));

        mesh.axis("tp")?.comm().labeled("a").barrier()?;
        let metrics = mesh.metrics();
        let rows: Vec<_> = metrics.iter().map(|it| (it.operation, it.calls, it.bytes)).collect();
        assert_eq!(rows, [("all_reduce", 2, 8), ("barrier", 1, 0)]);
        Ok(())
    });
}

#[test]
fn a_fault_along_one_axis_reaches_the_ranks_of_the_next() {
    on_threads(4, |world| {
        let mesh = Mesh::new(&world, &[("a", 2), ("b", 2)])?;
        let mut values = vec![1u8; if world.rank() == 3 { 2 } else { 1 }];
        let error = mesh.all_reduce(&mut values, ReduceOp::Sum, &["a", "b"]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);

        let along: &[_] = if world.rank() == 0 { &["a", "b", "c"] } else { &["a", "b"] };
        let error = mesh.all_reduce(&mut 1u8, ReduceOp::Sum, along).unwrap_err();
        assert!(error.to_string().contains("no axis \"c\""), "{error}");
        world.barrier()
    });
}
