//! Keeps a parameter's copies equal on devices that round differently.
//!
//! Each rank along the axis owns a piece of every copy. All of them update all of it, and then take
//! each piece from its owner, so that no rank's rounding of another's piece lives on.

use std::rc::Rc;

use gradmesh_comms::{ReduceOp, Sharded};

use super::Axis;
use crate::nn::{Param, Replicas};
use crate::tensor::chunk_sizes;
use crate::{Result, Tensor};

/// The elements that go in one call, whose pieces are copied meanwhile.
const BUCKET_ELEMENTS: usize = 8 << 20;

/// Notes that `axis` holds copies of `param`.
pub(super) fn register(param: &Param, axis: &Axis) {
    if axis.size() > 1 && axis.has_unlike_devices() {
        param.add_unlike_replicas(Rc::new(axis.clone()));
    }
}

impl Axis {
    fn take_owners_pieces(&self, copies: &[Tensor]) -> Result<()> {
        let array = |copy: &Tensor| {
            let (whole, counts) =
                (copy.reshape(&[copy.numel()])?, chunk_sizes(copy.numel(), self.size()));
            let local_piece = whole
                .narrow(0, counts[..self.rank()].iter().sum(), counts[self.rank()])?
                .copied()?;
            Ok(Sharded { whole: self.span(&whole)?, shard: self.span(&local_piece)?, counts })
        };
        Ok(self.group().all_gather(copies.iter().map(array).collect::<Result<_>>()?)?.wait()?)
    }
}

impl Replicas for Axis {
    fn identity(&self) -> *const () {
        self.address()
    }

    fn sync_replicas(&self, mut copies: &[Tensor]) -> Result<()> {
        while !copies.is_empty() {
            let mut elements = 0;
            let fits = |copy: &&Tensor| {
                elements += copy.numel();
                elements - copy.numel() < BUCKET_ELEMENTS
            };
            let (now, later) = copies.split_at(copies.iter().take_while(fits).count());
            self.take_owners_pieces(now)?;
            copies = later;
        }
        Ok(())
    }

    fn mean(&self, local: &Tensor) -> Result<Tensor> {
        self.all_reduce(local, ReduceOp::Mean)
    }
}
