//! Trainable tensors.

mod converting;
mod reading;
mod staging;
mod storing;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::{Rc, Weak};

use reading::Form;
use staging::Staging;

use super::{
    Init, ParamHandle, Precision, Reader, Recipe, Region, Replicas, ShardedParam, Storage,
};
use crate::accel::{Binary, DType, Device};
use crate::error::ensure;
use crate::tensor::{BackwardObserver, Dims, Leaf, sum_gradients};
use crate::{Error, Result, Tensor};

/// An f32 tensor that training changes, with its gradient.
///
/// A clone is the same parameter, so giving one to two modules ties them. Its memory is taken at
/// its first use; if a layout has sharded it by then, a rank makes only its own part.
///
/// [`Lora`](crate::models::Lora) may store a frozen one as bf16 or as quantised blocks. Its values
/// are then widened for whoever asks, and unfreezing it or replacing its value makes it f32 again.
#[derive(Clone)]
pub struct Param(Rc<Inner>);

struct Inner {
    device: Device,
    shape: Dims,
    /// The box that is stored here, unless `staging` puts it in another stage.
    region: RefCell<Region>,
    staging: RefCell<Option<Staging>>,
    stored: RefCell<Stored>,
    /// The identity of the recipe that made `stored`, until its values change.
    made_from: RefCell<Option<String>>,
    /// The form of `stored`, or the one that it will be made in.
    storage: Cell<Storage>,
    /// Whether it becomes f32 at its next use. Unfreezing cannot fail, so it only sets this.
    widens: Cell<bool>,
    /// Whether its program chose no storage, and so may count on all that f32 allows.
    has_default_storage: Cell<bool>,
    version: Cell<u64>,
    /// A copy of `stored` in the dtype of its precision. See [`converting`].
    converted: RefCell<Option<Tensor>>,
    /// Whether a pass has kept such a copy, so that the next one is likely to need it.
    converts_ahead: Cell<bool>,
    trainable: Cell<bool>,
    /// With a factor that is not yet applied, so that clipping costs no pass over memory.
    gradient: RefCell<Option<(Tensor, f32)>>,
    scattered: RefCell<Option<Rc<dyn ShardedParam>>>,
    handle: RefCell<Option<(Weak<dyn ParamHandle>, usize)>>,
    reader: RefCell<Option<Rc<Reader>>>,
    precision: Cell<Precision>,
    unlike_replicas: RefCell<Vec<Rc<dyn Replicas>>>,
}

#[derive(Clone)]
enum Stored {
    Unmade(Recipe),
    Made(Tensor),
}

impl Param {
    /// A parameter whose first values are drawn from `init`. See [`Device::set_seed`].
    pub fn new(device: &Device, shape: &[usize], init: Init) -> Self {
        let recipe = Recipe::drawn(init, device.next_stream(), shape);
        Self::with_stored(device, shape, Stored::Unmade(recipe))
    }

    /// Like [`new`](Self::new), with `map` applied to each value that `init` draws.
    pub(crate) fn mapped(
        device: &Device,
        shape: &[usize],
        init: Init,
        map: impl Fn(f32) -> f32 + Sync + 'static,
    ) -> Self {
        let recipe = Recipe::drawn_and_mapped(init, device.next_stream(), shape, map);
        Self::with_stored(device, shape, Stored::Unmade(recipe))
    }

    /// A parameter that starts as a copy of `value`.
    pub fn from_tensor(value: &Tensor) -> Result<Self> {
        let stored = Stored::Made(value.copied_as(DType::F32)?);
        Ok(Self::with_stored(value.device(), value.shape(), stored))
    }

    fn with_stored(device: &Device, shape: &[usize], stored: Stored) -> Self {
        Self(Rc::new(Inner {
            device: device.clone(),
            shape: shape.into(),
            region: RefCell::new(Region::whole(shape)),
            staging: RefCell::default(),
            stored: RefCell::new(stored),
            made_from: RefCell::default(),
            storage: Cell::new(Storage::F32),
            widens: Cell::new(false),
            has_default_storage: Cell::new(true),
            version: Cell::new(0),
            converted: RefCell::default(),
            converts_ahead: Cell::new(false),
            trainable: Cell::new(true),
            gradient: RefCell::default(),
            scattered: RefCell::default(),
            handle: RefCell::default(),
            reader: RefCell::default(),
            unlike_replicas: RefCell::default(),
            precision: Cell::new(Precision { read: DType::F32, reduced: DType::F32 }),
        }))
    }

    /// The shape of the whole parameter, however it is sharded.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The count of elements in the whole parameter.
    pub fn numel(&self) -> usize {
        // A shape that is too large is reported when the value is made.
        self.shape().iter().copied().fold(1, usize::saturating_mul)
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The tensor to compute with. Gradients flow from it to this parameter.
    ///
    /// Under FSDP it is gathered, and can be read only while the wrapped model is being called.
    /// Under tensor parallelism it may be this rank's piece.
    pub fn value(&self) -> Result<Tensor> {
        self.read(Form::Converted)
    }

    /// The part of the value that this rank stores, which is empty if it belongs to another stage of
    /// a pipeline. Later updates do not change the result.
    pub fn local_value(&self) -> Result<Tensor> {
        self.0.decode(&self.0.stored_value()?, DType::F32)
    }

    /// The gradient of the part that this rank stores, if it has had one since it was cleared.
    pub fn local_grad(&self) -> Result<Option<Tensor>> {
        let gradient = self.0.take_stored_gradient()?;
        self.0.gradient.replace(gradient.clone().map(|gradient| (gradient, 1.0)));
        Ok(gradient)
    }

    /// The whole value. If it is sharded, every rank must call this.
    pub fn full_value(&self) -> Result<Tensor> {
        self.gathered(self.local_value()?)
    }

    /// The whole gradient, if there is one. If it is sharded, every rank must call this.
    pub fn full_grad(&self) -> Result<Option<Tensor>> {
        self.local_grad()?.map(|local| self.gathered(local)).transpose()
    }

    fn gathered(&self, local: Tensor) -> Result<Tensor> {
        match self.scattered() {
            Some(scattered) => scattered.gather(local),
            None => Ok(local),
        }
    }

    /// Replaces the value. Each rank passes the whole of it, and keeps its own part.
    pub fn assign(&self, whole: &Tensor) -> Result<()> {
        let fits = whole.shape() == self.shape() && whole.device() == self.device();
        ensure!(fits, "assign", "{whole:?} does not have the shape and device of {self:?}");
        let local = self.region().of(&whole.detach())?.copied_as(DType::F32)?;
        self.set_local_value(local);
        Ok(())
    }

    /// Clears the gradient, and frees its memory.
    pub fn zero_grad(&self) {
        self.0.gradient.take();
        // A layout holds the gradients whose reduction was deferred.
        if let Ok(Some((handle, slot))) = self.0.handle() {
            handle.take_gradient(slot);
        }
    }

    /// Whether it gets gradients. A new parameter does.
    pub fn is_trainable(&self) -> bool {
        self.0.trainable.get()
    }

    /// Freezes or unfreezes it. A frozen parameter has no gradient, and no optimizer changes it.
    pub fn set_trainable(&self, trainable: bool) {
        self.0.trainable.set(trainable);
        self.0.converted.take();
        if trainable {
            self.forget_source();
            self.widen();
        } else {
            self.zero_grad();
        }
    }

    /// An id that all clones share, and no other living parameter has.
    pub(crate) fn id(&self) -> *const () {
        Rc::as_ptr(&self.0).cast()
    }

    pub(crate) fn set_recipe(&self, recipe: Recipe) {
        self.forget_source();
        self.0.store(Stored::Unmade(recipe));
    }

    /// Takes the recipe or the value of `other`, which is f32, unsharded and of this shape.
    pub(crate) fn start_as(&self, other: &Self) {
        self.0.made_from.replace(other.source_identity());
        self.0.store(other.0.stored.borrow().clone());
    }

    /// Replaces the stored box with an f32 tensor of its shape.
    pub(crate) fn set_local_value(&self, local: Tensor) {
        self.forget_source();
        self.0.made_from.take();
        self.0.storage.set(Storage::F32);
        self.0.store(Stored::Made(local));
    }

    pub(crate) fn region(&self) -> Region {
        self.0.stored_region()
    }

    pub(crate) fn precision(&self) -> Precision {
        self.0.precision.get()
    }

    pub(crate) fn set_precision(&self, precision: Precision) {
        self.0.precision.set(precision);
        self.0.converted.take();
    }

    pub(crate) fn has_reader(&self) -> bool {
        self.0.reader.borrow().is_some()
    }

    /// Whether no layout or precision has taken it over.
    pub(crate) fn is_read_plainly(&self) -> bool {
        !self.has_reader()
            && !self.has_handle()
            && !self.is_staged()
            && self.precision().read == DType::F32
    }

    pub(crate) fn set_reader(&self, reader: Rc<Reader>) {
        self.0.reader.replace(Some(reader));
    }

    /// `None` once the value has been made.
    pub(crate) fn recipe_identity(&self) -> Option<String> {
        match &*self.0.stored.borrow() {
            Stored::Unmade(recipe) => Some(recipe.identity.clone()),
            Stored::Made(_) => None,
        }
    }

    /// The identity of its recipe, for as long as it has that recipe's values.
    pub(crate) fn source_identity(&self) -> Option<String> {
        self.recipe_identity().or_else(|| self.0.made_from.borrow().clone())
    }

    /// The [stored value](Self::stored_value), for the caller to change in place before anything
    /// else reads it.
    pub(crate) fn local_value_to_update(&self) -> Result<Tensor> {
        self.stored_value()?;
        let shared =
            matches!(&*self.0.stored.borrow(), Stored::Made(local) if !local.is_exclusive());
        let local = self.stored_value()?;
        let local = if shared { local.copied()? } else { local };
        self.0.made_from.take();
        self.0.store(Stored::Made(local.clone()));
        Ok(local)
    }

    /// The stored gradient, which is to be multiplied by the factor beside it.
    pub(crate) fn unscaled_grad(&self) -> Option<(Tensor, f32)> {
        self.0.gradient.borrow().clone()
    }

    pub(crate) fn take_local_grad(&self) -> Result<Option<Tensor>> {
        self.0.take_stored_gradient()
    }

    pub(crate) fn scale_grad(&self, factor: f32) {
        if let Some((_, scale)) = &mut *self.0.gradient.borrow_mut() {
            *scale *= factor;
        }
    }

    pub(crate) fn add_local_grad(&self, new: Tensor) -> Result<()> {
        let total = match self.0.take_stored_gradient()? {
            Some(earlier) => sum_gradients(earlier, new)?,
            None => new,
        };
        self.0.gradient.replace(Some((total, 1.0)));
        Ok(())
    }

    pub(crate) fn local_shape(&self) -> Dims {
        self.region().size
    }

    /// Keeps only `len` indices of the stored box's dimension `dim`, from `start` on.
    pub(crate) fn keep_only(
        &self,
        (dim, start, len): (usize, usize, usize),
        scattered: Rc<dyn ShardedParam>,
    ) -> Result<()> {
        let stored = self.0.stored.borrow().clone();
        if let Stored::Made(local) = stored
            && self.is_held()
        {
            let kept = self.0.storage.get().narrow(&local, &self.region(), (dim, start, len))?;
            self.0.store(Stored::Made(kept));
        }
        let mut region = self.0.region.borrow_mut();
        region.offset[dim] += start;
        region.size[dim] = len;
        self.0.scattered.replace(Some(scattered));
        self.zero_grad();
        Ok(())
    }

    pub(crate) fn scattered(&self) -> Option<Rc<dyn ShardedParam>> {
        self.0.scattered.borrow().clone()
    }

    pub(crate) fn unlike_replicas(&self) -> Vec<Rc<dyn Replicas>> {
        self.0.unlike_replicas.borrow().clone()
    }

    pub(crate) fn add_unlike_replicas(&self, replicas: Rc<dyn Replicas>) {
        self.0.unlike_replicas.borrow_mut().push(replicas);
    }

    pub(crate) fn has_handle(&self) -> bool {
        self.0.handle.borrow().is_some()
    }

    pub(crate) fn set_handle(&self, handle: Weak<dyn ParamHandle>, slot: usize) {
        self.0.handle.replace(Some((handle, slot)));
        self.zero_grad();
    }
}

impl PartialEq for Param {
    /// Whether they are the same parameter.
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Param({:?})", self.shape())
    }
}

impl Inner {
    fn store(&self, stored: Stored) {
        self.stored.replace(stored);
        self.converted.take();
        self.version.set(self.version.get() + 1);
    }

    fn handle(&self) -> Result<Option<(Rc<dyn ParamHandle>, usize)>> {
        let Some((handle, slot)) = &*self.handle.borrow() else { return Ok(None) };
        let gone =
            || Error::invalid("parameter", "the data-parallel model that held it was dropped");
        Ok(Some((handle.upgrade().ok_or_else(gone)?, *slot)))
    }

    fn take_stored_gradient(&self) -> Result<Option<Tensor>> {
        let Some((gradient, scale)) = self.gradient.take() else { return Ok(None) };
        if scale == 1.0 {
            return Ok(Some(gradient));
        }
        let gradient = gradient.into_exclusive()?;
        gradient.update(Binary::Mul, &Tensor::full(&self.device, scale, &[])?)?;
        Ok(Some(gradient))
    }
}

impl Leaf for Inner {
    fn take_gradient(&self) -> Result<Option<Tensor>> {
        match self.handle()? {
            Some((handle, slot)) => Ok(handle.take_gradient(slot)),
            None => self.take_stored_gradient(),
        }
    }

    fn put_gradient(&self, gradient: Tensor) -> Result<()> {
        match self.handle()? {
            Some((handle, slot)) => handle.put_gradient(slot, gradient),
            None => drop(self.gradient.replace(self.trainable.get().then_some((gradient, 1.0)))),
        }
        Ok(())
    }

    fn expect_gradient(&self) -> Option<Rc<dyn BackwardObserver>> {
        // A dropped handle is reported when the gradient arrives.
        let (handle, slot) = self.handle().ok()??;
        Some(handle.expect_gradient(slot))
    }

    fn gradient_complete(&self) -> Result<()> {
        self.converted.take();
        self.handle()?.map_or(Ok(()), |(handle, slot)| handle.gradient_complete(slot))
    }
}
