//! Operations that resize one dimension keep another's shard mark, and refuse the sharded one.

use gradmesh::nn::{Activation, GroupNorm};
use gradmesh::parallel::{Layout, Style, parallelize};
use gradmesh::{DType, Result, Tensor};

use crate::support::{assert_fails, on_mesh};

/// This rank's piece of the last dimension of a `[4, 6]` matrix, with its mark.
fn on_shards(body: impl Fn(&Tensor) -> Result<()> + Sync) {
    on_mesh(&[("tp", 2)], |mesh| {
        let identity = Activation::new("identity", |x| Ok(x.clone()));
        let style = Style::sequence_parallel(1).input(Layout::Replicate);
        parallelize(&identity, mesh.axis("tp")?, [("", style)])?;
        body(&identity.forward(&Tensor::randn(mesh.device(), 0, &[4, 6])?)?)
    });
}

#[test]
fn a_mark_survives_a_change_to_an_earlier_dimension() {
    on_shards(|x| {
        let index = Tensor::from_ids(x.device(), &[0, 1, 2], &[1, 3])?;
        for result in [x.pad(&[0, 0, 1, 2], 0.0)?, x.gather(0, &index)?, x.topk(2, 0)?.values] {
            // Only a marked dimension is refused.
            assert_fails(result.softmax(1), &["sharded"]);
        }
        for indices in [x.argmax(0)?, x.topk(2, 0)?.indices] {
            assert_fails(indices.to_dtype(DType::F32)?.softmax(1), &["sharded"]);
        }
        Ok(())
    });
}

#[test]
fn a_result_that_would_be_only_this_ranks_is_refused() {
    on_shards(|x| {
        let first = Tensor::from_ids(x.device(), &[0], &[1, 1])?;
        assert_fails(x.pad(&[1, 0], 0.0), &["pad", "sharded"]);
        assert_fails(x.argmax(1), &["argmax", "sharded"]);
        assert_fails(x.topk(1, 1), &["topk", "sharded"]);
        assert_fails(x.gather(1, &first), &["gather", "sharded"]);
        assert_fails(x.gather(0, &first), &["gather", "sharded"]);
        let whole = Tensor::zeros(x.device(), &[4, 6])?;
        assert_fails(whole.gather(0, &x.argmax(0)?), &["gather", "sharded"]);
        let columns = Tensor::arange(x.device(), 3)?;
        assert_fails(whole.index_add(1, &columns, x), &["index_add", "sharded"]);
        Ok(())
    });
}

#[test]
fn group_norm_refuses_a_piece_of_each_sample() {
    on_mesh(&[("tp", 2)], |mesh| {
        for (dim, channels) in [(1, 2), (2, 4)] {
            let identity = Activation::new("identity", |x| Ok(x.clone()));
            let style = Style::sequence_parallel(dim).input(Layout::Replicate);
            parallelize(&identity, mesh.axis("tp")?, [("", style)])?;
            let piece = identity.forward(&Tensor::randn(mesh.device(), 0, &[2, 4, 6])?)?;
            let norm = GroupNorm::new(mesh.device(), 1, channels, 1e-5)?;
            assert_fails(norm.forward(&piece), &["GroupNorm", "sharded"]);
        }
        Ok(())
    });
}
