//! Tensor parallelism: ranks work on the same data, each with a part of a layer.

mod assignment;
mod boundary;
mod style;

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use assignment::{Assignment, Edges, Role};
use boundary::{Boundary, Siblings};
pub use style::{Layout, Style};

use super::agreement::{
    check_buffers_on_mesh, check_same, check_same_model, take_first_ranks_buffers,
    take_first_ranks_values,
};
use super::distribution::{Distribution, Spread};
use super::redistribute::{redistributed, with_summed_gradient};
use super::{Axis, replicas};
use crate::error::ensure;
use crate::nn::{Layer, Module, Param};
use crate::tensor::{is_grad_enabled, is_recomputing};
use crate::{Error, Result, Tensor};

/// Spreads the layers and parameters of `model` along `axis`, as `plan` says.
///
/// Each entry has a name, in which `*` stands for any run of characters but a dot, and must match
/// something; the empty name is the model itself. Parameters and buffers keep their names and take
/// rank 0's values, and dropout takes its seed. Call it before [`Ddp`](super::Ddp) or
/// [`Fsdp`](super::Fsdp), which use another axis.
///
/// ```
/// use gradmesh::nn::{Activation, Linear, Sequential};
/// use gradmesh::parallel::{DeviceMesh, Style, parallelize};
/// use gradmesh::{Result, Tensor, accel::Cpu, comms::run_local};
///
/// let shapes = run_local(2, |world| -> Result<Vec<usize>> {
///     let mesh = DeviceMesh::new(Cpu::shared_by(2)?, world, [("tp", 2)])?;
///     let (up, down) = (Linear::new(mesh.device(), 4, 7), Linear::new(mesh.device(), 7, 4));
///     let relu = Activation::new("relu", Tensor::relu);
///     let model = Sequential::new([up.erased(), relu.erased(), down.erased()]);
///     parallelize(&model, mesh.axis("tp")?, [("0", Style::column_wise()), ("2", Style::row_wise())])?;
///     model.forward(&Tensor::randn(mesh.device(), 0, &[3, 4])?)?.sum()?.backward()?;
///     Ok(up.weight.local_value()?.shape().to_vec())
/// })?;
/// assert_eq!(shapes.into_iter().collect::<Result<Vec<_>>>()?, [[4, 4], [3, 4]]);
/// # Ok::<(), gradmesh::Error>(())
/// ```
pub fn parallelize<M: Module + ?Sized>(
    model: &Layer<M>,
    axis: Axis,
    plan: impl IntoIterator<Item = (impl Into<String>, Style)>,
) -> Result<()> {
    let plan: Vec<_> = plan.into_iter().map(|(name, style)| (name.into(), style)).collect();
    apply(&model.erased(), &axis, &plan)
}

fn apply(model: &Layer, axis: &Axis, plan: &[(String, Style)]) -> Result<()> {
    let assignment = Assignment::new(model, axis.size(), plan)?;
    admit(model, axis, plan, &assignment)?;
    if axis.size() == 1 {
        return Ok(());
    }
    let open = Rc::new(Cell::new(0));
    for (name, param, role) in assignment.params() {
        let guard = assignment.is_in_a_cut_layer(name).then(|| (name.to_owned(), Rc::clone(&open)));
        give_role(param, axis, role.clone(), guard)?;
    }
    for param in model.parameters() {
        if *Distribution::of(&param).along(axis) == Spread::Replicate {
            replicas::register(&param, axis);
        }
    }
    let mut families: HashMap<&str, Rc<Siblings>> = HashMap::new();
    for (name, layer, edges) in assignment.layers() {
        let siblings = assignment.parent(name).map(|(parent_name, parent)| {
            Rc::clone(families.entry(parent_name).or_insert_with(|| {
                let siblings = Rc::new(Siblings::default());
                parent.add_hook(siblings.clone());
                siblings
            }))
        });
        let (Edges { given, needed, made, wanted }, axis) = (edges.clone(), axis.clone());
        let (name, open) = (format!("`{name}`"), Rc::clone(&open));
        layer.add_hook(Rc::new(Boundary {
            axis,
            name,
            given,
            needed,
            made,
            wanted,
            siblings,
            open,
        }));
    }
    Ok(())
}

/// Checks that the ranks agree, and makes their copies of the model equal.
fn admit(
    model: &Layer,
    axis: &Axis,
    plan: &[(String, Style)],
    assignment: &Assignment,
) -> Result<()> {
    const NAME: &str = "parallelize";
    for (name, param, _) in assignment.params() {
        ensure!(!param.has_reader(), NAME, "`{name}` is already parallelized; use one plan");
    }
    let mut params = model.named_parameters();
    for (name, param) in &params {
        ensure!(
            !param.has_handle() && !param.is_staged(),
            NAME,
            "`{name}` is already wrapped; call it before Ddp or Fsdp, and before a Pipeline"
        );
        let at_home = param.device() == axis.device();
        ensure!(at_home, NAME, "`{name}` is not on the mesh's device; build it on mesh.device()");
    }
    let buffers = model.named_buffers();
    check_buffers_on_mesh(NAME, axis, &buffers)?;
    let entries: Vec<String> =
        plan.iter().map(|(name, style)| format!("{name:?}: {style:?}")).collect();
    check_same(axis, "plan", &entries)?;
    check_same_model(std::slice::from_ref(axis), &params, &buffers)?;
    // Other masks on a replicated activation would make the ranks drift apart.
    let mut dropout = axis.device().dropout_state();
    let all = axis.exchange(bytemuck::bytes_of(&[dropout.seed, dropout.masks_drawn]))?;
    [dropout.seed, dropout.masks_drawn] = bytemuck::pod_read_unaligned(&all[0]);
    axis.device().replace_dropout_state(dropout);
    // An earlier plan has given each rank its own part of these.
    params.retain(|(_, param)| !param.has_reader());
    if axis.size() > 1 {
        take_first_ranks_values(axis, &params)?;
        take_first_ranks_buffers(axis, &buffers)?;
    }
    Ok(())
}

/// `guard` has the name of a parameter that only its layer may use, and the count of open layers.
fn give_role(
    param: &Param,
    axis: &Axis,
    role: Role,
    guard: Option<(String, Rc<Cell<usize>>)>,
) -> Result<()> {
    if let Role::Sharded(cut) = &role {
        Distribution::shard_param(param, axis, cut)?;
    }
    let axis = axis.clone();
    let read = move |value: Tensor| match &role {
        Role::Sharded(cut) => Ok(value.with_piece(Some(cut.marking(&axis)))),
        Role::OnShards => Ok(with_summed_gradient(&value, &axis)),
        Role::Sliced(cut) => {
            let (dim, start, len) = cut.piece(axis.rank());
            with_summed_gradient(&value, &axis).narrow(dim as isize, start, len)
        }
        Role::AddedOnce => redistributed(&value, &axis, &Spread::Replicate, &Spread::Partial),
    };
    param.set_reader(Rc::new(move |value| match &guard {
        // Nothing would sum its input's gradient, or its output.
        Some((name, open)) if open.get() == 0 && is_grad_enabled() && !is_recomputing() => Err(Error::invalid(
            "parallelize",
            format!("`{name}` is cut, and was read outside its layer; go through the layer's `forward` or `call`"),
        )),
        _ => read(value),
    }));
    Ok(())
}
