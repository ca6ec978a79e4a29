//! Padding, adaptive pooling, logistic losses, 1-D convolution, group norm and masked attention.
//! `tests/reference/layers.py` has the same cases.

use gradmesh::nn::{AttentionConfig, Conv1d, Convolution, GroupNorm, Param};
use gradmesh::{DType, IGNORED_TARGET, Result, Tensor};
use safetensors::SafeTensors;

use super::cases::values;
use super::{device, gradient, param, value, vector};
use crate::support::{assert_close, assert_fails, gradients};

type Operation = fn(&[Tensor]) -> Result<Tensor>;

/// Each dtype, with how far it may be from PyTorch's result in f64.
pub(super) const TOLERANCES: [(DType, f32); 2] = [(DType::F32, 2e-5), (DType::BF16, 2e-2)];

/// The shape and values of a result from `tests/reference/layers.py`.
pub(super) fn reference(name: &str) -> (Vec<usize>, Vec<f32>) {
    let file = SafeTensors::deserialize(include_bytes!("../../reference/layers.safetensors"));
    let tensor = file.unwrap().tensor(name).unwrap();
    let values = tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    (tensor.shape().to_vec(), values.collect())
}

/// The same values, with the first and last dimensions swapped in memory.
pub(super) fn strided(x: &Tensor) -> Result<Tensor> {
    x.transpose(0, -1)?.contiguous()?.transpose(0, -1)
}

/// Compares `output`, and the gradients that it gives `params`, with PyTorch's.
pub(super) fn compare(name: &str, output: &Tensor, params: &[Param], tolerance: f32) -> Result<()> {
    let (shape, expected) = reference(name);
    assert_eq!(output.shape(), shape, "{name}");
    assert_close(name, &output.to_vec()?, &expected, tolerance);
    output.backward_with(&values(output.device(), &shape, 3)?.to_dtype(output.dtype())?)?;
    for (index, param) in params.iter().enumerate() {
        let name = format!("{name}.grad{index}");
        assert_close(&name, &gradient(param), &reference(&name).1, tolerance);
    }
    Ok(())
}

/// Checks one case in each dtype, with contiguous inputs and with strided ones.
fn check(name: &str, shapes: &[&[usize]], run: Operation) -> Result<()> {
    let device = device();
    for (dtype, tolerance) in TOLERANCES {
        for is_strided in [false, true] {
            let (mut params, mut inputs) = (Vec::new(), Vec::new());
            for (salt, shape) in shapes.iter().enumerate() {
                let param = Param::from_tensor(&values(&device, shape, salt)?)?;
                let input = param.value()?.to_dtype(dtype)?;
                inputs.push(if is_strided { strided(&input)? } else { input });
                params.push(param);
            }
            let output = run(&inputs)?;
            let is_loss = output.ndim() == 0;
            assert_eq!(output.dtype(), if is_loss { DType::F32 } else { dtype }, "{name}");
            compare(name, &output, &params, tolerance)?;
        }
    }
    Ok(())
}

#[test]
fn padding_matches_pytorch() -> Result<()> {
    check("pad", &[&[2, 3, 4]], |x| x[0].pad(&[1, 2, 0, 1], 0.5))?;
    check("pad_crop", &[&[2, 3, 4]], |x| x[0].pad(&[-1, 2, 1, -2, 1, 0], -1.0))
}

#[test]
fn ids_are_padded_exactly() -> Result<()> {
    let ids = Tensor::from_ids(&device(), &[7, 16_777_217], &[1, 2])?;
    let padded = ids.pad(&[0, 1], IGNORED_TARGET)?;
    assert_eq!(padded.to_ids()?, [7, 16_777_217, IGNORED_TARGET]);
    assert_eq!(ids.pad(&[-1, 0, 1, 0], 16_777_219)?.to_ids()?, [16_777_219, 16_777_217]);
    for value in [-1.0, 0.5, f64::NAN, 1e10] {
        assert_fails(ids.pad(&[1, 0], value), &["pad", "u32"]);
    }
    Ok(())
}

#[test]
fn adaptive_pooling_matches_pytorch() -> Result<()> {
    check("average_even", &[&[2, 2, 4, 6]], |x| x[0].adaptive_avg_pool2d(2))?;
    check("average_uneven", &[&[2, 2, 5, 7]], |x| x[0].adaptive_avg_pool2d([3, 4]))?;
    check("average_larger", &[&[2, 2, 3]], |x| x[0].adaptive_avg_pool2d([1, 5]))?;
    check("max_even", &[&[2, 2, 4, 6]], |x| x[0].adaptive_max_pool2d(2))?;
    check("max_uneven", &[&[2, 2, 5, 7]], |x| x[0].adaptive_max_pool2d([3, 4]))?;
    check("max_larger", &[&[2, 2, 3]], |x| x[0].adaptive_max_pool2d([1, 5]))
}

#[test]
fn the_first_of_equals_in_row_major_order_wins_an_adaptive_maximum() -> Result<()> {
    let x = param(&device(), &[0.0, 1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    x.value()?.reshape(&[1, 3, 3])?.adaptive_max_pool2d(2)?.sum()?.backward()?;
    assert_eq!(gradient(&x), [0.0, 2.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn logistic_functions_match_pytorch() -> Result<()> {
    check("log_sigmoid", &[&[3, 5]], |x| x[0].log_sigmoid())?;
    check("binary_cross_entropy", &[&[3, 5], &[3, 5]], |x| {
        x[0].binary_cross_entropy_with_logits(&x[1].affine(0.25, 0.5)?)
    })
}

#[test]
fn log_sigmoid_keeps_its_digits_at_zero_and_at_extremes() -> Result<()> {
    let extremes = [-1e30, -1000.0, -50.0, -20.0, -1.0, 0.0, 1.0, 20.0, 50.0, 1000.0, 1e30];
    let x = param(&device(), &extremes);
    let y = x.value()?.log_sigmoid()?;
    y.sum()?.backward()?;
    for (name, found) in [("extremes", y.to_vec()?), ("extremes.grad0", gradient(&x))] {
        for (found, expected) in found.into_iter().zip(reference(name).1) {
            let close = (found - expected).abs() <= 1e-4 * expected.abs() + 1e-30;
            assert!(close, "{name}: {found} is not {expected}");
        }
    }
    Ok(())
}

#[test]
fn binary_cross_entropy_is_right_at_zero_and_at_extremes() -> Result<()> {
    let device = device();
    let cases = [
        (0.0, 1.0, std::f32::consts::LN_2, -0.5),
        (0.0, 0.0, std::f32::consts::LN_2, 0.5),
        (1000.0, 0.0, 1000.0, 1.0),
        (1000.0, 1.0, 0.0, 0.0),
        (-1000.0, 1.0, 1000.0, -1.0),
    ];
    for (logit, target, expected, slope) in cases {
        let x = param(&device, &[logit]);
        let loss = x.value()?.binary_cross_entropy_with_logits(&vector(&device, &[target]))?;
        loss.backward()?;
        assert_close("the loss", &[loss.item()?], &[expected], 1e-6);
        assert_close("the gradient", &gradient(&x), &[slope], 1e-6);
    }
    Ok(())
}

#[test]
fn conv1d_matches_pytorch() -> Result<()> {
    check("conv1d", &[&[2, 4, 9], &[6, 2, 3], &[6]], |x| {
        let options = Convolution::new().stride(2).padding(3).dilation(2).groups(2);
        x[0].conv1d(&x[1], Some(&x[2]), options)
    })?;
    check("conv1d_unbatched", &[&[3, 6], &[2, 3, 2]], |x| {
        x[0].conv1d(&x[1], None, Convolution::new())
    })
}

fn masked_attention(x: &[Tensor]) -> Result<Tensor> {
    x[0].attention_with_bias(&x[1], &x[2], &x[3], &AttentionConfig::new(false))
}

/// The second query sees no key. If `causal`, neither does the first.
fn hiding_attention(x: &[Tensor], causal: bool) -> Result<Tensor> {
    let hidden = f32::NEG_INFINITY;
    let rows = [[hidden, hidden, 0.0, 0.0], [hidden; 4], [0.0, hidden, 0.0, 0.0]];
    let mask = x[3].add(&Tensor::from_slice(x[3].device(), rows.as_flattened(), &[3, 4])?)?;
    x[0].attention_with_bias(&x[1], &x[2], &mask, &AttentionConfig::new(causal))
}

#[test]
fn masked_attention_matches_pytorch() -> Result<()> {
    let (query, key): (&[usize], &[usize]) = (&[2, 3, 4, 2], &[2, 4, 2, 2]);
    check("mask_by_head", &[query, key, key, &[4, 3, 4]], masked_attention)?;
    check("mask_by_sample", &[query, key, key, &[2, 1, 1, 4]], masked_attention)?;
    check("mask_hiding", &[query, key, key, &[3, 4]], |x| hiding_attention(x, false))?;
    check("mask_causal", &[query, key, key, &[3, 4]], |x| hiding_attention(x, true))?;
    // More queries than one block holds.
    let (query, key): (&[usize], &[usize]) = (&[1, 260, 1, 2], &[1, 3, 1, 2]);
    check("mask_long", &[query, key, key, &[260, 3]], masked_attention)
}

#[test]
fn a_query_that_sees_no_key_gives_zeros_whatever_the_values() -> Result<()> {
    let device = device();
    let head = |value| Tensor::full(&device, value, &[1, 1, 1, 2]);
    let hidden = vector(&device, &[f32::NEG_INFINITY]);
    let output = masked_attention(&[head(1.0)?, head(1.0)?, head(f32::INFINITY)?, hidden])?;
    assert_eq!(output.to_vec()?, [0.0, 0.0]);
    Ok(())
}

#[test]
fn group_norm_matches_pytorch() -> Result<()> {
    let device = device();
    let cases = [("group_norm_images", vec![2, 6, 2, 3]), ("group_norm_vectors", vec![3, 6])];
    for (name, shape) in cases {
        for (dtype, tolerance) in TOLERANCES {
            let norm = GroupNorm::new(&device, 2, 6, 1e-5)?;
            norm.weight.assign(&values(&device, &[6], 1)?)?;
            norm.bias.assign(&values(&device, &[6], 2)?)?;
            let x = Param::from_tensor(&values(&device, &shape, 0)?)?;
            let output = norm.forward(&strided(&x.value()?.to_dtype(dtype)?)?)?;
            assert_eq!(output.dtype(), dtype);
            compare(name, &output, &[x, norm.weight.clone(), norm.bias.clone()], tolerance)?;
        }
    }
    Ok(())
}

#[test]
fn layers_start_as_pytorchs_do_and_print_their_options() -> Result<()> {
    let device = device();
    // Each result sums 4 channels of 25.
    let conv = Conv1d::new(&device, 8, 4000, 25, Convolution::new().padding(1).groups(2))?;
    assert_eq!(conv.weight.shape(), [4000, 4, 25]);
    for values in [value(&conv.weight), value(conv.bias.as_ref().unwrap())] {
        let largest = values.iter().map(|x| x.abs()).fold(0.0, f32::max);
        assert!((0.099..=0.1).contains(&largest), "{largest}");
    }
    assert_eq!(
        conv.to_string(),
        "Conv1d(in=8, out=4000, kernel=25, stride=1, padding=1, dilation=1, groups=2, bias=true)"
    );
    assert!(Conv1d::without_bias(&device, 1, 1, 1, Convolution::new())?.bias.is_none());

    let norm = GroupNorm::new(&device, 2, 4, 1e-5)?;
    assert_eq!((value(&norm.weight), value(&norm.bias)), (vec![1.0; 4], vec![0.0; 4]));
    assert_eq!(norm.to_string(), "GroupNorm(groups=2, channels=4, eps=1e-5)");
    for named in [conv.named_parameters(), norm.named_parameters()] {
        let names: Vec<_> = named.into_iter().map(|(name, _)| name).collect();
        assert_eq!(names, ["weight", "bias"]);
    }
    Ok(())
}

#[test]
fn an_empty_batch_gives_empty_results_and_gradients_of_zero() -> Result<()> {
    let device = device();
    let conv = Conv1d::new(&device, 2, 4, 3, Convolution::new())?;
    let norm = GroupNorm::new(&device, 2, 4, 1e-5)?;
    let features = norm.forward(&conv.forward(&Tensor::zeros(&device, &[0, 2, 7])?)?)?;
    let images = features.log_sigmoid()?.unsqueeze(1)?.pad(&[1, 1], 0.0)?;
    let pooled = images.adaptive_max_pool2d([3, 5])?.adaptive_avg_pool2d(2)?;
    assert_eq!(pooled.shape(), [0, 1, 2, 2]);
    pooled.sum()?.backward()?;
    assert_eq!((gradients(&conv)?, gradients(&norm)?), (vec![0.0; 28], vec![0.0; 8]));

    let (heads, mask) = (Tensor::zeros(&device, &[0, 2, 1, 4])?, param(&device, &[1.0, 2.0]));
    let output = masked_attention(&[heads.clone(), heads.clone(), heads, mask.value()?])?;
    assert_eq!(output.shape(), [0, 2, 1, 4]);
    output.sum()?.backward()?;
    assert_eq!(gradient(&mask), [0.0, 0.0]);
    Ok(())
}

#[test]
fn errors_name_the_operation_and_the_shapes() -> Result<()> {
    let (device, plain) = (device(), Convolution::new());
    let zeros = |shape: &[usize]| Tensor::zeros(&device, shape).unwrap();
    let (x, weight) = (zeros(&[1, 4, 5]), zeros(&[6, 4, 3]));

    assert_fails(x.pad(&[1], 0.0), &["pad", "[1, 4, 5]", "pair"]);
    assert_fails(x.pad(&[1; 8], 0.0), &["pad", "[1, 4, 5]", "pair"]);
    assert_fails(x.pad(&[-3, -3], 0.0), &["pad", "[1, 4, 5]", "crops"]);
    assert_fails(x.pad(&[isize::MIN; 2], 0.0), &["pad", "crops"]);
    assert_fails(x.pad(&[isize::MAX; 2], 0.0), &["larger than memory"]);

    assert_fails(x.adaptive_avg_pool2d([2, 0]), &["adaptive_avg_pool2d", "[1, 4, 5]", "[2, 0]"]);
    assert_fails(x.adaptive_max_pool2d(usize::MAX), &["adaptive_max_pool2d", "[1, 4, 5]"]);
    assert_fails(zeros(&[4, 5]).adaptive_avg_pool2d(1), &["[4, 5]", "[batch, channels"]);
    assert_fails(zeros(&[1, 0, 5]).adaptive_max_pool2d(1), &["[1, 0, 5]", "empty"]);

    assert_fails(Tensor::from_ids(&device, &[1], &[1])?.log_sigmoid(), &["log_sigmoid", "ids"]);
    assert_fails(x.binary_cross_entropy_with_logits(&zeros(&[5])), &["[1, 4, 5]", "[5]"]);

    for (options, cause) in [
        (plain.groups(2), "4 channels, not 2 × 4"),
        (plain.stride([1, 2]), "one number"),
        (plain.dilation(3), "past the padded input"),
    ] {
        let words = ["conv1d", "[1, 4, 5]", "[6, 4, 3]", cause];
        assert_fails(x.conv1d(&weight, None, options), &words);
    }
    assert_fails(x.conv1d(&weight, Some(&zeros(&[4])), plain), &["bias", "[4]", "[6, 4, 3]"]);
    assert_fails(x.conv1d(&zeros(&[6, 4]), None, plain), &["conv1d", "[6, 4]"]);
    assert_fails(Conv1d::new(&device, 5, 4, 3, plain.groups(2)), &["Conv1d", "2 groups"]);

    assert_fails(GroupNorm::new(&device, 0, 4, 1e-5), &["GroupNorm", "0 groups"]);
    assert_fails(GroupNorm::new(&device, 2, 4, f32::NAN), &["GroupNorm", "eps"]);
    assert_fails(GroupNorm::new(&device, 2, 6, 1e-5)?.forward(&x), &["[1, 4, 5]", "[batch, 6"]);

    let heads = zeros(&[1, 3, 2, 4]);
    let attend = |bias| masked_attention(&[heads.clone(), heads.clone(), heads.clone(), bias]);
    assert_fails(attend(zeros(&[3, 2])), &["bias", "[3, 2]", "[1, 2, 3, 3]"]);
    assert_fails(attend(Tensor::from_ids(&device, &[1, 1, 0], &[3])?), &["bias", "select"]);
    Ok(())
}
