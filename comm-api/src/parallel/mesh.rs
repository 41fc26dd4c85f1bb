//! Ranks laid out on a grid of named axes.

use std::ops::Range;

use super::{even_part, invalid};
use crate::compose::refuse;
use crate::{
    AnyCommunicator, BufferMut, Communicator, Error, ErrorKind, Metrics, ReduceOp, Result,
};

const MOST_BALANCED_AXES: usize = 64;
const MOST_BALANCED_RANKS: u64 = 1 << 32;

/// The ranks of a communicator as a grid, with a communicator along each [`Axis`].
///
/// ```
/// # use comm_api::{parallel::Mesh, prelude::*};
/// comm_api::launch(8, |world| {
///     let mesh = Mesh::megatron(&world, 2, 2, 2)?;
///     let (dp, pp, tp) = (mesh.axis("dp")?, mesh.axis("pp")?, mesh.axis("tp")?);
///     if world.rank() == 5 {
///         assert_eq!(tp.comm().world_ranks(), [4, 5]);
///         assert_eq!(dp.comm().world_ranks(), [5, 7]);
///         assert_eq!(pp.comm().world_ranks(), [1, 5]);
///         assert_eq!(pp.share(24), 12..24); // this stage's layers
///     }
///     tp.comm().all_reduce(&mut [1.0f32; 4], ReduceOp::Sum)
/// })?;
/// # comm_api::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Mesh {
    axes: Vec<Axis>,
}

/// One line of a [`Mesh`]: this rank, and those that differ from it only along this axis.
#[derive(Clone, Debug)]
pub struct Axis {
    name: String,
    comm: AnyCommunicator,
}

impl Mesh {
    /// Lays `world` out in row-major order: consecutive ranks are neighbours along the last of
    /// `axes`, so put the axis with the most traffic last. Every rank must pass the same axes,
    /// whose sizes must multiply to `world.size()`.
    ///
    /// ```
    /// # use comm_api::{parallel::Mesh, prelude::*};
    /// comm_api::launch(6, |world| {
    ///     let mesh = Mesh::new(&world, &[("replica", 2), ("shard", 3)])?;
    ///     assert_eq!(mesh.axis("shard")?.index(), world.rank() % 3);
    ///     comm_api::Result::Ok(())
    /// })?;
    /// # comm_api::Result::Ok(())
    /// ```
    #[doc(alias = "init_device_mesh")]
    pub fn new(world: &impl Communicator, axes: &[(&str, usize)]) -> Result<Self> {
        let text: Vec<_> = axes.iter().map(|(name, size)| format!("{name}={size}")).collect();
        let text = text.join(" x ");
        // Ranks compare the labels of their calls, so this makes them compare their axes too.
        let world = world.to_any().labeled(&format!("mesh {text}"));
        check_axes(axes, &text, world.size())
            .map_err(|error| refuse(&world, "Mesh::new", error))?;

        // Split the world once for each axis. `stride` is the difference between the ranks of two
        // neighbours along that axis.
        let mut stride = world.size();
        let mut lines = Vec::new();
        for &(name, size) in axes {
            stride /= size;
            let index = world.rank() / stride % size;
            let first_in_line = world.rank() - index * stride;
            // All ranks of a line compute the same `first_in_line`, so it serves as the colour that
            // puts them in one group.
            let Some(comm) = world.split(Some(first_in_line), index)? else {
                return Err(Error::new(ErrorKind::Backend, "the backend made no group"));
            };
            lines.push(Axis { name: name.to_owned(), comm });
        }
        Ok(Self { axes: lines })
    }

    /// Returns sizes for this many `axes` that multiply to `ranks`, and are as even as they can be.
    /// The sizes are in descending order, and the largest is as small as possible. Fails if no such
    /// sizes exist, or for over 64 axes or 2^32 ranks.
    ///
    /// ```
    /// # use comm_api::parallel::Mesh;
    /// assert_eq!(Mesh::balanced_sizes(72, 2)?, [9, 8]);
    /// assert_eq!(Mesh::balanced_sizes(14, 3)?, [7, 2, 1]);
    /// # comm_api::Result::Ok(())
    /// ```
    #[doc(alias = "MPI_Dims_create")]
    pub fn balanced_sizes(ranks: usize, axes: usize) -> Result<Vec<usize>> {
        if axes > MOST_BALANCED_AXES || ranks as u64 > MOST_BALANCED_RANKS {
            return Err(invalid(format!(
                "{ranks} ranks on {axes} axes are over the limit of {MOST_BALANCED_RANKS} ranks on \
                 {MOST_BALANCED_AXES} axes"
            )));
        }
        most_even_factors(ranks, axes, &divisors(ranks))
            .ok_or_else(|| invalid(format!("no mesh of {axes} axes has {ranks} ranks")))
    }

    /// The rank at these `coordinates`, which are an index for each axis in the order given to
    /// [`new`](Self::new). It is a rank of the communicator that the mesh was made from.
    ///
    /// ```
    /// # use comm_api::{parallel::Mesh, prelude::*};
    /// comm_api::launch(6, |world| {
    ///     let mesh = Mesh::new(&world, &[("row", 2), ("column", 3)])?;
    ///     assert_eq!(mesh.rank_at(&[1, 2])?, 5);
    ///     assert!(mesh.rank_at(&[2, 0]).is_err());
    ///     comm_api::Result::Ok(())
    /// })?;
    /// # comm_api::Result::Ok(())
    /// ```
    #[doc(alias = "MPI_Cart_rank")]
    pub fn rank_at(&self, coordinates: &[usize]) -> Result<usize> {
        if coordinates.len() != self.axes.len() {
            let axes = self.axes.len();
            return Err(invalid(format!(
                "the mesh has {axes} axes, but the coordinates are {coordinates:?}"
            )));
        }
        let mut rank = 0;
        for (axis, &index) in self.axes.iter().zip(coordinates) {
            let size = axis.size();
            if index >= size {
                let name = &axis.name;
                return Err(invalid(format!(
                    "index {index} is out of range: the axis {name:?} has size {size}"
                )));
            }
            rank = rank * size + index;
        }
        Ok(rank)
    }

    /// The index of `rank` along each axis. This is the inverse of [`rank_at`](Self::rank_at).
    ///
    /// ```
    /// # use comm_api::{parallel::Mesh, prelude::*};
    /// comm_api::launch(6, |world| {
    ///     let mesh = Mesh::new(&world, &[("row", 2), ("column", 3)])?;
    ///     assert_eq!(mesh.coordinates_of(4)?, [1, 1]);
    ///     comm_api::Result::Ok(())
    /// })?;
    /// # comm_api::Result::Ok(())
    /// ```
    #[doc(alias = "MPI_Cart_coords")]
    pub fn coordinates_of(&self, rank: usize) -> Result<Vec<usize>> {
        let ranks: usize = self.axes.iter().map(Axis::size).product();
        if rank >= ranks {
            return Err(invalid(format!(
                "rank {rank} is out of range: the mesh has {ranks} ranks"
            )));
        }
        let mut stride = ranks;
        let mut coordinates = Vec::new();
        for axis in &self.axes {
            stride /= axis.size();
            coordinates.push(rank / stride % axis.size());
        }
        Ok(coordinates)
    }

    /// The axes `"dp"`, `"pp"` and `"tp"`, in Megatron's rank order: the tensor index varies
    /// fastest, then the data index, then the pipeline stage.
    pub fn megatron(world: &impl Communicator, dp: usize, pp: usize, tp: usize) -> Result<Self> {
        Self::new(world, &[("pp", pp), ("dp", dp), ("tp", tp)])
    }

    /// The axis called `name`.
    pub fn axis(&self, name: &str) -> Result<&Axis> {
        self.axes.iter().find(|axis| axis.name == name).ok_or_else(|| {
            let names: Vec<_> = self.axes.iter().map(|axis| &axis.name).collect();
            invalid(format!("the mesh has no axis {name:?}, only {names:?}"))
        })
    }

    /// Reduces `data` over the ranks that differ only along the axes called `along`, as for a loss
    /// or a count of tokens. There is one all-reduce for each axis, so an `Avg` rounds once for
    /// each axis. The ranks must all name the same axes. If a rank leaves an axis out, the other
    /// ranks along that axis keep waiting.
    ///
    /// ```
    /// # use comm_api::{parallel::Mesh, prelude::*};
    /// comm_api::launch(8, |world| {
    ///     let mut tokens = 100u64; // the ranks of a tensor group have counted the same ones
    ///     Mesh::megatron(&world, 2, 2, 2)?.all_reduce(&mut tokens, ReduceOp::Sum, &["dp", "pp"])?;
    ///     Ok(assert_eq!(tokens, 400))
    /// })?;
    /// # comm_api::Result::Ok(())
    /// ```
    pub fn all_reduce(
        &self,
        data: &mut (impl BufferMut + ?Sized),
        op: ReduceOp,
        along: &[&str],
    ) -> Result<()> {
        // An unknown name counts as a failure from the start.
        let mut failure = along.iter().find_map(|name| self.axis(name).err());
        for axis in self.axes_among(along) {
            if let Some(error) = &failure {
                // After a failure, still call `refuse` on each remaining axis, which fails that
                // axis's all-reduce on all its ranks. The other ranks along that axis would
                // otherwise wait for this rank.
                _ = refuse(&axis.comm, "Mesh::all_reduce", error.clone());
            } else if let Err(error) = axis.comm.all_reduce(data, op) {
                failure = Some(error);
            }
        }
        match failure {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// The axes that are in `names`, in the mesh's own order.
    fn axes_among(&self, names: &[&str]) -> impl Iterator<Item = &Axis> {
        self.axes.iter().filter(move |axis| names.contains(&axis.name.as_str()))
    }

    /// This rank's [`metrics`](Communicator::metrics), summed over all the axes' communicators.
    pub fn metrics(&self) -> Metrics {
        self.axes.iter().map(|axis| axis.comm.metrics()).sum()
    }

    /// A seed made from `base`. Two ranks get different seeds if they differ along any of the axes
    /// `distinct_along`, and else the same. Other lists of axes give unrelated seeds.
    ///
    /// ```
    /// # use comm_api::{parallel::Mesh, prelude::*};
    /// // The ranks of a tensor group must draw the same batch, and replicas different ones.
    /// let seeds = comm_api::launch(4, |world| Mesh::megatron(&world, 2, 1, 2)?.seed(7, &["dp"]))?;
    /// assert_eq!((seeds[0], seeds[2]), (seeds[1], seeds[3]));
    /// assert_ne!(seeds[0], seeds[2]);
    /// # comm_api::Result::Ok(())
    /// ```
    pub fn seed(&self, base: u64, distinct_along: &[&str]) -> Result<u64> {
        // Fail if a name is not an axis of this mesh.
        for name in distinct_along {
            self.axis(name)?;
        }
        // `stream` is a hash of `base` and the chosen axes' names. `place` is this rank's row-major
        // index in the grid of those axes.
        let mut stream = mix(base, 0);
        let mut place = 0;
        for axis in self.axes_among(distinct_along) {
            // This 0 separates one name from the next.
            stream = mix(stream, 0);
            for byte in axis.name.bytes() {
                stream = mix(stream, byte.into());
            }
            place = place * axis.size() + axis.index();
        }
        // For a fixed `stream`, `mix` is one-to-one, so different places never share a seed.
        Ok(mix(stream, place as u64))
    }
}

/// The divisors of `number`, from the least. 0 has none.
fn divisors(number: usize) -> Vec<usize> {
    let mut divisors = Vec::new();
    for small in (1..=number.isqrt()).filter(|&small| number.is_multiple_of(small)) {
        divisors.extend([small, number / small]);
    }
    divisors.sort_unstable();
    divisors.dedup();
    divisors
}

/// Returns `count` factors that multiply to `product`, largest first. Each is one of `candidates`,
/// which must be in ascending order. The first factor is as small as it can be, then the second,
/// and so on.
fn most_even_factors(product: usize, count: usize, candidates: &[usize]) -> Option<Vec<usize>> {
    if count == 0 {
        return if product == 1 { Some(Vec::new()) } else { None };
    }
    // Try each candidate as the largest factor, smallest first, and recurse for the other factors.
    for (position, &largest) in candidates.iter().enumerate() {
        // No other factor may exceed `largest`, so the product is at most `largest ^ count`.
        let can_reach_product = largest.saturating_pow(count as u32) >= product;
        if !can_reach_product || !product.is_multiple_of(largest) {
            continue;
        }
        let no_larger = &candidates[..=position];
        if let Some(rest) = most_even_factors(product / largest, count - 1, no_larger) {
            return Some([vec![largest], rest].concat());
        }
    }
    None
}

/// Mixes `word` into `seed`, with SplitMix64's finaliser. The output must never change, because
/// users rely on `Mesh::seed` to reproduce their runs.
fn mix(seed: u64, word: u64) -> u64 {
    let x = (seed ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Checks that the axes have distinct names, and that their sizes multiply to `ranks`. `text`
/// describes the axes in an error.
fn check_axes(axes: &[(&str, usize)], text: &str, ranks: usize) -> Result<()> {
    for (at, (name, _)) in axes.iter().enumerate() {
        if axes[..at].iter().any(|(earlier, _)| earlier == name) {
            return Err(invalid(format!("the mesh [{text}] has two axes called {name:?}")));
        }
    }
    let product = axes.iter().try_fold(1usize, |product, &(_, size)| product.checked_mul(size));
    let needed = match product {
        Some(product) if product == ranks => return Ok(()),
        Some(product) => product.to_string(),
        None => format!("over {}", usize::MAX),
    };
    Err(invalid(format!("the mesh [{text}] needs {needed} ranks, but there are {ranks}")))
}

impl Axis {
    /// The communicator of the ranks along this axis, in which a rank is its
    /// [`index`](Self::index).
    pub fn comm(&self) -> &AnyCommunicator {
        &self.comm
    }

    /// This rank's place along the axis.
    pub fn index(&self) -> usize {
        self.comm.rank()
    }

    /// The number of ranks along the axis.
    pub fn size(&self) -> usize {
        self.comm.size()
    }

    /// Whether this rank is the first stage.
    pub fn is_first(&self) -> bool {
        self.previous().is_none()
    }

    /// Whether this rank is the last stage.
    pub fn is_last(&self) -> bool {
        self.next().is_none()
    }

    /// The stage before this one, as a rank of [`comm`](Self::comm).
    pub fn previous(&self) -> Option<usize> {
        self.index().checked_sub(1)
    }

    /// The stage after this one, as a rank of [`comm`](Self::comm).
    pub fn next(&self) -> Option<usize> {
        let next = self.index() + 1;
        if next < self.size() { Some(next) } else { None }
    }

    /// The rank of [`comm`](Self::comm) that is `offset` places on, where the axis wraps around:
    /// for ring attention, interleaved pipelines and periodic grids.
    ///
    /// ```
    /// # use comm_api::{parallel::Mesh, prelude::*};
    /// let from_the_left = comm_api::launch(3, |world| {
    ///     let mesh = Mesh::new(&world, &[("ring", 3)])?;
    ///     let (ring, mut block) = (mesh.axis("ring")?, world.rank());
    ///     ring.comm().send_recv_in_place(&mut block, ring.neighbor(-1), ring.neighbor(1))?;
    ///     Ok(block)
    /// })?;
    /// assert_eq!(from_the_left, [2, 0, 1]);
    /// # comm_api::Result::Ok(())
    /// ```
    #[doc(alias("MPI_Cart_shift", "neighbour"))]
    pub fn neighbor(&self, offset: isize) -> usize {
        let steps_forward = offset.rem_euclid(self.size().cast_signed()).cast_unsigned();
        (self.index() + steps_forward) % self.size()
    }

    /// This rank's even share of `total` layers, rows or columns. If there is a remainder, the
    /// first ranks get one more each.
    ///
    /// ```
    /// # use comm_api::{parallel::Mesh, prelude::*};
    /// let layers = comm_api::launch(3, |world| {
    ///     comm_api::Result::Ok(Mesh::new(&world, &[("pp", 3)])?.axis("pp")?.share(8))
    /// })?;
    /// assert_eq!(layers, [0..3, 3..6, 6..8]);
    /// # comm_api::Result::Ok(())
    /// ```
    pub fn share(&self, total: usize) -> Range<usize> {
        even_part(total, self.size(), self.index())
    }
}
