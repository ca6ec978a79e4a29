//! Reading a checkpoint's tensors in any layout.

use std::fmt;
use std::path::Path;
use std::rc::Rc;

use super::boxes::Area;
use super::elements::{Number, convert, device_type};
use super::manifest::TensorEntry;
use super::outline::joined;
use super::search::read_any_save;
use super::source::Source;
use super::{Ranks, State};
use crate::nn::Param;
use crate::parallel::{DTensor, check_same};
use crate::text_file::bad_file;
use crate::{DType, Device, Error, Result, Tensor};

/// The tree that was saved in `folder`, with each tensor [`Stored`]: none has been read yet.
///
/// [`load_model_state`](super::load_model_state) and
/// [`load_optimizer_state`](super::load_optimizer_state) then read only this rank's boxes, and
/// [`State::full`] reads whole tensors. All `ranks` make each of these calls. What a rank's disk
/// lacks, or cannot read, comes from a rank that has it.
///
/// For shards that PyTorch wrote, the tree has two levels: a name is split at its first dot.
pub fn open(folder: impl AsRef<Path>, ranks: impl Into<Ranks>) -> Result<State> {
    Ok(tree_of(&whole_save(folder.as_ref(), &ranks.into())?))
}

/// Replaces each value of `state` with the one saved at its place, keeping each tensor's type and
/// layout. Whatever else was saved is not read. All `ranks` call it.
///
/// After an error, nothing has changed.
pub fn load(folder: impl AsRef<Path>, state: &mut State, ranks: impl Into<Ranks>) -> Result<()> {
    let source = whole_save(folder.as_ref(), &ranks.into())?;
    if let Some(world) = &source.ranks.world {
        let mut names = Vec::new();
        list_leaves(state, None, &mut names);
        check_same(world, "state", &names)?;
    }
    *state = filled(state, Some(&tree_of(&source)), None, &source)?;
    Ok(())
}

fn whole_save(folder: &Path, ranks: &Ranks) -> Result<Rc<Source>> {
    read_any_save(folder, ranks, Ok).map_err(|unusable| unusable.error)
}

pub(crate) fn tree_of(source: &Rc<Source>) -> State {
    let stored =
        |name: &str| State::Stored(Stored { source: Rc::clone(source), name: name.into() });
    source.folder.manifest.state.to_state(&stored)
}

fn list_leaves(state: &State, name: Option<&str>, names: &mut Vec<String>) {
    match state.children() {
        Some(children) => {
            children
                .iter()
                .for_each(|(key, child)| list_leaves(child, Some(&joined(name, key)), names));
        }
        None => names.push(format!("`{}` as {}", name.unwrap_or_default(), state.kind())),
    }
}

/// `like`, with the values of `saved`, which is at the same place of the checkpoint.
fn filled(
    like: &State,
    saved: Option<&State>,
    name: Option<&str>,
    source: &Rc<Source>,
) -> Result<State> {
    let shown = name.unwrap_or_default();
    let refuse = |problem: String| Err(bad_file("checkpoint", &source.folder.path, problem));
    match like {
        State::Map(entries) => {
            let each = entries.iter().map(|(key, child)| {
                let saved = saved.and_then(|saved| saved.get(key).ok());
                Ok((key.clone(), filled(child, saved, Some(&joined(name, key)), source)?))
            });
            return each.collect::<Result<_>>().map(State::Map);
        }
        State::List(items) => {
            let saved = saved.and_then(|saved| saved.as_list().ok());
            if let Some(count) = saved.map(Vec::len).filter(|&count| count != items.len()) {
                return refuse(format!("`{shown}` has {count} items, not {}", items.len()));
            }
            let each = items.iter().enumerate().map(|(index, child)| {
                filled(child, saved.map(|all| &all[index]), Some(&joined(name, index)), source)
            });
            return each.collect::<Result<_>>().map(State::List);
        }
        _ => {}
    }
    // By its name, a tensor is found however the keys above it were cut.
    let named = source.folder.manifest.tensors.contains_key(shown);
    let named = named.then(|| State::Stored(Stored { source: source.clone(), name: shown.into() }));
    match (like, saved.or(named.as_ref())) {
        (_, None) => refuse(format!("it has no `{shown}`")),
        (State::Tensor(like), Some(State::Stored(stored))) => {
            stored.read_like(like).map(Into::into)
        }
        (State::Stored(_), Some(State::Stored(stored))) => stored.read().map(Into::into),
        (State::Integer(_) | State::Float(_), Some(State::Stored(stored))) => {
            stored.read_number(matches!(like, State::Integer(_)))
        }
        (_, Some(saved)) if saved.kind() == like.kind() => Ok(saved.clone()),
        (_, Some(saved)) => refuse(format!("`{shown}` is {}, not {}", saved.kind(), like.kind())),
    }
}

/// A tensor that is still in its checkpoint. All the ranks that opened that make each read.
#[derive(Clone)]
pub struct Stored {
    source: Rc<Source>,
    name: String,
}

impl Stored {
    fn entry(&self) -> &TensorEntry {
        &self.source.folder.manifest.tensors[&self.name]
    }

    /// The global shape.
    pub fn shape(&self) -> &[usize] {
        &self.entry().shape
    }

    /// The type in which [`read`](Self::read) gives it. Of PyTorch's other types, floats become
    /// f32 and integers u32.
    pub fn dtype(&self) -> DType {
        device_type(self.entry().dtype).unwrap_or(DType::F32)
    }

    /// The whole tensor.
    pub fn read(&self) -> Result<Tensor> {
        self.read_area(&Area::whole(self.shape()), self.dtype(), &self.source.ranks.device)
    }

    /// Reads this rank's box of the tensor, with the type, device and layout of `like`.
    pub(super) fn read_like(&self, like: &DTensor) -> Result<DTensor> {
        let fits = match self.shape() == like.shape() {
            true => Ok(()),
            false => {
                Err(self.unfit(format!("has shape {:?}, not {:?}", self.shape(), like.shape())))
            }
        };
        self.source.ranks.agree(fits)?;
        let local = like.to_local();
        like.with_values(self.read_area(&like.region().into(), local.dtype(), local.device())?)
    }

    /// Reads, as f32, the box that `param` stores on this rank. `param` has this tensor's shape.
    pub(super) fn box_stored_by(&self, param: &Param) -> Result<Tensor> {
        self.read_area(&param.region().into(), DType::F32, param.device())
    }

    fn read_area(&self, area: &Area, dtype: DType, device: &Device) -> Result<Tensor> {
        let read = self.source.read(&self.name, area).and_then(|bytes| {
            let bytes = convert(bytes, self.entry().dtype, dtype).map_err(|why| self.unfit(why))?;
            Tensor::from_bytes(device, dtype, &bytes, &area.size)
        });
        self.source.ranks.agree(read)
    }

    /// PyTorch's shards can hold a number only as a tensor.
    fn read_number(&self, whole_number: bool) -> Result<State> {
        let area = Area::whole(self.shape());
        if area.numel() != 1 {
            return Err(self.unfit(format!("has shape {:?}, and is no number", self.shape())));
        }
        let bytes = self.source.ranks.agree(self.source.read(&self.name, &area))?;
        let exact = match Number::read(self.entry().dtype, &bytes) {
            Number::Float(value) if !whole_number => return Ok(value.into()),
            Number::Integer(value) if !whole_number => return Ok((value as f64).into()),
            Number::Float(value) => (value.fract() == 0.0).then_some(value as i128),
            Number::Integer(value) => Some(value),
        };
        let integer = exact.and_then(|value| i64::try_from(value).ok());
        integer.map(Into::into).ok_or_else(|| self.unfit("is no integer of 64 bits".into()))
    }

    fn unfit(&self, problem: String) -> Error {
        let problem = format!("`{}` {problem}", self.name.escape_debug());
        bad_file("checkpoint", &self.source.folder.path, problem)
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stored({})", self.entry())
    }
}
