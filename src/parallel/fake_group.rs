//! A group whose other ranks do not exist, for a mesh that holds only shapes.

use gradmesh_comms::{Collective, Error, Pending, ReduceOp, Result, Sharded, Span, Transfer};

/// Its calls move nothing, and the other ranks say whatever this one does.
pub(super) struct FakeGroup {
    pub rank: usize,
    pub size: usize,
}

/// A call keeps its buffers until it is waited for, as a real one does.
struct Held<T>(T);

impl<T> Transfer for Held<T> {
    fn wait(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl<B: 'static> Collective<B> for FakeGroup {
    fn transport(&self) -> &'static str {
        "trace"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_reduce(&self, buffers: Vec<Span<B>>, _: ReduceOp) -> Result<Pending> {
        Ok(Pending::new(Held(buffers)))
    }

    fn all_gather(&self, buffers: Vec<Sharded<B>>) -> Result<Pending> {
        Ok(Pending::new(Held(buffers)))
    }

    fn reduce_scatter(&self, buffers: Vec<Sharded<B>>, _: ReduceOp) -> Result<Pending> {
        Ok(Pending::new(Held(buffers)))
    }

    fn broadcast(&self, buffers: Vec<Span<B>>, _: usize) -> Result<Pending> {
        Ok(Pending::new(Held(buffers)))
    }

    fn send(&self, buffers: Vec<Span<B>>, _: usize) -> Result<Pending> {
        Ok(Pending::new(Held(buffers)))
    }

    fn receive(&self, buffers: Vec<Span<B>>, _: usize) -> Result<Pending> {
        Ok(Pending::new(Held(buffers)))
    }

    fn exchange(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![message.to_vec(); self.size])
    }

    fn split(&self, groups: &[Vec<usize>]) -> Result<Self> {
        let place = |group: &Vec<usize>| {
            Some(Self {
                rank: group.iter().position(|&member| member == self.rank)?,
                size: group.len(),
            })
        };
        groups
            .iter()
            .find_map(place)
            .ok_or_else(|| Error::InvalidCall("this rank is in no group".into()))
    }
}
