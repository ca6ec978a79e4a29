//! What a plan says of a layer or a parameter.

/// How the ranks of a tensor-parallel axis hold an activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// Each holds all of it.
    Replicate,
    /// Each holds a piece of this dimension. A negative one counts from the last.
    Shard(isize),
    /// Each holds a term, and the activation is their sum.
    Partial,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    ColumnWise,
    RowWise,
    Pairwise,
    SequenceParallel(isize),
    OnShards,
    Shard(usize),
}

/// One way to spread a layer, or a parameter, over a tensor-parallel axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Style {
    pub(super) kind: Kind,
    pub(super) input: Option<Layout>,
    pub(super) output: Option<Layout>,
    pub(super) block: usize,
}

impl Style {
    fn new(kind: Kind) -> Self {
        Self { kind, input: None, output: None, block: 1 }
    }

    /// Cuts the outputs of a `Linear` (dimension 0 of its weight and bias) or the width of an
    /// `Embedding`. By default the input is replicated, and the output sharded on its last dimension.
    ///
    /// Sibling layers that get the same input prepare it once, and reduce its gradient once.
    pub fn column_wise() -> Self {
        Self::new(Kind::ColumnWise)
    }

    /// Cuts the inputs of a `Linear` (dimension 1 of its weight; the bias stays whole) or the
    /// vocabulary of an `Embedding`. By default a `Linear`'s input is sharded on its last
    /// dimension, and the output is replicated.
    pub fn row_wise() -> Self {
        Self::new(Kind::RowWise)
    }

    /// Makes the `Linear`s inside a layer column-wise and row-wise in turn, and leaves an odd last
    /// one alone. Its layouts are those before and after each pair, replicated by default.
    pub fn pairwise() -> Self {
        Self::new(Kind::Pairwise)
    }

    /// Runs a layer that treats each position alone, such as a norm or dropout, on a shard of
    /// dimension `dim`. Its parameters stay whole. By default the input and output are so sharded.
    pub fn sequence_parallel(dim: isize) -> Self {
        Self::new(Kind::SequenceParallel(dim))
    }

    /// For a layer or parameter that stays whole but meets sharded activations, as between a
    /// column-wise and a row-wise layer. Its gradient is summed over the axis.
    pub fn on_shards() -> Self {
        Self::new(Kind::OnShards)
    }

    /// Cuts dimension `dim` of one parameter, of which its module then reads this rank's piece.
    ///
    /// The weight of a `Linear` or `Embedding` makes its layer column-wise or row-wise, except
    /// that a bias stays whole.
    pub fn shard(dim: usize) -> Self {
        Self::new(Kind::Shard(dim))
    }

    /// Says how the caller's input is laid out.
    #[must_use]
    pub fn input(self, layout: Layout) -> Self {
        Self { input: Some(layout), ..self }
    }

    /// Says how the caller wants the output laid out.
    #[must_use]
    pub fn output(self, layout: Layout) -> Self {
        Self { output: Some(layout), ..self }
    }

    /// Cuts only at multiples of `size`, such as between whole heads.
    #[must_use]
    pub fn in_blocks_of(self, size: usize) -> Self {
        Self { block: size, ..self }
    }
}
