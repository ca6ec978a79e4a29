//! Comparisons that end an example with an error when they fail.

use gradmesh::nn::{Layer, Module};
use gradmesh::parallel::DeviceMesh;
use gradmesh::{Error, Result, Tensor};

pub fn require(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid("comparison", format!("it fails for {what}"))) }
}

pub fn require_close(what: &str, found: &Tensor, expected: &Tensor) -> Result<()> {
    let close = |(a, b): (f32, f32)| (a - b).abs() <= 2e-5 * b.abs().max(1.0);
    let holds = found.shape() == expected.shape()
        && found.to_vec()?.into_iter().zip(expected.to_vec()?).all(close);
    require(holds, what)
}

/// Compares the whole values and gradients of two models' parameters, by name.
pub fn require_same_parameters<M: Module>(found: &Layer<M>, expected: &Layer<M>) -> Result<()> {
    let (found, expected) = (found.named_parameters(), expected.named_parameters());
    require(
        found.iter().map(|named| &named.0).eq(expected.iter().map(|named| &named.0)),
        "the names",
    )?;
    for ((name, found), (_, expected)) in found.iter().zip(&expected) {
        require_close(name, &found.full_value()?, &expected.full_value()?)?;
        match (found.full_grad()?, expected.full_grad()?) {
            (Some(found), Some(expected)) => {
                require_close(&format!("{name}'s gradient"), &found, &expected)?
            }
            (found, expected) => {
                require(found.is_none() && expected.is_none(), "the gradients present")?
            }
        }
    }
    Ok(())
}

/// Prints on rank 0, once every rank has come this far.
pub fn passed(mesh: &DeviceMesh, what: &str) -> Result<()> {
    mesh.world().barrier()?;
    if mesh.rank() == 0 {
        println!("ok: {what}");
    }
    Ok(())
}
