//! Hides a collective's buffer type, so that the layouts are compiled once.

use std::marker::PhantomData;
use std::rc::Rc;

use gradmesh_comms::{Collective, Error, Pending, ReduceOp, Result, Sharded, Span};

use super::waits::Waits;
use crate::accel::{AnyBuffer, downcast};

pub(super) struct Erased<B, C> {
    collective: C,
    waits: Rc<Waits>,
    buffer: PhantomData<B>,
}

impl<B: Clone + 'static, C: Collective<B>> Erased<B, C> {
    pub fn new(collective: C, waits: &Rc<Waits>) -> Self {
        Self { collective, waits: Rc::clone(waits), buffer: PhantomData }
    }

    fn span(Span { buffer, element, offset, len }: Span<AnyBuffer>) -> Result<Span<B>> {
        let typed =
            downcast::<B>(&buffer).map_err(|error| Error::InvalidCall(error.to_string()))?;
        Ok(Span { buffer: typed.clone(), element, offset, len })
    }

    fn spans(spans: Vec<Span<AnyBuffer>>) -> Result<Vec<Span<B>>> {
        spans.into_iter().map(Self::span).collect()
    }

    fn arrays(arrays: Vec<Sharded<AnyBuffer>>) -> Result<Vec<Sharded<B>>> {
        let typed = |Sharded { whole, shard, counts }| {
            Ok(Sharded { whole: Self::span(whole)?, shard: Self::span(shard)?, counts })
        };
        arrays.into_iter().map(typed).collect()
    }
}

impl<B: Clone + 'static, C: Collective<B>> Collective<AnyBuffer> for Erased<B, C> {
    fn transport(&self) -> &'static str {
        self.collective.transport()
    }

    fn rank(&self) -> usize {
        self.collective.rank()
    }

    fn size(&self) -> usize {
        self.collective.size()
    }

    fn bytes_sent(&self) -> Option<u64> {
        self.collective.bytes_sent()
    }

    fn all_reduce(&self, spans: Vec<Span<AnyBuffer>>, op: ReduceOp) -> Result<Pending> {
        Ok(self.waits.watch(self.collective.all_reduce(Self::spans(spans)?, op)?))
    }

    fn all_gather(&self, arrays: Vec<Sharded<AnyBuffer>>) -> Result<Pending> {
        Ok(self.waits.watch(self.collective.all_gather(Self::arrays(arrays)?)?))
    }

    fn reduce_scatter(&self, arrays: Vec<Sharded<AnyBuffer>>, op: ReduceOp) -> Result<Pending> {
        Ok(self.waits.watch(self.collective.reduce_scatter(Self::arrays(arrays)?, op)?))
    }

    fn broadcast(&self, spans: Vec<Span<AnyBuffer>>, root: usize) -> Result<Pending> {
        Ok(self.waits.watch(self.collective.broadcast(Self::spans(spans)?, root)?))
    }

    fn send(&self, spans: Vec<Span<AnyBuffer>>, to: usize) -> Result<Pending> {
        Ok(self.waits.watch(self.collective.send(Self::spans(spans)?, to)?))
    }

    fn receive(&self, spans: Vec<Span<AnyBuffer>>, from: usize) -> Result<Pending> {
        Ok(self.waits.watch(self.collective.receive(Self::spans(spans)?, from)?))
    }

    fn exchange(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.collective.exchange(message)
    }

    fn barrier(&self) -> Result<()> {
        self.collective.barrier()
    }

    fn split(&self, groups: &[Vec<usize>]) -> Result<Self> {
        self.collective.split(groups).map(|group| Self::new(group, &self.waits))
    }
}
