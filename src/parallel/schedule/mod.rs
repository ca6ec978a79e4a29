//! Issues a data-parallel model's collectives in an order that is fixed when it is wrapped.
//!
//! If reads issued them, a rank that skipped a layer would hang the rest. Instead a read issues
//! every entry up to its own, and the end of a pass issues what is left.

mod call_start;
mod plan;
mod reductions;
mod sweep;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use call_start::CallStart;
pub(super) use plan::{Plan, Unit};
use reductions::Reductions;
use sweep::Sweep;

use crate::error::ensure;
use crate::nn::{CallHook, ParamHandle};
use crate::tensor::{BackwardObserver, Context, is_grad_enabled};
use crate::{Result, Tensor};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Forward,
    /// Backward goes through each call of the model, newest first, and reduces during the oldest.
    Backward {
        calls: usize,
        entered: usize,
    },
    /// A pass stopped halfway. This rank's next collective could pair with any of the others'.
    Failed,
}

struct State {
    phase: Phase,
    sweep: Sweep,
    reductions: Reductions,
    /// During a forward that records gradients.
    call_start: Option<CallStart>,
}

impl State {
    fn new(plan: &Plan) -> Self {
        let (sweep, reductions) = (Sweep::default(), Reductions::new(plan));
        Self { phase: Phase::Idle, sweep, reductions, call_start: None }
    }

    fn check_in_step(&self) -> Result<()> {
        ensure!(
            self.phase != Phase::Failed,
            "data-parallel model",
            "an earlier pass stopped halfway, so the ranks may be out of step; fix the cause of \
             that error and start the job again"
        );
        Ok(())
    }

    fn flush(&mut self, plan: &Plan) -> Result<()> {
        self.sweep.flush(plan, &mut self.reductions)
    }

    fn reach(&mut self, plan: &Plan, unit: usize) -> Result<()> {
        self.sweep.reach(plan, &mut self.reductions, unit)
    }
}

pub(super) struct Schedule {
    plan: Plan,
    /// For each parameter's slot, its unit and its place in that.
    slots: Vec<(usize, usize)>,
    state: RefCell<State>,
    /// How many calls of the model are open, since one may call another.
    depth: Cell<usize>,
    deferring: Cell<bool>,
}

impl Schedule {
    pub fn new(plan: Plan) -> Rc<Self> {
        Rc::new_cyclic(|schedule: &Weak<Self>| {
            let mut slots = Vec::new();
            for (unit, planned) in plan.units.iter().enumerate() {
                for (member, (_, param)) in planned.members.params.iter().enumerate() {
                    param.set_handle(schedule.clone(), slots.len());
                    slots.push((unit, member));
                }
            }
            let state = RefCell::new(State::new(&plan));
            Self { plan, slots, state, depth: Cell::new(0), deferring: Cell::new(false) }
        })
    }

    pub fn defer_reduction(&self, defer: bool) {
        self.deferring.set(defer);
    }

    fn start_backward_sweep(&self, state: &mut State, oldest_call: bool) {
        let reduce = oldest_call && !self.deferring.get();
        let entries = self.plan.backward(&state.sweep.gathered_units(), reduce);
        state.sweep.start(&self.plan, entries);
    }

    fn leave_call(&self) -> Result<()> {
        let State { sweep, reductions, .. } = &mut *self.state.borrow_mut();
        sweep.reach_end(&self.plan, reductions)
    }

    fn is_trained(&self) -> bool {
        let mut params = self.plan.units.iter().flat_map(|unit| &unit.members.params);
        params.any(|(_, param)| param.is_trainable())
    }
}

impl CallHook for Schedule {
    fn before(self: Rc<Self>, input: Tensor) -> Result<Tensor> {
        let mut state = self.state.borrow_mut();
        state.check_in_step()?;
        if state.phase == Phase::Idle {
            state.call_start = is_grad_enabled().then(|| CallStart::new(&self)).transpose()?;
            // What the last forward kept may have been updated since.
            state.sweep.free_all();
            state.sweep.start(&self.plan, self.plan.forward());
            state.phase = Phase::Forward;
            let share = self
                .plan
                .axes
                .iter()
                .rev()
                .fold(0, |share, axis| share * axis.size() + axis.rank());
            let rows = input.shape().first().copied().unwrap_or(1);
            let samples = Context::current().samples().map_or(rows, |bounds| bounds.ranges().len());
            input.device().assume_first_sample(share * samples);
        }
        self.depth.set(self.depth.get() + 1);
        Ok(input)
    }

    fn after(self: Rc<Self>, output: Result<Tensor>) -> Result<Tensor> {
        self.depth.set(self.depth.get() - 1);
        let mut state = self.state.borrow_mut();
        if self.depth.get() > 0 || state.phase != Phase::Forward {
            return output;
        }
        let output = output.and_then(|output| state.flush(&self.plan).map(|()| output));
        let halfway = output.is_err() && state.sweep.has_begun();
        state.phase = if halfway { Phase::Failed } else { Phase::Idle };
        match (output, state.call_start.take()) {
            // The mark brings backward here even on a rank that used no parameter.
            (Ok(output), Some(start)) if output.requires_grad() || self.is_trained() => {
                Ok(start.joined_to(&output).marked(self.clone()))
            }
            (output, _) => {
                state.sweep = Sweep::default();
                output
            }
        }
    }
}

impl ParamHandle for Schedule {
    fn read(&self, slot: usize) -> Result<Option<Tensor>> {
        let (unit, member) = self.slots[slot];
        if self.plan.units[unit].sharding.is_none() {
            return Ok(None);
        }
        let mut state = self.state.borrow_mut();
        state.check_in_step()?;
        ensure!(
            state.phase != Phase::Idle,
            "Fsdp",
            "{} is sharded, and was read outside a call of the wrapped model. Go through the \
             model's `forward` or `call`, or use `full_value` to look at it",
            self.plan.units[unit].members.params[member].0
        );
        state.reach(&self.plan, unit)?;
        state.sweep.read(&self.plan, unit, member).map(Some)
    }

    fn take_gradient(&self, slot: usize) -> Option<Tensor> {
        let (unit, member) = self.slots[slot];
        self.state.borrow_mut().reductions.fresh(unit, member).take()
    }

    fn put_gradient(&self, slot: usize, gradient: Tensor) {
        let (unit, member) = self.slots[slot];
        *self.state.borrow_mut().reductions.fresh(unit, member) = Some(gradient);
    }

    fn expect_gradient(self: Rc<Self>, slot: usize) -> Rc<dyn BackwardObserver> {
        self.state.borrow_mut().reductions.expect(self.slots[slot].0);
        self
    }

    fn gradient_complete(&self, slot: usize) -> Result<()> {
        let (unit, mut state) = (self.slots[slot].0, self.state.borrow_mut());
        state.reductions.complete_one(unit);
        if state.reductions.is_complete(unit) { state.reach(&self.plan, unit) } else { Ok(()) }
    }
}

impl BackwardObserver for Schedule {
    fn begin(&self, marks: usize) -> Result<()> {
        let mut state = self.state.borrow_mut();
        state.check_in_step()?;
        let idle = state.phase == Phase::Idle;
        ensure!(idle, "backward", "it cannot start inside a pass of a data-parallel model");
        state.phase = Phase::Backward { calls: marks, entered: 0 };
        self.start_backward_sweep(&mut state, marks <= 1);
        if self.deferring.get() { Ok(()) } else { state.reductions.adopt_stored(&self.plan) }
    }

    fn cross_mark(&self) -> Result<()> {
        let mut state = self.state.borrow_mut();
        let Phase::Backward { calls, entered } = state.phase else { return Ok(()) };
        state.phase = Phase::Backward { calls, entered: entered + 1 };
        if entered > 0 {
            state.flush(&self.plan)?;
            self.start_backward_sweep(&mut state, entered + 1 == calls);
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let mut state = self.state.borrow_mut();
        state.flush(&self.plan)?;
        state.sweep.free_all();
        state.phase = Phase::Idle;
        if self.deferring.get() { Ok(()) } else { state.reductions.finish(&self.plan) }
    }

    fn abandon(&self) {
        self.state.replace(State { phase: Phase::Failed, ..State::new(&self.plan) });
    }
}
