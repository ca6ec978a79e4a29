//! The hooks that confine a model's call to this rank's stage.
//!
//! Every rank runs the whole call. Outside its stage the device skips all work and keeps only
//! shapes, so the rank knows what will arrive, and how many masks of dropout were drawn before.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::crossing::Crossings;
use super::links::Links;
use super::partition::Block;
use super::state::ModelState;
use crate::accel::Skipping;
use crate::error::ensure;
use crate::nn::CallHook;
use crate::tensor::{Context, will_be_recomputed};
use crate::{Device, Error, Result, Tensor};

const NAME: &str = "Pipeline";

/// This rank's part of one model.
pub(super) struct Stage {
    pub links: Rc<Links>,
    pub state: ModelState,
    call: RefCell<Option<Call>>,
    /// Tells the parameters whether there is one.
    is_in_a_call: Rc<Cell<bool>>,
    /// How many calls of the model the present backward pass has yet to finish.
    open_backwards: Cell<usize>,
}

/// A call of the model that is under way.
struct Call {
    /// The stage whose code is running.
    reached: usize,
    /// How many further calls of the model are open inside it.
    nested: usize,
    crossings: Crossings,
}

impl Stage {
    pub fn new(links: Rc<Links>, state: ModelState, is_in_a_call: Rc<Cell<bool>>) -> Rc<Self> {
        Rc::new(Self {
            links,
            state,
            call: RefCell::default(),
            is_in_a_call,
            open_backwards: Cell::new(0),
        })
    }

    pub fn device(&self) -> &Device {
        self.links.axis.device()
    }

    fn index(&self) -> usize {
        self.links.axis.rank()
    }

    fn last_index(&self) -> usize {
        self.links.axis.size() - 1
    }

    pub fn is_last(&self) -> bool {
        self.index() == self.last_index()
    }

    /// A schedule does this once for all its passes, as it does the next.
    pub fn begin_backward(&self) -> Result<()> {
        self.links.check_in_step()?;
        let is_first = self.open_backwards.replace(self.open_backwards.get() + 1) == 0;
        if is_first && !self.links.is_scheduled() { self.state.start_gradients() } else { Ok(()) }
    }

    pub fn finish_backward(&self) -> Result<()> {
        self.open_backwards.set(self.open_backwards.get() - 1);
        if self.open_backwards.get() > 0 || self.links.is_scheduled() {
            return Ok(());
        }
        self.links.complete_all()?;
        self.state.finish_gradients()
    }

    /// Makes the device work or skip, for code of the stage `reached`.
    fn set_skipping(&self, reached: usize, is_in_a_block: bool) {
        self.device().set_skipping(match reached.cmp(&self.index()) {
            std::cmp::Ordering::Equal => Skipping::No,
            // What such code reads could steer this stage's own.
            std::cmp::Ordering::Less if !is_in_a_block => Skipping::RefusingReads,
            _ => Skipping::Yes,
        });
    }

    /// Takes the call on to the stage `target`, which goes on from `hidden`, at the block `name`.
    fn cross_to(&self, target: usize, mut hidden: Tensor, name: &str) -> Result<Tensor> {
        let mut call = self.call.borrow_mut();
        let Some(call) = &mut *call else {
            let problem = format!(
                "`{name}` was called outside a call of the model; go through the model's `forward` \
                 or `call`"
            );
            return Err(Error::invalid(NAME, problem));
        };
        ensure!(
            call.reached <= target,
            NAME,
            "`{name}` ran after a block of a later stage; list the blocks in the order of their use"
        );
        while call.reached < target {
            ensure!(
                !will_be_recomputed(),
                NAME,
                "a stage starts inside a recomputed layer, at `{name}`; recompute the blocks instead"
            );
            call.reached += 1;
            if call.reached == self.index() {
                self.set_skipping(call.reached, false);
                hidden = call.crossings.receive(&hidden)?;
            } else if call.reached == self.index() + 1 {
                call.crossings.send(&hidden)?;
            }
        }
        Ok(hidden)
    }

    /// What the call gives on this rank, where the last stage has computed `output`.
    fn result_of(&self, call: Call, output: Tensor) -> Result<Tensor> {
        ensure!(
            call.reached == self.last_index(),
            NAME,
            "the model's call ended in stage {}, and every call must pass through all blocks",
            call.reached
        );
        let needs_gradient = output.requires_grad();
        let output = match (self.links.is_scheduled(), self.is_last()) {
            (true, true) => output,
            (true, false) => placeholder_for(&output)?,
            (false, _) => self.broadcast(output)?,
        };
        Ok(if needs_gradient { call.crossings.joined_to(output) } else { output })
    }

    fn broadcast(&self, output: Tensor) -> Result<Tensor> {
        self.links.complete_all()?;
        let axis = &self.links.axis;
        let value = match self.is_last() {
            true => output.detach().contiguous()?,
            false => output.sibling(output.shape())?.with_piece(output.piece().cloned()),
        };
        axis.group().broadcast(vec![axis.span(&value)?], self.last_index())?.wait()?;
        self.state.share_buffers()?;
        Ok(if self.is_last() { output } else { value })
    }
}

/// Stands for the last stage's `output`, in no memory. Floats are NaN, so that nothing can be learnt
/// from them unnoticed.
fn placeholder_for(output: &Tensor) -> Result<Tensor> {
    let element = match output.dtype().is_float() {
        true => Tensor::full(output.device(), f32::NAN, &[])?.to_dtype(output.dtype())?,
        false => Tensor::from_ids(output.device(), &[0], &[])?,
    };
    Ok(element.broadcast_to(output.shape())?.with_piece(output.piece().cloned()))
}

impl CallHook for Stage {
    fn before(self: Rc<Self>, input: Tensor) -> Result<Tensor> {
        if let Some(call) = &mut *self.call.borrow_mut() {
            call.nested += 1;
            return Ok(input);
        }
        self.links.check_in_step()?;
        let is_alone = !self.device().is_skipping();
        ensure!(is_alone, NAME, "the model was called inside another pipeline's model");
        self.call.replace(Some(Call { reached: 0, nested: 0, crossings: Crossings::new(&self)? }));
        self.is_in_a_call.set(true);
        self.set_skipping(0, false);
        Ok(input)
    }

    fn after(self: Rc<Self>, output: Result<Tensor>) -> Result<Tensor> {
        if let Some(call) = self.call.borrow_mut().as_mut().filter(|call| call.nested > 0) {
            call.nested -= 1;
            return output;
        }
        self.device().set_skipping(Skipping::No);
        self.is_in_a_call.set(false);
        let Some(call) = self.call.take() else { return output };
        // The other stages may not have this error, and would take the next call for this one.
        output.and_then(|output| self.result_of(call, output)).inspect_err(|_| self.links.fail())
    }
}

/// Surrounds each call of a block.
pub(super) struct BlockHook {
    owner: Rc<Stage>,
    name: String,
    stage: usize,
    next_stage: usize,
    /// The contexts to go back to, while the block has one with the values that arrived.
    outer_contexts: RefCell<Vec<Context>>,
}

impl BlockHook {
    pub fn install(block: Block, owner: &Rc<Stage>) {
        let Block { name, layer, stage, next_stage } = block;
        let (owner, outer_contexts) = (Rc::clone(owner), RefCell::default());
        layer.add_hook(Rc::new(Self { owner, name, stage, next_stage, outer_contexts }));
    }
}

impl CallHook for BlockHook {
    fn before(self: Rc<Self>, input: Tensor) -> Result<Tensor> {
        let input = self.owner.cross_to(self.stage, input, &self.name)?;
        self.owner.set_skipping(self.stage, true);
        let context = self.owner.call.borrow().as_ref().map(|call| call.crossings.context());
        self.outer_contexts.borrow_mut().extend(context.map(Context::replace_current));
        Ok(input)
    }

    fn after(self: Rc<Self>, output: Result<Tensor>) -> Result<Tensor> {
        self.outer_contexts.borrow_mut().pop().map(Context::replace_current);
        let output = self.owner.cross_to(self.next_stage, output?, &self.name)?;
        self.owner.set_skipping(self.next_stage, false);
        Ok(output)
    }
}
