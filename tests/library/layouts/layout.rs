//! The layouts under test, and a rank's view of one.

use gradmesh::comms::ReduceOp;
use gradmesh::nn::{Layer, Linear, Module};
use gradmesh::parallel::{DataParallel, Ddp, DeviceMesh, Fsdp};
use gradmesh::{Device, Result, Tensor};

use crate::support::on_mesh;

/// Which layers FSDP makes units of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Units {
    Root,
    Children,
    Nested,
    Linears,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Unwrapped,
    Ddp { bucket_bytes: usize },
    Fsdp { units: Units, reshard: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub replicas: usize,
    pub shards: usize,
    pub strategy: Strategy,
    /// Whether gradients are averaged over ranks, or added.
    pub average: bool,
}

impl Layout {
    pub const REFERENCE: Self = Self::new(1, 1, Strategy::Unwrapped);

    const fn new(replicas: usize, shards: usize, strategy: Strategy) -> Self {
        Self { replicas, shards, strategy, average: false }
    }

    pub fn ddp(replicas: usize, bucket_bytes: usize) -> Self {
        Self::new(replicas, 1, Strategy::Ddp { bucket_bytes })
    }

    pub fn fsdp(shards: usize, units: Units, reshard: bool) -> Self {
        Self::hsdp(1, shards, units, reshard)
    }

    pub fn hsdp(replicas: usize, shards: usize, units: Units, reshard: bool) -> Self {
        Self::new(replicas, shards, Strategy::Fsdp { units, reshard })
    }

    pub fn averaging(self) -> Self {
        Self { average: true, ..self }
    }

    pub fn all() -> Vec<Self> {
        vec![
            Self::ddp(2, 1 << 20).averaging(),
            Self::ddp(4, 64),
            Self::fsdp(2, Units::Root, true),
            Self::fsdp(4, Units::Children, true).averaging(),
            Self::fsdp(3, Units::Nested, true),
            Self::fsdp(4, Units::Nested, false),
            Self::fsdp(2, Units::Linears, true),
            Self::hsdp(2, 2, Units::Nested, true).averaging(),
            Self::hsdp(2, 2, Units::Linears, false),
            Self::hsdp(2, 1, Units::Children, true),
        ]
    }

    /// Runs `body` on every rank, and gives the results in rank order.
    pub fn run<T: Send>(self, body: impl Fn(&Rank) -> Result<T> + Sync) -> Vec<T> {
        // Shown only if the test fails.
        println!("{self:?}");
        let shape = [("replicate", self.replicas), ("shard", self.shards)];
        on_mesh(&shape, |mesh| body(&Rank { mesh, layout: self }))
    }
}

/// Runs `body` on every rank of the reference and of every layout.
pub fn everywhere(body: impl Fn(&Rank) -> Result<()> + Sync) {
    for layout in [Layout::REFERENCE].into_iter().chain(Layout::all()) {
        layout.run(&body);
    }
}

pub struct Rank<'a> {
    pub mesh: &'a DeviceMesh,
    layout: Layout,
}

impl Rank<'_> {
    pub fn device(&self) -> &Device {
        self.mesh.device()
    }

    /// The count of shares that a batch is divided into.
    pub fn shares(&self) -> usize {
        self.layout.replicas * self.layout.shards
    }

    /// The share that this rank works on.
    pub fn share(&self) -> usize {
        self.mesh.rank()
    }

    /// This rank's turns at `items`, which are dealt round. Every rank gets as many.
    pub fn dealt<'a, T>(&self, items: &'a [T]) -> Vec<Option<&'a T>> {
        let turns = items.len().div_ceil(self.shares());
        (0..turns).map(|turn| items.get(turn * self.shares() + self.share())).collect()
    }

    /// Runs backward so that the gradients are those of the sum of all shares' `loss`.
    pub fn backward(&self, loss: &Tensor) -> Result<()> {
        loss.scale(if self.layout.average { self.shares() as f32 } else { 1.0 })?.backward()
    }

    pub fn sum_over_shares(&self, value: f32) -> Result<f32> {
        let value = Tensor::full(self.device(), value, &[])?;
        self.mesh.world().all_reduce(&value, ReduceOp::Sum)?.item()
    }

    /// `model` has layers two levels down, and a `Linear`.
    pub fn wrap<M: Module + ?Sized>(&self, model: &Layer<M>) -> Result<Option<DataParallel>> {
        let (replicate, average) = (self.mesh.axis("replicate")?, self.layout.average);
        match self.layout.strategy {
            Strategy::Unwrapped => Ok(None),
            Strategy::Ddp { bucket_bytes } => {
                let ddp = Ddp::new(replicate).bucket_bytes(bucket_bytes);
                if average { ddp } else { ddp.sum_gradients() }.apply(model).map(Some)
            }
            Strategy::Fsdp { units, reshard } => {
                let fsdp = Fsdp::new(self.mesh.axis("shard")?).reshard_after_forward(reshard);
                let fsdp = if self.layout.replicas > 1 { fsdp.replicate(replicate) } else { fsdp };
                let fsdp = match units {
                    Units::Root => fsdp,
                    Units::Children => fsdp.unit("*"),
                    Units::Nested => fsdp.unit("*").unit("*.*"),
                    Units::Linears => fsdp.unit_of_type::<Linear>(),
                };
                if average { fsdp } else { fsdp.sum_gradients() }.apply(model).map(Some)
            }
        }
    }
}
