//! A ring that counts what it moves.

use std::cell::Cell;
use std::rc::Rc;

use gradmesh::accel::CpuBuffer as B;
use gradmesh::comms::{Collective, Pending, ReduceOp, Result, Ring, Sharded, Span};

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// The bytes of the whole arrays.
    pub gathered: usize,
    pub scattered: usize,
    /// The count of calls.
    pub all_reduces: usize,
}

pub struct Metered(Box<dyn Collective<B>>, Rc<Cell<Traffic>>);

fn bytes(arrays: &[Sharded<B>]) -> usize {
    arrays.iter().map(|array| array.whole.len * array.whole.element.size()).sum()
}

impl Metered {
    pub fn new(ring: Ring) -> (Self, Rc<Cell<Traffic>>) {
        let traffic = Rc::default();
        (Self(Box::new(ring), Rc::clone(&traffic)), traffic)
    }
}

impl Collective<B> for Metered {
    fn transport(&self) -> &'static str {
        "metered"
    }

    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_reduce(&self, spans: Vec<Span<B>>, op: ReduceOp) -> Result<Pending> {
        self.1.update(|traffic| Traffic { all_reduces: traffic.all_reduces + 1, ..traffic });
        self.0.all_reduce(spans, op)
    }

    fn all_gather(&self, arrays: Vec<Sharded<B>>) -> Result<Pending> {
        self.1.update(|traffic| Traffic { gathered: traffic.gathered + bytes(&arrays), ..traffic });
        self.0.all_gather(arrays)
    }

    fn reduce_scatter(&self, arrays: Vec<Sharded<B>>, op: ReduceOp) -> Result<Pending> {
        self.1
            .update(|traffic| Traffic { scattered: traffic.scattered + bytes(&arrays), ..traffic });
        self.0.reduce_scatter(arrays, op)
    }

    fn broadcast(&self, spans: Vec<Span<B>>, root: usize) -> Result<Pending> {
        self.0.broadcast(spans, root)
    }

    fn send(&self, spans: Vec<Span<B>>, to: usize) -> Result<Pending> {
        self.0.send(spans, to)
    }

    fn receive(&self, spans: Vec<Span<B>>, from: usize) -> Result<Pending> {
        self.0.receive(spans, from)
    }

    fn exchange(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.0.exchange(message)
    }

    fn split(&self, _: &[Vec<usize>]) -> Result<Self> {
        unreachable!("these tests use one axis")
    }
}
