//! Convolution and pooling, beyond what `cases.rs` covers.

use gradmesh::nn::{AvgPool2d, Conv2d, Convolution, MaxPool2d, Param, Pooling, Sequential};
use gradmesh::{Result, Tensor};

use super::cases::values;
use super::{device, from_pytorch, gradient, value};
use crate::support::assert_fails;

#[test]
fn ties_and_nans_win_a_maximum_as_in_pytorch() -> Result<()> {
    let (device, inf, nan) = (device(), f32::INFINITY, f32::NAN);
    let rows = [
        [-inf, -inf, 1.0, 1.0, nan],
        [-inf, -inf, 1.0, 0.0, 2.0],
        [3.0, 3.0, nan, 5.0, nan],
        [3.0, 3.0, 5.0, 5.0, inf],
    ];
    let x = Param::from_tensor(&Tensor::from_slice(&device, rows.as_flattened(), &[1, 4, 5])?)?;
    let y = x.value()?.max_pool2d(Pooling::new(2).stride(1).padding(1))?;
    y.backward_with(&values(&device, y.shape(), 3)?)?;
    let found = [y.to_vec()?, gradient(&x)].concat();
    // As text, so that NaNs are equal.
    assert_eq!(format!("{found:?}"), format!("{:?}", from_pytorch("contested_maxima").1));
    Ok(())
}

#[test]
fn layers_apply_and_print_their_options() -> Result<()> {
    let device = device();
    let options = Convolution::new().stride([2, 1]).padding(1).dilation([1, 2]).groups(2);
    let (conv, window) = (Conv2d::new(&device, 4, 6, [3, 2], options)?, Pooling::new(3).stride(1));
    let last = Conv2d::without_bias(&device, 6, 1, 1, Convolution::new())?;
    let model = Sequential::new([
        conv.erased(),
        MaxPool2d::new(2).erased(),
        AvgPool2d::new(window.padding(1)).erased(),
        last.erased(),
    ]);
    let expected = "\
Sequential(
  0: Conv2d(in=4, out=6, kernel=[3, 2], stride=[2, 1], padding=[1, 1], dilation=[1, 2], groups=2, bias=true)
  1: MaxPool2d(kernel=[2, 2], stride=[2, 2], padding=[0, 0])
  2: AvgPool2d(kernel=[3, 3], stride=[1, 1], padding=[1, 1])
  3: Conv2d(in=6, out=1, kernel=[1, 1], stride=[1, 1], padding=[0, 0], dilation=[1, 1], groups=1, bias=false)
)";
    assert_eq!(model.to_string(), expected);
    let names: Vec<_> = model.named_parameters().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["0.weight", "0.bias", "3.weight"]);

    let (x, bias) = (values(&device, &[2, 4, 8, 6], 0)?, conv.bias.as_ref().unwrap().value()?);
    let pooled = x.conv2d(&conv.weight.value()?, Some(&bias), options)?.max_pool2d(2)?;
    let smoothed = pooled.avg_pool2d(window.padding(1))?;
    let expected = smoothed.conv2d(&last.weight.value()?, None, Convolution::new())?;
    assert_eq!(model.forward(&x)?.to_vec()?, expected.to_vec()?);
    Ok(())
}

#[test]
fn a_convolution_starts_with_pytorchs_distribution() -> Result<()> {
    // Each result sums 4 channels of 5 × 5.
    let conv = Conv2d::new(&device(), 8, 4000, 5, Convolution::new().groups(2))?;
    assert_eq!(conv.weight.shape(), [4000, 4, 5, 5]);
    for values in [value(&conv.weight), value(conv.bias.as_ref().unwrap())] {
        let mean_square = values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32;
        assert!(values.iter().all(|x| x.abs() <= 0.1));
        assert!(((3.0 * mean_square).sqrt() / 0.1 - 1.0).abs() < 0.03);
    }
    Ok(())
}

#[test]
fn errors_name_the_shapes_and_the_option_at_fault() -> Result<()> {
    let (device, plain) = (device(), Convolution::new());
    let zeros = |shape: &[usize]| Tensor::zeros(&device, shape).unwrap();
    let (x, weight) = (zeros(&[1, 4, 5, 5]), zeros(&[6, 4, 3, 3]));
    for (options, cause) in [
        (plain.groups(2), "4 channels, not 2 × 4"),
        (plain.groups(4), "divide the output channels"),
        (plain.groups(0), "groups must be 1 or more"),
        (plain.stride([1, 0]), "step must be 1 or more"),
        (plain.dilation(3), "past the padded input"),
        (plain.padding(usize::MAX), "below 2³¹"),
    ] {
        let words = ["conv2d", "[1, 4, 5, 5]", "[6, 4, 3, 3]", cause];
        assert_fails(x.conv2d(&weight, None, options), &words);
    }
    assert_fails(x.conv2d(&weight, Some(&zeros(&[4])), plain), &["bias", "[4]", "[6, 4, 3, 3]"]);
    assert_fails(zeros(&[5, 5]).conv2d(&weight, None, plain), &["[5, 5]", "[batch, channels"]);
    assert_fails(x.max_pool2d(6), &["max_pool2d", "[1, 4, 5, 5]", "[6, 6]", "past the padded"]);
    assert_fails(x.avg_pool2d(Pooling::new(3).padding(2)), &["avg_pool2d", "half the kernel"]);
    let layer = Conv2d::new(&device, 5, 4, 3, plain.groups(2));
    assert_fails(layer.map(drop), &["Conv2d", "2 groups", "5 input"]);
    Ok(())
}
