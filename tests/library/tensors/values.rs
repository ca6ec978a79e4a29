//! Conversions, and the results at ties, infinities and other edges.

use gradmesh::nn::Param;
use gradmesh::{DType, IGNORED_TARGET, Result, Tensor};

use super::{device, gradient, param, vector};
use crate::support::assert_close;

#[test]
fn bf16_rounds_values_and_their_gradients() -> Result<()> {
    let device = device();
    let x = param(&device, &[1.001, -3.0]);
    let rounded = x.value()?.to_dtype(DType::BF16)?.to_dtype(DType::F32)?;
    assert_eq!(rounded.to_vec()?, [1.0, -3.0]);
    rounded.backward_with(&vector(&device, &[0.5, 2.001]))?;
    assert_eq!(gradient(&x), [0.5, 2.0]);
    assert_eq!(x.full_grad()?.unwrap().dtype(), DType::F32);
    Ok(())
}

#[test]
fn ids_keep_every_bit_and_have_no_gradient() -> Result<()> {
    let device = device();
    let ids = Tensor::from_ids(&device, &[1, 0x7fa0_0001, u32::MAX, 16_777_217], &[2, 2])?;
    let joined = Tensor::cat(&[ids.transpose(0, 1)?, ids.narrow(0, 1, 1)?], 0)?;
    assert_eq!(joined.to_ids()?, [1, u32::MAX, 0x7fa0_0001, 16_777_217, u32::MAX, 16_777_217]);
    let truncated = param(&device, &[0.9, 2.5]).value()?.to_dtype(DType::U32)?;
    assert_eq!((truncated.to_ids()?, truncated.requires_grad()), (vec![0, 2], false));
    Ok(())
}

#[test]
fn a_view_of_ids_is_checked_by_its_own_elements() -> Result<()> {
    let device = device();
    let table = vector(&device, &[10.0, 20.0]).unsqueeze(1)?;
    let ids = Tensor::from_ids(&device, &[9, 1, 0, IGNORED_TARGET], &[4])?;
    assert_eq!(table.embed(&ids.narrow(0, 1, 2)?)?.to_vec()?, [20.0, 10.0]);
    Ok(())
}

#[test]
fn ties_share_the_gradient() -> Result<()> {
    let device = device();
    let (a, b) = (param(&device, &[1.0, 2.0, 2.0]), param(&device, &[1.0, 3.0, 0.0]));
    a.value()?.maximum(&b.value()?)?.sum()?.backward()?;
    assert_eq!((gradient(&a), gradient(&b)), (vec![0.5, 0.0, 1.0], vec![0.5, 1.0, 0.0]));
    a.zero_grad();
    a.value()?.max_dim(0)?.backward()?;
    assert_eq!(gradient(&a), [0.0, 0.5, 0.5]);
    Ok(())
}

#[test]
fn what_is_not_chosen_gets_no_part_of_an_infinite_gradient() -> Result<()> {
    let device = device();
    let floors: [fn(&Tensor) -> Result<Tensor>; 3] =
        [|x| x.maximum(&Tensor::zeros(x.device(), &[])?), Tensor::relu, |x| x.clamp(0.0, 9.0)];
    for floor in floors {
        let x = param(&device, &[-1.0, 4.0]);
        floor(&x.value()?)?.sqrt()?.sum()?.backward()?;
        assert_eq!(gradient(&x), [0.0, 0.25]);
    }
    let x = param(&device, &[0.0, 4.0]);
    x.value()?.min_dim(0)?.sqrt()?.backward()?;
    assert_eq!(gradient(&x), [f32::INFINITY, 0.0]);
    Ok(())
}

#[test]
fn select_ignores_what_is_not_chosen_and_the_dtype_of_its_condition() -> Result<()> {
    let device = device();
    let a = vector(&device, &[1.0, f32::NAN]).to_dtype(DType::BF16)?;
    let b = vector(&device, &[f32::INFINITY, 2.0]).to_dtype(DType::BF16)?;
    let chosen = a.select(&Tensor::from_ids(&device, &[7, 0], &[2])?, &b)?;
    assert_eq!((chosen.to_vec()?, chosen.dtype()), (vec![1.0, 2.0], DType::BF16));
    Ok(())
}

#[test]
fn huge_and_masked_logits_stay_finite() -> Result<()> {
    let device = device();
    let x = param(&device, &[1000.0, f32::NEG_INFINITY, -1000.0]);
    assert_close("softmax", &x.value()?.softmax(0)?.to_vec()?, &[1.0, 0.0, 0.0], 1e-7);
    let loss = x.value()?.cross_entropy(&Tensor::from_ids(&device, &[2], &[])?)?;
    assert_eq!(loss.item()?, 2000.0);
    loss.backward()?;
    assert_close("the gradient", &gradient(&x), &[1.0, 0.0, -1.0], 1e-7);
    Ok(())
}

#[test]
fn cross_entropy_with_every_target_ignored_is_zero() -> Result<()> {
    let device = device();
    let x = Param::from_tensor(&Tensor::randn(&device, 0, &[2, 3])?)?;
    let loss = x.value()?.cross_entropy(&Tensor::from_ids(&device, &[IGNORED_TARGET; 2], &[2])?)?;
    loss.backward()?;
    assert_eq!((loss.item()?, gradient(&x)), (0.0, vec![0.0; 6]));
    Ok(())
}

#[test]
fn backward_leaves_the_logits_that_a_caller_holds_unchanged() -> Result<()> {
    let device = device();
    let logits = param(&device, &[1.0, 2.0]).value()?.neg()?;
    logits.cross_entropy(&Tensor::from_ids(&device, &[0], &[])?)?.backward()?;
    assert_eq!(logits.to_vec()?, [-1.0, -2.0]);
    Ok(())
}
