//! Frees what a function's operations save, and runs it again when backward first needs any of it.
//!
//! Backward still goes through the first run's graph. The second run only supplies the tensors, in
//! the order in which they were saved, so parameters and layouts see one pass.

use std::cell::{OnceCell, RefCell};
use std::rc::{Rc, Weak};

use super::with_grad_mode;
use crate::accel::DropoutState;
use crate::error::ensure;
use crate::tensor::{Dims, Scope, Tensor};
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
}

/// Stands for a saved tensor.
pub(super) struct Slot {
    call: Rc<Call>,
    /// What the second run must repeat.
    shape: Dims,
    dropout: DropoutState,
    value: OnceCell<Tensor>,
}

enum Run {
    First(Rc<Call>),
    /// The slots that are yet to be filled, the next one last.
    Second(Vec<Weak<Slot>>),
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
    RUNS.with_borrow(|runs| runs.iter().any(|run| matches!(run, Run::Second(_))))
}

fn has_all_it_needs() -> bool {
    RUNS.with_borrow(|runs| matches!(runs.last(), Some(Run::Second(slots)) if slots.is_empty()))
}

/// Ends a second run that has nothing more to supply. A costly operation calls it once it has
/// saved its inputs.
pub(in crate::tensor) fn stop_if_recomputed() -> Result<()> {
    ensure!(!has_all_it_needs(), NAME, "it is complete");
    Ok(())
}

/// The slot that stands for `tensor`, if it is saved in a first run.
pub(super) fn intercept(tensor: &Tensor) -> Option<Rc<Slot>> {
    let dropout = tensor.device().dropout_state();
    let repeats = |slot: &Rc<Slot>| (&slot.shape[..], slot.dropout) == (tensor.shape(), dropout);
    RUNS.with_borrow_mut(|runs| match runs.last_mut()? {
        Run::First(call) => {
            let (shape, value) = (tensor.shape().into(), OnceCell::new());
            let slot = Rc::new(Slot { call: Rc::clone(call), shape, dropout, value });
            call.slots.borrow_mut().push(Rc::downgrade(&slot));
            Some(slot)
        }
        Run::Second(slots) => {
            if let Some(slot) = slots.pop()?.upgrade().filter(repeats) {
                slot.value.get_or_init(|| tensor.detach());
            }
            None
        }
    })
}

impl Slot {
    pub fn get(&self) -> Result<Tensor> {
        if let Some(rerun) = self.call.rerun.take() {
            let mut slots = self.call.slots.take();
            slots.reverse();
            let unused = slots.iter().take_while(|slot| slot.strong_count() == 0).count();
            let (outcome, complete) = during(Run::Second(slots.split_off(unused)), rerun);
            if !complete {
                outcome?;
            }
        }
        self.value.get().cloned().ok_or_else(|| {
            let problem = "a layer did something else when it ran again; leave its mode and \
                           settings as they are until backward has ended";
            Error::invalid(NAME, problem)
        })
    }
}

/// `function(input)`, of whose work only `kept` stays in memory until backward.
pub(crate) fn recomputed(
    input: &Tensor,
    kept: KeptInput,
    function: Rc<Function>,
) -> Result<Tensor> {
    let (device, tracked, again) =
        (input.device().clone(), input.requires_grad(), Rc::clone(&function));
    let dropout: DropoutState = device.dropout_state();
    let layer = Scope::current().layer;
    let rerun = move || {
        let _scope = Scope { layer, ..Scope::current() }.enter();
        let input = if tracked { kept()?.with_dead_end() } else { kept()? };
        let later = device.replace_dropout_state(dropout);
        let outcome = with_grad_mode(true, || again(&input));
        device.replace_dropout_state(later);
        outcome.map(drop)
    };
    let call = Call { rerun: RefCell::new(Some(Box::new(rerun))), slots: RefCell::default() };
    // The second run's input is a plain tensor, and both must save the same ones.
    during(Run::First(Rc::new(call)), || function(&input.without_source())).0
}
