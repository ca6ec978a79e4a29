//! The order of collectives and computation, seen through a `Collective` from outside the library.

use std::cell::RefCell;
use std::rc::Rc;

use gradmesh::accel::Cpu;
use gradmesh::comms::{
    self, Collective, ElementType, Pending, ReduceOp, Sharded, Span, Transfer, run_local,
};
use gradmesh::nn::{Init, Layer, Module, Param, Sequential};
use gradmesh::parallel::{Axis, DataParallel, Ddp, DeviceMesh, Fsdp};
use gradmesh::{Device, Result, Tensor, parts};

use Event::{AllReduce, Backward, Forward, Gather, Gathered, Reduced, Scatter};

/// Each holds the count of elements in a parameter, which the models here make its number.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Forward(usize),
    Backward(usize),
    Gather(usize),
    Scatter(usize),
    AllReduce(usize),
    /// A gather was waited for.
    Gathered(usize),
    /// A reduction of either kind was waited for.
    Reduced(usize),
}

#[derive(Clone, Debug, Default)]
struct Log(Rc<RefCell<Vec<Event>>>);

impl Log {
    fn add(&self, event: Event) {
        self.0.borrow_mut().push(event);
    }

    fn count(&self, event: Event) -> usize {
        self.0.borrow().iter().filter(|&&logged| logged == event).count()
    }

    /// The events happened in this order, with any others between them.
    #[track_caller]
    fn assert_order(&self, events: &[Event]) {
        let log = self.0.borrow();
        let mut rest = log.iter();
        let found = events.iter().all(|event| rest.any(|logged| logged == event));
        assert!(found, "{events:?} is not in {log:?}");
    }

    fn watch(&self, events: Vec<(Event, Event)>, pending: Pending) -> Pending {
        events.iter().for_each(|&(issued, _)| self.add(issued));
        Pending::new(Watched { log: self.clone(), events, pending })
    }
}

struct Watched {
    log: Log,
    events: Vec<(Event, Event)>,
    pending: Pending,
}

impl Transfer for Watched {
    fn wait(self: Box<Self>) -> comms::Result<()> {
        self.events.iter().for_each(|&(_, waited)| self.log.add(waited));
        self.pending.wait()
    }
}

struct Recording<C>(C, Log);

impl<B, C: Collective<B>> Collective<B> for Recording<C> {
    fn transport(&self) -> &'static str {
        "recording"
    }

    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_reduce(&self, spans: Vec<Span<B>>, op: ReduceOp) -> comms::Result<Pending> {
        let gradients = spans.iter().filter(|span| span.element == ElementType::F32);
        let events = gradients.map(|span| (AllReduce(span.len), Reduced(span.len))).collect();
        Ok(self.1.watch(events, self.0.all_reduce(spans, op)?))
    }

    fn all_gather(&self, arrays: Vec<Sharded<B>>) -> comms::Result<Pending> {
        let events =
            arrays.iter().map(|array| (Gather(array.whole.len), Gathered(array.whole.len)));
        Ok(self.1.watch(events.collect(), self.0.all_gather(arrays)?))
    }

    fn reduce_scatter(&self, arrays: Vec<Sharded<B>>, op: ReduceOp) -> comms::Result<Pending> {
        let events =
            arrays.iter().map(|array| (Scatter(array.whole.len), Reduced(array.whole.len)));
        Ok(self.1.watch(events.collect(), self.0.reduce_scatter(arrays, op)?))
    }

    fn broadcast(&self, spans: Vec<Span<B>>, root: usize) -> comms::Result<Pending> {
        self.0.broadcast(spans, root)
    }

    fn send(&self, spans: Vec<Span<B>>, to: usize) -> comms::Result<Pending> {
        self.0.send(spans, to)
    }

    fn receive(&self, spans: Vec<Span<B>>, from: usize) -> comms::Result<Pending> {
        self.0.receive(spans, from)
    }

    fn exchange(&self, message: &[u8]) -> comms::Result<Vec<Vec<u8>>> {
        self.0.exchange(message)
    }

    fn split(&self, groups: &[Vec<usize>]) -> comms::Result<Self> {
        Ok(Self(self.0.split(groups)?, self.1.clone()))
    }
}

/// Runs its inner layers, and then reads its weight and logs it, in forward and in backward.
struct Probe {
    weight: Param,
    inner: Vec<Layer<Probe>>,
    log: Log,
}

impl Module for Probe {
    parts!(weight, inner);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.inner.iter().try_fold(x.clone(), |x, inner| inner.forward(&x))?;
        let (weight, number, log) = (self.weight.value()?, self.weight.numel(), self.log.clone());
        log.add(Forward(number));
        let saved = weight.save();
        Ok(x.detach().with_gradient("probe", &[&x, &weight], move |dy, inputs| {
            let weight = saved.get()?;
            log.add(Backward(number));
            inputs.add(0, || Ok(dy))?;
            inputs.add(1, || Ok(weight))
        }))
    }
}

struct Bench {
    axis: Axis,
    device: Device,
    log: Log,
}

impl Bench {
    fn run(body: impl Fn(&Self) -> Result<()> + Sync) {
        let results = run_local(2, |world| {
            let log = Log::default();
            let world = Recording(world, log.clone());
            let mesh = DeviceMesh::new(Cpu::with_threads(1)?, world, [("dp", 2)])?;
            assert_eq!(mesh.transport(), "recording");
            body(&Self { axis: mesh.axis("dp")?, device: mesh.device().clone(), log })
        });
        results.unwrap().into_iter().for_each(Result::unwrap);
    }

    fn weight(&self, number: usize) -> Param {
        Param::new(&self.device, &[number], Init::Constant(1.0))
    }

    fn probe(&self, weight: Param, inner: &[usize]) -> Layer<Probe> {
        let inner = inner.iter().map(|&number| self.probe(self.weight(number), &[])).collect();
        Layer::new(Probe { weight, inner, log: self.log.clone() })
    }

    /// Probes 1 to 6.
    fn chain(&self) -> Layer<Sequential> {
        Sequential::new((1..=6).map(|number| self.probe(self.weight(number), &[])))
    }

    fn fsdp(&self) -> Fsdp {
        Fsdp::new(self.axis.clone()).unit_of_type::<Probe>()
    }

    fn ddp(&self, model: &Layer<Sequential>) -> Result<DataParallel> {
        Ddp::new(self.axis.clone()).bucket_bytes(1).apply(model)
    }

    /// The logs of a forward and of its backward.
    fn step(&self, model: &Layer<Sequential>) -> Result<[Log; 2]> {
        let taken = || Log(Rc::new(RefCell::new(self.log.0.take())));
        let output = model.forward(&Tensor::zeros(&self.device, &[])?)?;
        let forward = taken();
        output.backward()?;
        Ok([forward, taken()])
    }
}

#[test]
fn fsdp_gathers_one_unit_ahead_and_reduces_one_behind() {
    Bench::run(|bench| {
        let model = bench.chain();
        bench.fsdp().apply(&model)?;
        for _ in 0..2 {
            let [forward, backward] = bench.step(&model)?;
            for unit in 1..=5 {
                forward.assert_order(&[Gather(unit + 1), Forward(unit), Gathered(unit + 1)]);
                backward.assert_order(&[Gather(unit), Backward(unit + 1), Gathered(unit)]);
                backward.assert_order(&[Scatter(unit + 1), Backward(unit), Reduced(unit + 1)]);
            }
            for unit in 1..=4 {
                forward.assert_order(&[Forward(unit), Gather(unit + 2)]);
                backward.assert_order(&[Backward(unit + 2), Gather(unit)]);
            }
            for unit in 1..=6 {
                assert_eq!(forward.count(Gather(unit)), 1);
                // Backward starts with the unit that forward ended with.
                assert_eq!(backward.count(Gather(unit)), usize::from(unit < 6));
                assert_eq!(backward.count(Scatter(unit)), 1);
            }
        }
        Ok(())
    });
}

#[test]
fn prefetching_reaches_into_nested_units() {
    Bench::run(|bench| {
        let outer = |number| bench.probe(bench.weight(number), &[number + 1, number + 2]);
        let model = Sequential::new([1, 4, 7].map(outer));
        bench.fsdp().apply(&model)?;
        let [forward, backward] = bench.step(&model)?;
        forward.assert_order(&[Gather(4), Gather(5), Forward(3), Forward(1), Gathered(5)]);
        backward.assert_order(&[Gather(4), Gather(6), Backward(8), Gathered(6)]);
        for unit in 1..=9 {
            assert_eq!((forward.count(Gather(unit)), backward.count(Scatter(unit))), (1, 1));
            assert!(backward.count(Gather(unit)) <= 1);
        }
        Ok(())
    });
}

#[test]
fn without_resharding_backward_gathers_nothing_and_reduces_as_it_goes() {
    Bench::run(|bench| {
        let model = bench.chain();
        bench.fsdp().reshard_after_forward(false).apply(&model)?;
        let [forward, backward] = bench.step(&model)?;
        for unit in 1..=6 {
            assert_eq!((forward.count(Gather(unit)), backward.count(Gather(unit))), (1, 0));
        }
        for unit in 1..=5 {
            forward.assert_order(&[Gather(unit + 1), Forward(unit), Gathered(unit + 1)]);
            backward.assert_order(&[Scatter(unit + 1), Backward(unit), Reduced(unit + 1)]);
        }
        Ok(())
    });
}

#[test]
fn ddp_sends_buckets_while_backward_goes_on() {
    Bench::run(|bench| {
        let model = bench.chain();
        // 11 elements close the first bucket, of 6 and 5. The rest make the second.
        Ddp::new(bench.axis.clone()).bucket_bytes(44).apply(&model)?;
        let [forward, backward] = bench.step(&model)?;
        assert_eq!(*forward.0.borrow(), [1, 2, 3, 4, 5, 6].map(Forward));
        let first = [Backward(5), AllReduce(6), AllReduce(5), Backward(4)];
        backward.assert_order(&[&first[..], &[Backward(1), AllReduce(4), Reduced(6)]].concat());
        assert!((1..=6).all(|number| backward.count(AllReduce(number)) == 1));
        Ok(())
    });
}

#[test]
fn a_tied_parameter_travels_once() {
    Bench::run(|bench| {
        for sharded in [false, true] {
            let tied = bench.weight(1);
            let weights = [tied.clone(), bench.weight(2), bench.weight(3), tied];
            let model = Sequential::new(weights.map(|weight| bench.probe(weight, &[])));
            if sharded { bench.fsdp().apply(&model) } else { bench.ddp(&model) }?;
            let [forward, backward] = bench.step(&model)?;
            let reduction = if sharded { Scatter(1) } else { AllReduce(1) };
            assert_eq!(forward.count(Gather(1)) + backward.count(Gather(1)), usize::from(sharded));
            assert_eq!(backward.count(reduction), 1);
            backward.assert_order(&[Backward(1), Backward(1), reduction]);
        }
        Ok(())
    });
}

#[test]
fn deferred_and_frozen_gradients_do_not_travel() {
    Bench::run(|bench| {
        for sharded in [false, true] {
            let model = bench.chain();
            let wrapping = if sharded { bench.fsdp().apply(&model) } else { bench.ddp(&model) }?;
            model.parameters()[2].set_trainable(false);
            for defer in [true, false] {
                wrapping.defer_reduction(defer);
                let [_, backward] = bench.step(&model)?;
                for number in 1..=6 {
                    assert_eq!(backward.count(Reduced(number)), usize::from(!defer && number != 3));
                }
            }
        }
        Ok(())
    });
}
