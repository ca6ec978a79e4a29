//! Dropout's masks.

use gradmesh::nn::{Dropout, Linear, Param, Sequential};
use gradmesh::parallel::{Ddp, Fsdp};
use gradmesh::{Device, Result, Tensor};

use crate::support::{assert_close, assert_fails, cpu, on_mesh};

fn mask(device: &Device, shape: &[usize]) -> Result<Vec<f32>> {
    Tensor::full(device, 1.0, shape)?.dropout(0.25)?.to_vec()
}

#[test]
fn it_drops_its_share_independently_and_keeps_the_mean() -> Result<()> {
    let device = cpu();
    let (first, second) = (mask(&device, &[400, 500])?, mask(&device, &[400, 500])?);
    assert!(first.iter().all(|&value| value == 0.0 || value == 1.0 / 0.75));
    let mean_product = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>() / b.len() as f64
    };
    // With itself shifted by a column and by a sample, and with the next mask.
    for other in [&vec![1.0; first.len()][..], &first[1..], &first[500..], &second] {
        assert!((mean_product(&first, other) - 1.0).abs() < 0.01);
    }
    Ok(())
}

#[test]
fn a_mask_depends_on_the_seed_the_batch_and_the_sample() -> Result<()> {
    let device = cpu();
    let drawn = |seed: u64, batch: u64, first: usize, samples: usize| {
        device.set_seed(seed);
        device.start_batch(batch, first);
        mask(&device, &[samples, 50])
    };
    let whole = drawn(1, 7, 0, 3)?;
    assert_eq!([drawn(1, 7, 0, 1)?, drawn(1, 7, 1, 2)?].concat(), whole);
    assert!(drawn(2, 7, 0, 3)? != whole && drawn(1, 8, 0, 3)? != whole);
    Ok(())
}

#[test]
fn its_gradient_has_its_mask_and_evaluation_has_none() -> Result<()> {
    let device = cpu();
    let (ones, layer) =
        (Param::from_tensor(&Tensor::full(&device, 1.0, &[4, 9])?)?, Dropout::new(0.5));
    let output = layer.forward(&ones.value()?)?;
    output.sum()?.backward()?;
    assert_eq!(ones.full_grad()?.unwrap().to_vec()?, output.to_vec()?);
    layer.eval();
    assert_eq!(layer.forward(&ones.value()?)?.to_vec()?, [1.0; 36]);
    assert_eq!(ones.value()?.dropout(1.0)?.to_vec()?, [0.0; 36]);
    assert_fails(ones.value()?.dropout(1.5), &["dropout", "1.5"]);
    Ok(())
}

#[test]
fn ranks_with_equal_shares_get_one_ranks_masks_unasked() -> Result<()> {
    let model = |device: &Device| {
        Sequential::new([Linear::new(device, 3, 9).erased(), Dropout::new(0.5).erased()])
    };
    let (device, batch) = (cpu(), |device: &Device| Tensor::randn(device, 0, &[8, 3]));
    let expected = model(&device).forward(&batch(&device)?)?.to_vec()?;
    for sharded in [false, true] {
        let found = on_mesh(&[("dp", 2), ("fsdp", 2)], |mesh| {
            let model = model(mesh.device());
            match sharded {
                true => Fsdp::new(mesh.axis("fsdp")?).replicate(mesh.axis("dp")?).apply(&model)?,
                false => Ddp::new(mesh.world().clone()).apply(&model)?,
            };
            model.forward(&batch(mesh.device())?.narrow(0, 2 * mesh.rank(), 2)?)?.to_vec()
        });
        assert_close("outputs", &found.concat(), &expected, 1e-6);
    }
    Ok(())
}
