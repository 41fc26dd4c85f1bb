//! A call in the user's terms: what the ranks must agree on, and what errors and traces name.

use std::fmt;
use std::sync::Arc;

use crate::backend::Fingerprint;
use crate::base::{DType, ElementType, ReduceOp, hash_bytes, hash_words, mix};
use crate::buffer::Layout;

macro_rules! operations {
    ($($variant:ident $name:literal,)*) => {
        /// What the user called. Methods that can match each other on different ranks share one
        /// operation, as the blocking and nonblocking forms of a collective do.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub(crate) enum Operation {
            #[default]
            $($variant,)*
        }

        impl Operation {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

operations! {
    Barrier "barrier",
    AllReduce "all_reduce",
    Reduce "reduce",
    Broadcast "broadcast",
    AllGather "all_gather_base",
    ReduceScatter "reduce_scatter_base",
    Gather "gather",
    Scatter "scatter",
    AllToAll "all_to_all",
    BroadcastTensor "broadcast_tensor",
    BroadcastVec "broadcast_vec",
    AllGatherCat "all_gather_cat",
    ReduceScatterSplit "reduce_scatter_split",
    AllToAllSplit "all_to_all_split",
    GatherCat "gather_cat",
    ScatterSplit "scatter_split",
    Scan "scan",
    ExclusiveScan "exclusive_scan",
    Coalesce "coalesce",
    Split "split",
    Duplicate "duplicate",
    Send "send",
    Recv "recv",
    RecvTensor "recv_tensor",
    SendRecv "send_recv",
    Exchange "exchange",
    Probe "probe",
    Group "group",
    Synchronize "synchronize",
}

impl Operation {
    #[inline]
    pub fn intent(self) -> Intent {
        Intent { operation: self, ..Intent::default() }
    }

    /// Whether every rank of the communicator takes part.
    pub fn is_collective(self) -> bool {
        use Operation::*;
        !matches!(
            self,
            Send | Recv | RecvTensor | SendRecv | Exchange | Probe | Group | Synchronize
        )
    }
}

/// A user's name for some calls, hashed once.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub text: Arc<str>,
    pub hash: u64,
}

impl Label {
    pub fn new(text: &str) -> Option<Self> {
        if text.is_empty() {
            return None;
        }
        Some(Self { text: text.into(), hash: hash_bytes(text.as_bytes()) })
    }
}

/// Which operation the user called, and those of its arguments that are not buffers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Intent {
    pub operation: Operation,
    pub op: Option<ReduceOp>,
    pub root: Option<usize>,
    pub src: Option<usize>,
    pub dst: Option<usize>,
    pub tag: u32,
    /// True for a nonblocking (`start_*`) send or receive. The rank may be doing other work while
    /// such a call runs.
    pub is_started: bool,
}

impl Intent {
    #[inline]
    pub fn op(self, op: ReduceOp) -> Self {
        Self { op: Some(op), ..self }
    }

    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root: Some(root), ..self }
    }
}

/// Shows a call as `all_reduce "grad/w1"` or `recv from rank 4`.
pub(crate) struct Subject<'a>(pub &'a Intent, pub Option<&'a Label>);

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(intent, label) = *self;
        f.write_str(intent.operation.name())?;
        if let Some(label) = label {
            write!(f, " {:?}", label.text)?;
        }
        if let Some(src) = intent.src {
            write!(f, " from rank {src}")?;
        } else if matches!(intent.operation, Operation::Recv | Operation::RecvTensor) {
            f.write_str(" from any rank")?;
        }
        if let Some(dst) = intent.dst {
            write!(f, " to rank {dst}")?;
        }
        if intent.tag != 0 {
            write!(f, " with tag {}", intent.tag)?;
        }
        Ok(())
    }
}

/// What the ranks must agree on about their buffers, in one round of a collective. The round also
/// compares the [`Intent`] and the label.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Signature<'a> {
    pub dtype: Option<ElementType>,
    pub count: Option<usize>,
    pub shape: Option<&'a [usize]>,
    /// The dimension along which ranks may differ. `shape` has 0 there.
    pub dim: Option<usize>,
    pub sizes: Option<&'a [usize]>,
    /// Tells apart the rounds of an operation that has several.
    pub step: u8,
}

impl<'a> Signature<'a> {
    #[inline]
    pub fn of(layout: &'a Layout<'_>) -> Self {
        let shape = layout.shape.as_deref();
        Self { dtype: Some(layout.dtype), count: Some(layout.count), shape, ..Self::default() }
    }

    /// The dtype and the count, if the signature has both.
    #[inline(always)]
    pub fn elements(&self) -> Option<(ElementType, usize)> {
        Some((self.dtype?, self.count?))
    }

    /// Hashes everything about a call that the ranks must agree on.
    #[inline(always)]
    pub fn fingerprint(&self, intent: &Intent, label: Option<&Label>) -> Fingerprint {
        // The small arguments are packed into one word, starting at these bits. The operation
        // starts at bit 0. Roots and dimensions have been checked, so they fit their fields.
        const OP_SHIFT: u32 = 6;
        const DTYPE_SHIFT: u32 = 11;
        const DIM_SHIFT: u32 = 16;
        const STEP_SHIFT: u32 = 24;
        const ROOT_SHIFT: u32 = 32;
        // An optional argument is stored as its value plus 1, or as 0 if it is absent.
        let field = |value: Option<usize>| value.map_or(0, |value| value as u64 + 1);
        let small = intent.operation as u64
            | field(intent.op.map(|op| op as usize)) << OP_SHIFT
            | field(self.dtype.map(|dtype| dtype.dtype() as usize)) << DTYPE_SHIFT
            | field(self.dim) << DIM_SHIFT
            | u64::from(self.step) << STEP_SHIFT
            | field(intent.root) << ROOT_SHIFT;

        let label_hash = label.map_or(0, |label| label.hash);
        let mut call = mix(mix(label_hash, small), field(self.count));
        // All structs have the same `DType`, so only their sizes tell them apart.
        if let Some(dtype) = self.dtype
            && dtype == DType::Struct
        {
            call = mix(call, dtype.size() as u64);
        }
        if let Some(sizes) = self.sizes {
            call = mix(call, hash_words(sizes));
        }
        // A shape's hash is raised to at least 1, because 0 stands for a buffer with no shape.
        let shape = self.shape.map_or(0, |shape| (hash_words(shape) as u32).max(1));
        Fingerprint { call, shape }
    }
}
