//! An axis's collectives, as its device's [tap](crate::accel::tap) sees them.

use std::rc::Rc;

use gradmesh_comms::{
    Collective, ElementType, Error, Pending, ReduceOp, Result, Sharded, Span, Transfer,
};

use super::axis::Group;
use crate::Device;
use crate::accel::cost::Cost;
use crate::accel::tap::{Call, Event, Operand, Replay, Traffic, Usage};
use crate::accel::{AnyBuffer, DType, View};

type Spans = Vec<Span<AnyBuffer>>;
type Arrays = Vec<Sharded<AnyBuffer>>;

pub(super) struct Observed {
    pub axis: String,
    pub device: Device,
    pub group: Group,
}

/// A call, apart from its spans.
struct Request<F> {
    name: &'static str,
    settings: String,
    /// The spans take these in turn.
    usages: &'static [Usage],
    sent_bytes: usize,
    hops: usize,
    start: F,
}

fn bytes_of(spans: &[Span<AnyBuffer>], elements: impl Fn(usize) -> usize) -> usize {
    spans.iter().map(|span| elements(span.len) * span.element.size()).sum()
}

fn dtype_of(element: ElementType) -> DType {
    match element {
        ElementType::F32 => DType::F32,
        ElementType::BF16 => DType::BF16,
        _ => DType::U32,
    }
}

impl Observed {
    /// Whether calls must go through [`start`](Self::start). In a group of one, there is nothing to see.
    fn is_seen(&self) -> bool {
        self.device.is_skipping() || self.device.is_tapped() && self.size() > 1
    }

    fn start<F>(&self, spans: Spans, request: Request<F>) -> Result<Pending>
    where
        F: Fn(&dyn Collective<AnyBuffer>, Spans) -> Result<Pending> + Clone + 'static,
    {
        if self.device.is_skipping() {
            return Ok(Pending::done());
        }
        let Request { name, settings, usages, sent_bytes, hops, start } = request;
        let ticket = self.device.next_ticket();
        let operands = spans.iter().zip(usages.iter().cycle()).map(|(span, &usage)| {
            let (dtype, shape) = (dtype_of(span.element), std::slice::from_ref(&span.len));
            let view =
                View { buffer: &span.buffer, dtype, offset: span.offset, shape, strides: &[1] };
            Operand { view, usage }
        });
        let replay = || -> crate::Result<Replay> {
            let (group, start) = (Rc::clone(&self.group), start.clone());
            let elements: Vec<ElementType> = spans.iter().map(|span| span.element).collect();
            Ok(Box::new(move |_, views| {
                let span = |(view, &element): (&View<AnyBuffer>, _)| Span {
                    buffer: Rc::clone(view.buffer),
                    element,
                    offset: view.offset,
                    len: view.numel(),
                };
                Ok(Some(start(&*group, views.iter().zip(&elements).map(span).collect())?))
            }))
        };
        let traffic =
            Traffic { axis: &self.axis, sent_bytes: sent_bytes as u64, hops, ticket: Some(ticket) };
        let call = Call {
            name,
            settings,
            operands: operands.collect(),
            cost: Cost::NONE,
            traffic: Some(traffic),
            replay: &replay,
        };
        self.device.note(Event::Began(&call));
        drop(call);
        let pending = start(&*self.group, spans)?;
        self.device.note(Event::Ended);
        Ok(Pending::new(ObservedTransfer {
            pending: Some(pending),
            ticket,
            device: self.device.clone(),
        }))
    }

    /// A ring sends every piece but that of rank `kept`.
    fn start_sharded<F>(&self, arrays: Arrays, kept: usize, request: Request<F>) -> Result<Pending>
    where
        F: Fn(&dyn Collective<AnyBuffer>, Arrays) -> Result<Pending> + Clone + 'static,
    {
        let Request { name, settings, usages, hops, start, .. } = request;
        let (mut spans, mut all_counts, mut sent_bytes) = (Vec::new(), Vec::new(), 0);
        for Sharded { whole, shard, counts } in arrays {
            let unsent = counts.get(kept % self.size()).copied().unwrap_or_default();
            sent_bytes += whole.len.saturating_sub(unsent) * whole.element.size();
            spans.extend([whole, shard]);
            all_counts.push(counts);
        }
        let all_counts = Rc::new(all_counts);
        let start =
            move |group: &dyn Collective<AnyBuffer>, spans: Spans| {
                let array = |([whole, shard], counts): (&[Span<AnyBuffer>; 2], &Vec<usize>)| {
                    Sharded { whole: whole.clone(), shard: shard.clone(), counts: counts.clone() }
                };
                start(group, spans.as_chunks().0.iter().zip(&*all_counts).map(array).collect())
            };
        self.start(spans, Request { name, settings, usages, sent_bytes, hops, start })
    }
}

impl Collective<AnyBuffer> for Observed {
    fn transport(&self) -> &'static str {
        self.group.transport()
    }

    fn rank(&self) -> usize {
        self.group.rank()
    }

    fn size(&self) -> usize {
        self.group.size()
    }

    fn bytes_sent(&self) -> Option<u64> {
        self.group.bytes_sent()
    }

    fn all_reduce(&self, spans: Spans, op: ReduceOp) -> Result<Pending> {
        if !self.is_seen() {
            return self.group.all_reduce(spans, op);
        }
        // A ring sends every piece twice, but for this rank's and the next one's.
        let (rank, size) = (self.rank(), self.size());
        let piece = |len: usize, rank: usize| len / size + usize::from(rank % size < len % size);
        let request = Request {
            name: "all_reduce",
            settings: format!("{op:?}"),
            usages: &[Usage::Update],
            sent_bytes: bytes_of(&spans, |len| 2 * len - piece(len, rank) - piece(len, rank + 1)),
            hops: 2 * (size - 1),
            start: move |group: &dyn Collective<AnyBuffer>, spans| group.all_reduce(spans, op),
        };
        self.start(spans, request)
    }

    fn all_gather(&self, arrays: Arrays) -> Result<Pending> {
        if !self.is_seen() {
            return self.group.all_gather(arrays);
        }
        let request = Request {
            name: "all_gather",
            settings: String::new(),
            usages: &[Usage::Write, Usage::Read],
            sent_bytes: 0,
            hops: self.size() - 1,
            start: |group: &dyn Collective<AnyBuffer>, arrays| group.all_gather(arrays),
        };
        self.start_sharded(arrays, self.rank() + 1, request)
    }

    fn reduce_scatter(&self, arrays: Arrays, op: ReduceOp) -> Result<Pending> {
        if !self.is_seen() {
            return self.group.reduce_scatter(arrays, op);
        }
        let request = Request {
            name: "reduce_scatter",
            settings: format!("{op:?}"),
            usages: &[Usage::Read, Usage::Write],
            sent_bytes: 0,
            hops: self.size() - 1,
            start: move |group: &dyn Collective<AnyBuffer>, arrays| {
                group.reduce_scatter(arrays, op)
            },
        };
        self.start_sharded(arrays, self.rank(), request)
    }

    fn broadcast(&self, spans: Spans, root: usize) -> Result<Pending> {
        if !self.is_seen() {
            return self.group.broadcast(spans, root);
        }
        let is_last = (self.rank() + 1) % self.size() == root;
        let request = Request {
            name: "broadcast",
            settings: format!("root={root}"),
            usages: &[Usage::Update],
            sent_bytes: if is_last { 0 } else { bytes_of(&spans, |len| len) },
            hops: self.size() - 1,
            start: move |group: &dyn Collective<AnyBuffer>, spans| group.broadcast(spans, root),
        };
        self.start(spans, request)
    }

    fn send(&self, spans: Spans, to: usize) -> Result<Pending> {
        if !self.is_seen() {
            return self.group.send(spans, to);
        }
        let request = Request {
            name: "send",
            settings: format!("to={}", if to > self.rank() { "later" } else { "earlier" }),
            usages: &[Usage::Read],
            sent_bytes: bytes_of(&spans, |len| len),
            hops: 1,
            start: move |group: &dyn Collective<AnyBuffer>, spans| group.send(spans, to),
        };
        self.start(spans, request)
    }

    fn receive(&self, spans: Spans, from: usize) -> Result<Pending> {
        if !self.is_seen() {
            return self.group.receive(spans, from);
        }
        let request = Request {
            name: "receive",
            settings: format!("from={}", if from > self.rank() { "later" } else { "earlier" }),
            usages: &[Usage::Write],
            sent_bytes: 0,
            hops: 0,
            start: move |group: &dyn Collective<AnyBuffer>, spans| group.receive(spans, from),
        };
        self.start(spans, request)
    }

    fn exchange(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        if !self.is_seen() {
            return self.group.exchange(message);
        }
        let replay = || -> crate::Result<Replay> {
            let (group, message) = (Rc::clone(&self.group), message.to_vec());
            Ok(Box::new(move |_, _| Ok(group.exchange(&message).map(|_| None)?)))
        };
        let (settings, hops) = (format!("host_bytes={}", message.len()), 2 * (self.size() - 1));
        let traffic = Some(Traffic { axis: &self.axis, sent_bytes: 0, hops, ticket: None });
        let call = Call {
            name: "exchange",
            settings,
            operands: Vec::new(),
            cost: Cost::NONE,
            traffic,
            replay: &replay,
        };
        self.device.note(Event::Began(&call));
        self.group.exchange(message).inspect(|_| self.device.note(Event::Ended))
    }

    fn barrier(&self) -> Result<()> {
        self.group.barrier()
    }

    fn split(&self, _: &[Vec<usize>]) -> Result<Self> {
        Err(Error::InvalidCall("only a mesh makes axes".into()))
    }
}

struct ObservedTransfer {
    pending: Option<Pending>,
    ticket: u64,
    device: Device,
}

impl ObservedTransfer {
    fn end(&mut self, end: fn(Pending) -> Result<()>) -> Result<()> {
        let Some(pending) = self.pending.take() else { return Ok(()) };
        self.device.note(Event::Waiting(self.ticket));
        end(pending).inspect(|()| self.device.note(Event::Ended))
    }
}

impl Transfer for ObservedTransfer {
    fn wait(mut self: Box<Self>) -> Result<()> {
        self.end(Pending::wait)
    }
}

impl Drop for ObservedTransfer {
    fn drop(&mut self) {
        let _ = self.end(|pending| {
            drop(pending);
            Ok(())
        });
    }
}
