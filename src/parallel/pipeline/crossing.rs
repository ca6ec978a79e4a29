//! The tensors that cross a stage's two borders in one call of the model, and their gradients.

use std::cell::RefCell;
use std::rc::Rc;

use super::links::Neighbour;
use super::stage::Stage;
use crate::tensor::{BackwardObserver, Context, is_grad_enabled};
use crate::{DType, Result, Tensor};

pub(super) struct Crossings {
    /// The context around the call, whose inputs every stage has.
    outer_context: Context,
    /// Each tensor that arrived, after the one that stood for it while this rank held only shapes.
    received: Vec<(Tensor, Tensor)>,
    /// The tensors that were sent and need gradients.
    sent: Vec<Tensor>,
    returning: Rc<ReturningGradients>,
    /// An empty tensor that is older than all of the call's operations, so that backward reaches it
    /// just after them. `None` if no gradients are recorded.
    start: Option<Tensor>,
}

/// The gradients that backward gathers for the previous stage.
struct ReturningGradients {
    stage: Rc<Stage>,
    slots: RefCell<Vec<Slot>>,
}

struct Slot {
    shape: Vec<usize>,
    dtype: DType,
    gradient: Option<Tensor>,
}

impl Crossings {
    pub fn new(stage: &Rc<Stage>) -> Result<Self> {
        let returning =
            Rc::new(ReturningGradients { stage: Rc::clone(stage), slots: RefCell::default() });
        let start = is_grad_enabled().then(|| Tensor::zeros(stage.device(), &[0])).transpose()?;
        Ok(Self {
            outer_context: Context::current(),
            received: Vec::new(),
            sent: Vec::new(),
            start: start.map(|empty| empty.marked(returning.clone())),
            returning,
        })
    }

    /// What a stage goes on from: `hidden`, and the inputs that the model has put in the context.
    fn at_border(&self, hidden: &Tensor) -> Vec<Tensor> {
        let context = Context::current();
        let is_new = |input: &&Tensor| !self.outer_context.inputs().any(|outer| outer.is(input));
        [hidden].into_iter().chain(context.inputs().filter(is_new)).cloned().collect()
    }

    /// The previous stage's value for `hidden`, which has only its shape.
    pub fn receive(&mut self, hidden: &Tensor) -> Result<Tensor> {
        let stand_ins = self.at_border(hidden);
        let values = stand_ins.iter().map(|like| like.sibling(like.shape()));
        let values = values.collect::<Result<Vec<_>>>()?;
        self.returning.stage.links.receive(Neighbour::Previous, &values)?;
        for (stand_in, value) in stand_ins.into_iter().zip(values) {
            let value = value.with_piece(stand_in.piece().cloned());
            let value = if stand_in.requires_grad() { self.tracked(value) } else { value };
            self.received.push((stand_in, value));
        }
        Ok(self.value_of(hidden).clone())
    }

    /// `value`, with its gradient going back to the previous stage.
    fn tracked(&self, value: Tensor) -> Tensor {
        let Some(start) = self.start.as_ref().filter(|_| is_grad_enabled()) else { return value };
        let (returning, empty) = (Rc::clone(&self.returning), start.detach());
        let index = returning.slots.borrow().len();
        let slot = Slot { shape: value.shape().into(), dtype: value.dtype(), gradient: None };
        returning.slots.borrow_mut().push(slot);
        value.with_gradient("receive", &[start], move |dy, inputs| {
            returning.slots.borrow_mut()[index].gradient = Some(dy);
            inputs.add(0, || Ok(empty))
        })
    }

    fn value_of<'a>(&'a self, tensor: &'a Tensor) -> &'a Tensor {
        let found = self.received.iter().find(|(stand_in, _)| stand_in.is(tensor));
        found.map_or(tensor, |(_, value)| value)
    }

    /// The current context, with the values that have arrived for its inputs.
    pub fn context(&self) -> Context {
        Context::current().map_inputs(|input| self.value_of(input).clone())
    }

    pub fn send(&mut self, hidden: &Tensor) -> Result<()> {
        let tensors = self.at_border(hidden);
        self.sent = Vec::from_iter(tensors.iter().map(|tensor| self.value_of(tensor).clone()));
        self.received.clear();
        let values = self.sent.iter().map(|tensor| tensor.detach().contiguous());
        self.returning.stage.links.send(Neighbour::Next, values.collect::<Result<_>>()?)?;
        self.sent.retain(|tensor| tensor.requires_grad() && is_grad_enabled());
        Ok(())
    }

    /// The call's `output`, from which backward goes through this stage. On the last stage it follows
    /// the output's own history, and on the others it takes the next stage's gradients.
    pub fn joined_to(self, output: Tensor) -> Tensor {
        let Self { sent, start: Some(start), returning, .. } = self else { return output };
        let (stage, empty) = (Rc::clone(&returning.stage), start.detach());
        let forms = Vec::from_iter(sent.iter().map(|sent| (sent.dtype(), sent.shape().to_vec())));
        let inputs = Vec::from_iter([&start, &output].into_iter().chain(&sent));
        output.detach().with_gradient("stage", &inputs, move |dy, inputs| {
            inputs.add(0, || Ok(empty))?;
            inputs.add(1, || Ok(dy))?;
            if stage.is_last() {
                return Ok(());
            }
            let gradients = forms
                .iter()
                .map(|(dtype, shape)| Tensor::uninitialized(stage.device(), *dtype, shape));
            let gradients = gradients.collect::<Result<Vec<_>>>()?;
            stage.links.receive(Neighbour::Next, &gradients)?;
            (2..)
                .zip(gradients)
                .try_for_each(|(index, gradient)| inputs.add(index, || Ok(gradient)))
        })
    }
}

impl BackwardObserver for ReturningGradients {
    fn prepare(&self) -> Result<()> {
        self.stage.begin_backward()
    }

    fn begin(&self, _marks: usize) -> Result<()> {
        Ok(())
    }

    /// Backward has gone through the whole stage. An input that it did not reach gets zeros.
    fn cross_mark(&self) -> Result<()> {
        let to_send = |Slot { shape, dtype, gradient }| match gradient {
            Some(gradient) => gradient.contiguous(),
            None => Tensor::zeros(self.stage.device(), &shape)?.to_dtype(dtype),
        };
        let gradients = self.slots.take().into_iter().map(to_send).collect::<Result<_>>()?;
        self.stage.links.send(Neighbour::Previous, gradients)
    }

    fn finish(&self) -> Result<()> {
        self.stage.finish_backward()
    }

    fn abandon(&self) {
        self.stage.links.fail();
    }
}
