//! Buffers in a user's module: their names, state dicts, layouts and recomputation.

use gradmesh::checkpoint::{State, load_model_state, model_state};
use gradmesh::nn::{Buffer, Init, Layer, Module, Param, Sequential};
use gradmesh::parallel::{Ddp, Fsdp, Recompute, Style, parallelize};
use gradmesh::{DType, Device, Result, Tensor, parts};

use crate::support::{assert_fails, buffer_values, cpu, gradients, on_mesh};

/// Multiplies by its weight and by a factor that doubles at each call.
struct Doubling {
    weight: Param,
    factor: Buffer,
}

impl Doubling {
    fn new(device: &Device, factor: &Buffer) -> Layer<Self> {
        let weight = Param::new(device, &[1], Init::Constant(1.0));
        Layer::new(Self { weight, factor: factor.clone() })
    }
}

impl Module for Doubling {
    parts!(weight, factor);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let factor = self.factor.value()?;
        self.factor.assign(&factor.scale(2.0)?)?;
        x.mul(&factor)?.mul(&self.weight.value()?)
    }
}

fn buffer(device: &Device, value: f32) -> Result<Buffer> {
    Ok(Buffer::new(&Tensor::full(device, value, &[1])?))
}

/// Three layers, of which the last two share a buffer.
fn chain(device: &Device, first_value: f32) -> Result<Layer<Sequential>> {
    let (first, shared) = (buffer(device, first_value)?, buffer(device, 5.0)?);
    Ok(Sequential::new([&first, &shared, &shared].map(|factor| Doubling::new(device, factor))))
}

#[test]
fn a_state_dict_holds_each_buffer_once_as_it_was() -> Result<()> {
    let device = cpu();
    let model = chain(&device, 3.0)?;
    let state = model_state(&model)?;
    let names = Vec::from_iter(state.as_map()?.keys().map(String::as_str));
    assert_eq!(names, ["0.factor", "0.weight", "1.factor", "1.weight", "2.weight"]);
    model.forward(&Tensor::zeros(&device, &[1])?)?;
    assert_eq!(buffer_values(&model)?, [6.0, 20.0]);
    load_model_state(&model, &state)?;
    assert_eq!(buffer_values(&model)?, [3.0, 5.0]);
    Ok(())
}

#[test]
fn a_state_that_does_not_fit_changes_no_buffer() -> Result<()> {
    let device = cpu();
    let model = chain(&device, 3.0)?;
    let cases = [
        (None, "lacks"),
        (Some(Tensor::zeros(&device, &[2])?), "shape"),
        (Some(Tensor::from_ids(&device, &[1], &[1])?), "u32"),
        (Some(Tensor::zeros(&cpu(), &[1])?), "device"),
    ];
    for (replacement, cause) in cases {
        let mut entries = model_state(&chain(&device, 7.0)?)?.as_map()?.clone();
        match replacement {
            Some(tensor) => entries.insert("1.factor".into(), tensor.into()),
            None => entries.remove("1.factor"),
        };
        assert_fails(load_model_state(&model, &State::Map(entries)), &["1.factor", cause]);
        assert_eq!(buffer_values(&model)?, [3.0, 5.0]);
    }
    Ok(())
}

#[test]
fn an_assignment_keeps_the_shape_and_dtype_and_drops_the_gradient() -> Result<()> {
    let device = cpu();
    let factor = buffer(&device, 1.0)?;
    let tracked = Param::new(&device, &[1], Init::Constant(4.0)).value()?;
    factor.assign(&tracked.to_dtype(DType::BF16)?)?;
    let value = factor.value()?;
    assert_eq!((value.item()?, value.dtype(), value.requires_grad()), (4.0, DType::F32, false));
    assert_fails(factor.assign(&Tensor::zeros(&device, &[2])?), &["assign", "[2]", "[1]"]);
    assert_fails(factor.assign(&Tensor::from_ids(&device, &[1], &[1])?), &["assign", "u32"]);
    Ok(())
}

#[test]
fn recomputation_sees_the_first_runs_values_and_assigns_nothing() -> Result<()> {
    let device = cpu();
    let (whole, each) = (Recompute::new(), Recompute::new().layer("*"));
    for recomputations in [vec![&whole], vec![&each], vec![&whole, &each]] {
        let model = chain(&device, 3.0)?;
        for recompute in recomputations {
            recompute.apply(&model)?;
        }
        model.forward(&Tensor::full(&device, 1.0, &[1])?)?.backward()?;
        assert_eq!(gradients(&model)?, [3.0 * 5.0 * 10.0; 3]);
        assert_eq!(buffer_values(&model)?, [6.0, 20.0]);
    }
    Ok(())
}

#[test]
fn every_layout_starts_from_rank_0s_buffers() {
    for layout in ["ddp", "hsdp", "tp"] {
        on_mesh(&[("outer", 2), ("inner", 2)], |mesh| {
            let model = chain(mesh.device(), 1.0 + mesh.rank() as f32)?;
            match layout {
                "ddp" => drop(Ddp::new(mesh.world().clone()).apply(&model)?),
                "hsdp" => {
                    Fsdp::new(mesh.axis("inner")?).replicate(mesh.axis("outer")?).apply(&model)?;
                }
                _ => parallelize(&model, mesh.world().clone(), [("0", Style::on_shards())])?,
            }
            assert_eq!(buffer_values(&model)?, [1.0, 5.0], "{layout}");
            Ok(())
        });
    }
}

#[test]
fn ranks_whose_buffers_differ_in_shape_are_told_so() {
    on_mesh(&[("dp", 2)], |mesh| {
        let factor = Buffer::new(&Tensor::zeros(mesh.device(), &[1 + mesh.rank()])?);
        let wrapping = Ddp::new(mesh.axis("dp")?).apply(&Doubling::new(mesh.device(), &factor));
        assert_fails(wrapping.map(drop), &["differ in their model", "factor", "[2]"]);
        Ok(())
    });
}
