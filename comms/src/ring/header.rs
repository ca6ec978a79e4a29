//! The summary of a call that travels ahead of its data, so that peers can compare calls.

use std::fmt;

use crate::{ElementType, Error, ReduceOp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    AllReduce(ReduceOp),
    AllGather,
    ReduceScatter(ReduceOp),
    Broadcast { root: usize },
    Send { to: usize },
    Receive { from: usize },
    Exchange,
    Barrier,
    Split,
}

impl Kind {
    /// Whether every member of the group makes it.
    pub fn is_collective(self) -> bool {
        !matches!(self, Self::Send { .. } | Self::Receive { .. })
    }
}

/// The types and counts of a call's arrays, in a fixed size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    buffers: u64,
    elements: u64,
    /// A bit for each of [`ELEMENTS`] that occurs.
    types: u64,
    digest: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// The count of the group's earlier calls, other than sends and receives.
    pub sequence: u64,
    pub kind: Kind,
    pub shape: Shape,
}

const ELEMENTS: [(ElementType, &str); 3] =
    [(ElementType::F32, "f32"), (ElementType::BF16, "bf16"), (ElementType::U32, "u32")];
const OPS: [ReduceOp; 4] = [ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Max, ReduceOp::Min];

impl Shape {
    pub fn add_buffer(&mut self, element: ElementType, counts: &[usize]) {
        self.buffers += 1;
        self.types |= 1 << element as u64;
        self.elements =
            counts.iter().fold(self.elements, |sum, &count| sum.wrapping_add(count as u64));
        self.digest = mix(self.digest, element as u64);
        self.add_list(counts);
    }

    pub fn add_list(&mut self, values: &[usize]) {
        let start = mix(self.digest, values.len() as u64);
        self.digest = values.iter().fold(start, |digest, &value| mix(digest, value as u64));
    }
}

/// Folds `value` into `digest`. The standard hashers may differ between builds, and this may not.
pub(crate) fn mix(digest: u64, value: u64) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
    let scramble = |bits: u64| (bits ^ (bits >> 32)).wrapping_mul(GOLDEN_RATIO);
    scramble(scramble(digest.wrapping_add(GOLDEN_RATIO)) ^ value)
}

impl Header {
    pub const LEN: usize = 56;

    pub fn encode(&self) -> [u8; Self::LEN] {
        bytemuck::cast(self.to_words().map(u64::to_le))
    }

    pub fn decode(bytes: [u8; Self::LEN]) -> Option<Self> {
        Self::from_words(bytemuck::cast::<_, [u64; 7]>(bytes).map(u64::from_le))
    }

    pub fn to_words(self) -> [u64; 7] {
        let (kind, argument) = match self.kind {
            Kind::AllReduce(op) => (0, op as usize),
            Kind::AllGather => (1, 0),
            Kind::ReduceScatter(op) => (2, op as usize),
            Kind::Broadcast { root } => (3, root),
            Kind::Send { to } => (4, to),
            Kind::Receive { from } => (5, from),
            Kind::Exchange => (6, 0),
            Kind::Barrier => (7, 0),
            Kind::Split => (8, 0),
        };
        let Shape { buffers, elements, types, digest } = self.shape;
        [self.sequence, kind, argument as u64, buffers, elements, types, digest]
    }

    pub fn from_words(words: [u64; 7]) -> Option<Self> {
        let [sequence, kind, argument, buffers, elements, types, digest] = words;
        let argument = usize::try_from(argument).ok()?;
        let op = OPS.into_iter().find(|&op| op as usize == argument);
        let kind = match kind {
            0 => Kind::AllReduce(op?),
            1 => Kind::AllGather,
            2 => Kind::ReduceScatter(op?),
            3 => Kind::Broadcast { root: argument },
            4 => Kind::Send { to: argument },
            5 => Kind::Receive { from: argument },
            6 => Kind::Exchange,
            7 => Kind::Barrier,
            8 => Kind::Split,
            _ => return None,
        };
        Some(Self { sequence, kind, shape: Shape { buffers, elements, types, digest } })
    }

    /// Whether the rank that this call reads from may have made the call `theirs`.
    pub fn accepts(&self, theirs: &Self) -> bool {
        self.pairs_with(theirs) && (self.sequence, self.shape) == (theirs.sequence, theirs.shape)
    }

    fn pairs_with(&self, other: &Self) -> bool {
        match (self.kind, other.kind) {
            (Kind::Receive { .. }, Kind::Send { .. })
            | (Kind::Send { .. }, Kind::Receive { .. }) => true,
            (Kind::Receive { .. }, _) => false,
            (ours, theirs) => ours == theirs,
        }
    }

    /// The error for two calls that do not fit, each with the world rank that made it.
    pub fn mismatch(mut calls: [(usize, Self); 2]) -> Error {
        calls.sort_by_key(|call| call.0);
        let [(first_rank, first), (second_rank, second)] = calls;
        let totals = |call: Self| (call.sequence, Shape { digest: 0, ..call.shape });
        let unseen = match first.kind {
            _ if !first.pairs_with(&second) || totals(first) != totals(second) => "",
            Kind::Split => ", with different lists of ranks",
            _ => ", divided differently among the buffers or the ranks",
        };
        Error::Mismatch(format!(
            "ranks made different calls: rank {first_rank} called {first}, and rank {second_rank} \
             called {second}{unseen}"
        ))
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.kind {
            Kind::AllReduce(op) => write!(f, "all_reduce({op:?})"),
            Kind::AllGather => write!(f, "all_gather"),
            Kind::ReduceScatter(op) => write!(f, "reduce_scatter({op:?})"),
            Kind::Broadcast { root } => write!(f, "broadcast(root {root})"),
            Kind::Send { to } => write!(f, "send(to {to})"),
            Kind::Receive { from } => write!(f, "receive(from {from})"),
            Kind::Exchange => write!(f, "exchange"),
            Kind::Barrier => write!(f, "barrier"),
            Kind::Split => write!(f, "split"),
        }?;
        let Shape { buffers, elements, types, .. } = self.shape;
        if buffers > 0 {
            let present =
                ELEMENTS.iter().filter(|(element, _)| types & (1 << *element as u64) != 0);
            let names: Vec<_> = present.map(|(_, name)| *name).collect();
            let plural = if buffers == 1 { "" } else { "s" };
            write!(f, " on {elements} {} in {buffers} buffer{plural}", names.join(" and "))?;
        }
        match self.kind {
            Kind::Send { .. } | Kind::Receive { .. } => write!(f, " before")?,
            _ => write!(f, " as")?,
        }
        write!(f, " the group's collective {}", self.sequence.saturating_add(1))
    }
}
