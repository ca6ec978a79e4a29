//! Frees what a function's operations save, and runs it again when backward first needs any of it.
//!
//! Backward still goes through the first run's graph. The second run only supplies the tensors, in
//! the order in which they were saved, so parameters and layouts see one pass.
//!
//! A function that reads other state, such as a mask in a cell, may save other values the second
//! time. Unless it is known to be pure, checksums of the two runs' tensors are therefore compared.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::rc::{Rc, Weak};

use super::{is_grad_enabled, with_grad_mode};
use crate::accel::DropoutState;
use crate::error::ensure;
use crate::tensor::{Context, Dims, Scope, Tensor};
use crate::{Error, Result};

const NAME: &str = "recomputation";

/// Gives back a function's input.
pub(crate) type KeptInput = Box<dyn FnOnce() -> Result<Tensor>>;
type Function = dyn Fn(&Tensor) -> Result<Tensor>;
type Rerun = Box<dyn FnOnce() -> Result<()>>;

/// One call of a recomputed function.
struct Call {
    rerun: RefCell<Option<Rerun>>,
    /// Weak, so that each tensor is freed as soon as backward has used it.
    slots: RefCell<Vec<Weak<Slot>>>,
    reused: RefCell<Vec<CachedResult>>,
    is_pure: bool,
}

/// A result of the first run that the second takes instead of computing it.
#[derive(Clone)]
struct CachedResult {
    key: *const (),
    value: Rc<dyn Any>,
}

/// Stands for a saved tensor.
pub(super) struct Slot {
    call: Rc<Call>,
    /// What the second run must repeat.
    shape: Dims,
    dropout: DropoutState,
    /// The checksum of the first run's tensor, if the runs are compared.
    checksum: Option<Result<Tensor>>,
    value: OnceCell<Tensor>,
}

enum Run {
    First(Rc<Call>),
    Second {
        /// The slots that are yet to be filled, the next one last.
        slots: Vec<Weak<Slot>>,
        /// The results that are yet to be taken, the next one first.
        reused: Vec<CachedResult>,
        is_pure: bool,
    },
}

thread_local! {
    /// The recomputed functions that are running, the innermost last.
    static RUNS: RefCell<Vec<Run>> = const { RefCell::new(Vec::new()) };
}

/// Runs `body` as `run`, and says whether all slots were filled.
fn during<T>(run: Run, body: impl FnOnce() -> T) -> (T, bool) {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            drop(RUNS.with_borrow_mut(Vec::pop));
        }
    }
    RUNS.with_borrow_mut(|runs| runs.push(run));
    let _leave = Leave;
    (body(), has_all_it_needs())
}

/// Whether backward is running a function again.
pub(crate) fn is_recomputing() -> bool {
    RUNS.with_borrow(|runs| runs.iter().any(|run| matches!(run, Run::Second { .. })))
}

/// Whether forward is running a function that backward will run again.
pub(crate) fn will_be_recomputed() -> bool {
    RUNS.with_borrow(|runs| matches!(runs.last(), Some(Run::First(_))))
}

fn has_all_it_needs() -> bool {
    RUNS.with_borrow(
        |runs| matches!(runs.last(), Some(Run::Second { slots, .. }) if slots.is_empty()),
    )
}

/// Ends a pure function's second run, with an error that it passes on, once it has nothing more to
/// supply. A costly operation calls it when it has saved its inputs.
pub(in crate::tensor) fn stop_if_recomputed() -> Result<()> {
    let is_pure =
        RUNS.with_borrow(|runs| matches!(runs.last(), Some(Run::Second { is_pure: true, .. })));
    ensure!(
        !(is_pure && has_all_it_needs()),
        NAME,
        "this error only ends a second run early; pass it on with `?`, or leave out assume_pure"
    );
    Ok(())
}

/// The result of `compute`, which a second run takes from the first without calling it. This is for
/// work that changes state or issues collectives. Calls with one `key` are matched in order.
///
/// `compute` saves nothing while gradients are enabled, since the second run would not.
pub(crate) fn reused_in_recomputation<T: Clone + 'static>(
    key: *const (),
    compute: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let value = match is_recomputing() {
        true => take_reused(key).ok_or_else(runs_differ)?,
        false => Rc::new(compute()?),
    };
    // Nested functions each run again, so each keeps the result.
    RUNS.with_borrow(|runs| {
        for run in runs.iter().rev() {
            let Run::First(call) = run else { break };
            call.reused.borrow_mut().push(CachedResult { key, value: Rc::clone(&value) });
        }
    });
    value.downcast_ref::<T>().cloned().ok_or_else(runs_differ)
}

/// Removes the next result with `key` from the innermost second run.
fn take_reused(key: *const ()) -> Option<Rc<dyn Any>> {
    RUNS.with_borrow_mut(|runs| {
        let reused = runs.iter_mut().rev().find_map(|run| match run {
            Run::Second { reused, .. } => Some(reused),
            Run::First(_) => None,
        })?;
        let index = reused.iter().position(|result| result.key == key)?;
        Some(reused.remove(index).value)
    })
}

fn runs_differ() -> Error {
    let problem = "a layer did something else when it ran again; leave its mode and settings as \
                   they are until backward has ended";
    Error::invalid(NAME, problem)
}

/// The slot that stands for `tensor`, if it is saved in a first run.
pub(super) fn intercept(tensor: &Tensor) -> Option<Rc<Slot>> {
    // Both runs start with gradients enabled, so both skip the same saves. A skipped tensor is kept
    // by value, which is always right, and an operation that records nothing drops it at once.
    if !is_grad_enabled() {
        return None;
    }
    let (device, dropout) = (tensor.device(), tensor.device().dropout_state());
    let repeats = |slot: &Rc<Slot>| (&slot.shape[..], slot.dropout) == (tensor.shape(), dropout);
    let call = RUNS.with_borrow_mut(|runs| match runs.last_mut()? {
        Run::First(call) => Some(Rc::clone(call)),
        Run::Second { slots, .. } => {
            if let Some(slot) = slots.pop()?.upgrade().filter(repeats) {
                slot.value.get_or_init(|| tensor.detach());
            }
            None
        }
    })?;
    // Comparing reads the device, which a graph that is to run again cannot hold.
    let is_checked = !call.is_pure && device.holds_values() && !device.is_recorded_for_replay();
    let (shape, checksum) = (tensor.shape().into(), is_checked.then(|| tensor.checksum()));
    let slot = Rc::new(Slot { call, shape, dropout, checksum, value: OnceCell::new() });
    slot.call.slots.borrow_mut().push(Rc::downgrade(&slot));
    Some(slot)
}

impl Slot {
    pub fn get(&self) -> Result<Tensor> {
        if let Some(rerun) = self.call.rerun.take() {
            let mut slots = self.call.slots.take();
            slots.reverse();
            let unused = slots.iter().take_while(|slot| slot.strong_count() == 0).count();
            let (slots, is_pure) = (slots.split_off(unused), self.call.is_pure);
            let needed = Vec::from_iter(slots.iter().filter_map(Weak::upgrade));
            let reused = self.call.reused.take();
            let (outcome, complete) = during(Run::Second { slots, reused, is_pure }, rerun);
            if !complete {
                outcome?;
            }
            check_same_values(&needed)?;
        }
        self.value.get().cloned().ok_or_else(runs_differ)
    }
}

/// Compares the checksums of both runs, with one read from the device.
fn check_same_values(slots: &[Rc<Slot>]) -> Result<()> {
    let mut checksums = Vec::new();
    for slot in slots {
        if let (Some(first), Some(value)) = (&slot.checksum, slot.value.get()) {
            checksums.extend([first.clone()?, value.checksum()?]);
        }
    }
    if checksums.is_empty() {
        return Ok(());
    }
    let checksums = Tensor::cat(&checksums, 0)?.to_vec()?;
    let is_same =
        |&[first, second]: &[f32; 2]| first == second || first.is_nan() && second.is_nan();
    ensure!(
        checksums.as_chunks().0.iter().all(is_same),
        NAME,
        "a layer computed other values when it ran again, so its gradients would be wrong. \
         Something that it reads has changed since forward; pass that in a `Context`"
    );
    Ok(())
}

/// `function(input)`, of whose work only `kept` stays in memory until backward.
pub(crate) fn recomputed(
    input: &Tensor,
    kept: KeptInput,
    function: Rc<Function>,
    is_pure: bool,
) -> Result<Tensor> {
    let (device, tracked, again) =
        (input.device().clone(), input.requires_grad(), Rc::clone(&function));
    let dropout: DropoutState = device.dropout_state();
    let (layer, context) = (Scope::current().layer, Context::current());
    let rerun = move || {
        let _scope = Scope { layer, ..Scope::current() }.enter();
        let input = if tracked { kept()?.with_dead_end() } else { kept()? };
        let later = device.replace_dropout_state(dropout);
        let outcome = with_grad_mode(true, || context.scope(|| again(&input)));
        device.replace_dropout_state(later);
        outcome.map(drop)
    };
    let call = Call {
        rerun: RefCell::new(Some(Box::new(rerun))),
        slots: RefCell::default(),
        reused: RefCell::default(),
        is_pure,
    };
    // The second run's input is a plain tensor, and both must save the same ones.
    during(Run::First(Rc::new(call)), || function(&input.without_source())).0
}
