//! The handle through which a module is called, named and parallelised.

use std::any::{Any, TypeId, type_name};
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ops::Deref;
use std::rc::Rc;

use super::{Buffer, CallHook, Entry, InputKeeper, Module, Param, Parts};
use crate::error::ensure;
use crate::tensor::{Scope, is_grad_enabled, recomputed};
use crate::{Result, Tensor};

/// A [`Module`] in a model. It dereferences to the module, and prints as the model's structure.
///
/// A clone is the same layer. `Layer` with no type holds any module.
pub struct Layer<M: ?Sized = dyn Module> {
    module: Rc<M>,
    shared: Rc<Shared>,
}

struct Shared {
    module: Rc<dyn Module>,
    type_id: TypeId,
    type_name: &'static str,
    training: Cell<bool>,
    /// The innermost first.
    hooks: RefCell<Vec<Rc<dyn CallHook>>>,
    /// Present if backward is to run `forward` again.
    keeper: RefCell<Option<Rc<InputKeeper>>>,
    /// See [`Recompute::assume_pure`](crate::parallel::Recompute::assume_pure).
    is_pure: Cell<bool>,
}

impl<M: Module> Layer<M> {
    /// Wraps `module`.
    pub fn new(module: M) -> Self {
        let module = Rc::new(module);
        let shared = Shared {
            module: module.clone(),
            type_id: TypeId::of::<M>(),
            type_name: type_name::<M>(),
            training: Cell::new(true),
            hooks: RefCell::default(),
            keeper: RefCell::default(),
            is_pure: Cell::new(false),
        };
        Self { module, shared: Rc::new(shared) }
    }

    /// Wraps one of the library's own modules, which recomputation may take for pure.
    pub(crate) fn pure(module: M) -> Self {
        let layer = Self::new(module);
        layer.assume_pure();
        layer
    }
}

impl<M: Module + ?Sized> Layer<M> {
    /// Runs the module's `forward`, with whatever a parallel layout has put around it.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let Some(keep) = self.shared.keeper.borrow().clone().filter(|_| is_grad_enabled()) else {
            return self.hooked(input, M::forward, CallHook::after);
        };
        let (module, is_pure) = (Rc::clone(&self.shared.module), self.shared.is_pure.get());
        let method = |_: &M, input: &Tensor| {
            recomputed(input, keep(input)?, Rc::new(move |x| module.forward(x)), is_pure)
        };
        self.hooked(input, method, CallHook::after)
    }

    /// Like [`forward`](Self::forward), for another of the module's methods, such as one that takes
    /// more arguments. A layout does not see a method that is called on the module directly.
    pub fn call(
        &self,
        input: &Tensor,
        method: impl FnOnce(&M, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.check_callable()?;
        self.hooked(input, method, CallHook::after)
    }

    /// [`call`](Self::call) for a method that turns the layer's outputs into losses, which tensor
    /// parallelism then leaves as they are.
    pub(crate) fn call_for_loss(
        &self,
        input: &Tensor,
        method: impl FnOnce(&M, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.check_callable()?;
        self.hooked(input, method, CallHook::after_loss)
    }

    fn check_callable(&self) -> Result<()> {
        ensure!(
            !(self.is_recomputed() && is_grad_enabled()),
            "Recompute",
            "only the `forward` of {} can be recomputed; choose layers inside it",
            self.module_name()
        );
        Ok(())
    }

    fn hooked(
        &self,
        input: &Tensor,
        method: impl FnOnce(&M, &Tensor) -> Result<Tensor>,
        after: fn(Rc<dyn CallHook>, Result<Tensor>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let starts_pass = Scope::current().layer.is_null() && is_grad_enabled();
        let _scope = self.scope().enter();
        if starts_pass && input.kernels().prefers_large_calls() {
            Param::convert_ahead(input.device(), &self.parameters())?;
        }
        let hooks = self.shared.hooks.borrow().clone();
        let mut entered = hooks.len();
        let input = hooks.iter().rev().try_fold(input.clone(), |input, hook| {
            Rc::clone(hook).before(input).inspect(|_| entered -= 1)
        });
        let output = input.and_then(|input| method(&self.module, &input));
        hooks
            .into_iter()
            .skip(entered)
            .fold(output, |output, hook| after(hook, output))
            .inspect(Tensor::note_cut)
    }

    /// The same layer, with its module's type forgotten.
    pub fn erased(&self) -> Layer {
        Layer { module: Rc::clone(&self.shared.module), shared: Rc::clone(&self.shared) }
    }

    /// Every parameter in it, each with its dotted name. A tied one comes once, by its first name.
    pub fn named_parameters(&self) -> Vec<(String, Param)> {
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        self.walk("", &mut |name, entry| match entry {
            Entry::Param(param) if seen.insert(param.id()) => {
                found.push((name.into(), param.clone()))
            }
            _ => {}
        });
        found
    }

    /// Every parameter in it, each once.
    pub fn parameters(&self) -> Vec<Param> {
        self.named_parameters().into_iter().map(|(_, param)| param).collect()
    }

    /// Every buffer in it, each with its dotted name. A shared one comes once, by its first name.
    pub fn named_buffers(&self) -> Vec<(String, Buffer)> {
        let (mut found, mut seen) = (self.buffers_under_all_names(), HashSet::new());
        found.retain(|(_, buffer)| seen.insert(buffer.id()));
        found
    }

    /// Like [`named_buffers`](Self::named_buffers), but a shared one comes once for each name.
    pub(crate) fn buffers_under_all_names(&self) -> Vec<(String, Buffer)> {
        let mut found = Vec::new();
        for (prefix, layer) in self.layers_with_prefixes() {
            for (name, buffer) in Parts::of(&*layer.module).buffers {
                found.push((format!("{prefix}{name}"), buffer));
            }
        }
        found
    }

    /// The count of elements in all its parameters.
    pub fn parameter_count(&self) -> usize {
        self.parameters().iter().map(Param::numel).fold(0, usize::saturating_add)
    }

    /// Freezes or unfreezes every parameter in it.
    pub fn set_trainable(&self, trainable: bool) {
        self.parameters().iter().for_each(|param| param.set_trainable(trainable));
    }

    /// Puts it and every layer in it in training mode, which they start in.
    pub fn train(&self) {
        self.set_mode(true);
    }

    /// Puts it and every layer in it in evaluation mode.
    pub fn eval(&self) {
        self.set_mode(false);
    }

    /// Whether it is in training mode.
    pub fn is_training(&self) -> bool {
        self.shared.training.get()
    }

    /// Runs `work` in evaluation mode, and then gives each layer in it the mode that it had.
    pub(crate) fn in_eval_mode<T>(&self, work: impl FnOnce() -> T) -> T {
        let layers = self.layers_with_prefixes().into_iter();
        let modes = Vec::from_iter(layers.map(|(_, layer)| (layer.is_training(), layer)));
        self.eval();
        let result = work();
        // Outer layers come first, since a module's `set_training` may set the layers in it.
        for (was_training, layer) in modes {
            layer.set_mode_alone(was_training);
        }
        result
    }

    /// Leaves the layers in it as they are.
    fn set_mode_alone(&self, training: bool) {
        self.shared.training.set(training);
        self.module.set_training(training);
    }

    fn set_mode(&self, training: bool) {
        self.set_mode_alone(training);
        for (_, entry) in self.entries() {
            if let Entry::Layer(inner) = entry {
                inner.set_mode(training);
            }
        }
    }

    pub(crate) fn downcast<N: Module>(&self) -> Option<Layer<N>> {
        let module = (Rc::clone(&self.shared.module) as Rc<dyn Any>).downcast().ok()?;
        Some(Layer { module, shared: Rc::clone(&self.shared) })
    }

    /// The same layer, with its module behind a trait.
    pub(crate) fn viewed<N: ?Sized>(self, view: impl FnOnce(Rc<M>) -> Rc<N>) -> Layer<N> {
        Layer { module: view(self.module), shared: self.shared }
    }

    pub(crate) fn entries(&self) -> Vec<(String, Entry)> {
        Parts::of(&*self.shared.module).entries
    }

    /// This layer and every layer in it, each with the prefix of its parts' dotted names.
    pub(crate) fn layers_with_prefixes(&self) -> Vec<(String, Layer)> {
        let mut layers = vec![(String::new(), self.erased())];
        self.walk("", &mut |name, entry| {
            if let Entry::Layer(layer) = entry {
                layers.push((format!("{name}."), layer.clone()));
            }
        });
        layers
    }

    /// Visits everything in it by its dotted name, each layer before its own parts.
    pub(crate) fn walk(&self, prefix: &str, visit: &mut dyn FnMut(&str, &Entry)) {
        for (name, entry) in self.entries() {
            let name = format!("{prefix}{name}");
            visit(&name, &entry);
            if let Entry::Layer(inner) = entry {
                inner.walk(&format!("{name}."), visit);
            }
        }
    }

    pub(crate) fn module_type(&self) -> TypeId {
        self.shared.type_id
    }

    /// The name of the module's type, with no path or type arguments.
    pub(crate) fn module_name(&self) -> &'static str {
        let path = self.shared.type_name.split('<').next().unwrap_or_default();
        path.rsplit("::").next().unwrap_or_default()
    }

    pub(crate) fn id(&self) -> *const () {
        Rc::as_ptr(&self.shared).cast()
    }

    /// The current scope, within this layer.
    pub(super) fn scope(&self) -> Scope {
        Scope { layer: self.id(), ..Scope::current() }
    }

    pub(super) fn has_hooks(&self) -> bool {
        !self.shared.hooks.borrow().is_empty()
    }

    pub(crate) fn set_recomputed(&self, keeper: Rc<InputKeeper>) {
        self.shared.keeper.replace(Some(keeper));
    }

    pub(crate) fn assume_pure(&self) {
        self.shared.is_pure.set(true);
    }

    pub(crate) fn is_recomputed(&self) -> bool {
        self.shared.keeper.borrow().is_some()
    }

    /// Puts `hook` around all that is already there.
    pub(crate) fn add_hook(&self, hook: Rc<dyn CallHook>) {
        self.shared.hooks.borrow_mut().push(hook);
    }
}

impl<M: ?Sized> Clone for Layer<M> {
    fn clone(&self) -> Self {
        Self { module: Rc::clone(&self.module), shared: Rc::clone(&self.shared) }
    }
}

impl<M: ?Sized> Deref for Layer<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.module
    }
}
