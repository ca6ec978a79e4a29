//! The part of attention that the families share.

use crate::nn::{Layer, Linear};
use crate::{Error, Result, Tensor};

/// The projection of `x` as `[batch, positions, heads, head_width]`. The count of heads comes from
/// the result's width, since a layout may give this rank only some.
pub(super) fn heads(projection: &Layer<Linear>, x: &Tensor, head_width: usize) -> Result<Tensor> {
    let flat = projection.forward(x)?;
    let &[batch, positions, width] = flat.shape() else {
        return Err(Error::invalid("attention", format!("{x:?} is not a batch of sequences")));
    };
    flat.reshape(&[batch, positions, width / head_width, head_width])
}
