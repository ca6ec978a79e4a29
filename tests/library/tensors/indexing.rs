//! Indexing, ranking and running sums, against `tests/reference/indexing.py` and at their limits.

use gradmesh::nn::Param;
use gradmesh::parallel::DeviceMesh;
use gradmesh::{DType, Device, IGNORED_TARGET, Result, Tensor};
use safetensors::SafeTensors;

use super::{device, gradient, param, vector};
use crate::support::assert_fails;

/// f32 holds every integer up to this one, and not the next.
const LARGEST_EXACT: usize = 1 << 24;

fn reference(device: &Device, name: &str) -> Result<Tensor> {
    let bytes = include_bytes!("../../reference/indexing.safetensors");
    let file = SafeTensors::deserialize(bytes).unwrap();
    let stored = file.tensor(name).unwrap();
    let (words, _) = stored.data().as_chunks::<4>();
    let values: Vec<f32> = words.iter().map(|&word| f32::from_le_bytes(word)).collect();
    Tensor::from_slice(device, &values, stored.shape())
}

/// The same values, with the first dimension's elements next to each other in memory.
fn strided(x: &Tensor) -> Result<Tensor> {
    x.transpose(0, -1)?.contiguous()?.transpose(0, -1)
}

fn reference_ids(device: &Device, name: &str) -> Result<Tensor> {
    strided(&reference(device, name)?.to_dtype(DType::U32)?)
}

/// `x` in each float type, both contiguous and not.
fn forms(x: &Tensor) -> Result<[Tensor; 4]> {
    let rounded = x.to_dtype(DType::BF16)?;
    Ok([strided(x)?, strided(&rounded)?, x.clone(), rounded])
}

#[track_caller]
fn assert_same(what: &str, found: &Tensor, expected: &Tensor) {
    assert_eq!(found.shape(), expected.shape(), "{what}");
    let (found, expected) = (found.to_vec().unwrap(), expected.to_vec().unwrap());
    let agree = |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan());
    assert!(found.iter().zip(&expected).all(agree), "{what}: {found:?} is not {expected:?}");
}

#[track_caller]
fn assert_as_in_pytorch(name: &str, found: &Tensor) {
    assert_same(name, found, &reference(found.device(), name).unwrap());
}

/// Checks the result of `run`, and its gradients, on each of the [`forms`] of its `operands`.
fn check_case(
    device: &Device,
    name: &str,
    operands: &[&str],
    run: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let output_gradients = forms(&reference(device, &format!("{name}.dy"))?)?;
    for (form, dy) in output_gradients.iter().enumerate() {
        let (mut params, mut inputs) = (Vec::new(), Vec::new());
        for operand in operands {
            let param = Param::from_tensor(&reference(device, operand)?)?;
            inputs.push(forms(&param.value()?)?[form].clone());
            params.push(param);
        }
        let output = run(&inputs)?;
        assert_eq!(output.dtype(), dy.dtype(), "{name}");
        assert_as_in_pytorch(name, &output);
        output.backward_with(dy)?;
        for (number, param) in params.iter().enumerate() {
            assert_as_in_pytorch(&format!("{name}.grad{number}"), &param.full_grad()?.unwrap());
        }
    }
    Ok(())
}

#[test]
fn values_and_gradients_match_pytorch() -> Result<()> {
    let device = device();
    let long_index = reference_ids(&device, "long_index")?;
    let small_index = reference_ids(&device, "small_index")?;
    let slices = reference_ids(&device, "slices")?;
    check_case(&device, "gather", &["x"], |x| x[0].gather(1, &long_index))?;
    check_case(&device, "gather_part", &["x"], |x| x[0].gather(-1, &small_index))?;
    check_case(&device, "index_add", &["x", "source"], |x| x[0].index_add(-2, &slices, &x[1]))?;
    check_case(&device, "cumsum", &["x"], |x| x[0].cumsum(1))?;
    check_case(&device, "cumsum_last", &["x"], |x| x[0].cumsum(-1))?;
    check_case(&device, "topk", &["x"], |x| Ok(x[0].topk(3, 1)?.values))?;
    check_case(&device, "topk_all", &["x"], |x| Ok(x[0].topk(3, -1)?.values))
}

#[test]
fn indices_match_pytorch_and_have_no_gradient() -> Result<()> {
    let device = device();
    let param = Param::from_tensor(&reference(&device, "x")?)?;
    for x in forms(&param.value()?)? {
        let results = [
            ("argmax", x.argmax(1)?),
            ("topk.indices", x.topk(3, 1)?.indices),
            ("arange", Tensor::arange(&device, 7)?),
        ];
        for (name, indices) in results {
            assert_as_in_pytorch(name, &indices);
            assert_eq!((indices.dtype(), indices.requires_grad()), (DType::U32, false));
        }
    }
    Ok(())
}

#[test]
fn ties_nan_and_infinities_match_pytorch() -> Result<()> {
    let device = device();
    let values = reference(&device, "contested.values")?;
    let indices = reference(&device, "contested.indices")?;
    for x in forms(&reference(&device, "contested")?)? {
        assert_as_in_pytorch("contested.argmax", &x.argmax(-1)?);
        assert_as_in_pytorch("contested.argmax_first", &x.argmax(0)?);
        assert_as_in_pytorch("contested.cumsum", &x.cumsum(1)?);
        for k in 1..=6 {
            let top = x.topk(k, -1)?;
            assert_same("the values", &top.values, &values.narrow(1, 0, k)?);
            assert_same("the indices", &top.indices, &indices.narrow(1, 0, k)?);
        }
    }
    Ok(())
}

#[test]
fn topk_agrees_with_a_stable_sort() -> Result<()> {
    let device = device();
    for length in [1u32, 2, 3, 16, 17, 601] {
        let values: Vec<f32> = (0..length).map(|position| (position * 37 % 23) as f32).collect();
        let mut order: Vec<u32> = (0..length).collect();
        order.sort_by(|&a, &b| values[b as usize].total_cmp(&values[a as usize]));
        let x = vector(&device, &values).to_dtype(DType::BF16)?;
        for k in [1, values.len().div_ceil(3), values.len()] {
            assert_eq!(x.topk(k, 0)?.indices.to_ids()?, &order[..k], "{k} of {length}");
        }
    }
    Ok(())
}

#[test]
fn bf16_limits_neither_positions_nor_running_sums() -> Result<()> {
    let device = device();
    let mut values = vec![1.0; 1000];
    values[999] = 25.0;
    let x = vector(&device, &values).to_dtype(DType::BF16)?;
    assert_eq!(x.argmax(0)?.to_ids()?, [999]);
    assert_eq!(x.cumsum(0)?.to_vec()?[999], 1024.0);
    Ok(())
}

#[test]
fn indices_are_exact_past_the_integers_of_f32() -> Result<()> {
    let device = device();
    let zero = Tensor::zeros(&device, &[1])?.to_dtype(DType::BF16)?;
    let last = LARGEST_EXACT as u32 + 1;
    let index = Tensor::from_ids(&device, &[last - 1, last], &[2])?;
    let source = vector(&device, &[3.0, 5.0]).to_dtype(DType::BF16)?;
    let marked = zero.broadcast_to(&[LARGEST_EXACT + 2])?.index_add(0, &index, &source)?;
    assert_eq!(marked.narrow(0, LARGEST_EXACT, 2)?.to_vec()?, [3.0, 5.0]);
    assert_eq!(marked.gather(0, &index)?.to_vec()?, [3.0, 5.0]);
    assert_fails(marked.argmax(0), &["argmax", "[16777218]", "16777216"]);
    assert_fails(marked.topk(1, 0), &["topk", "[16777218]", "16777216"]);
    Ok(())
}

#[test]
fn gather_is_exact_in_a_matrix_with_more_elements_than_f32_counts() -> Result<()> {
    let device = device();
    // Three rows fit in one group, so there are two groups.
    let width = LARGEST_EXACT / 4 + 1;
    let offsets = param(&device, &[0.0, 10.0, 20.0, 30.0, 40.0]);
    let columns = Tensor::arange(&device, width)?.to_dtype(DType::F32)?;
    let x = columns.add(&offsets.value()?.unsqueeze(1)?)?;
    let index = Tensor::from_ids(&device, &[1, 0, 4_194_303, 4_194_304, 3], &[5, 1])?;
    let picked = x.gather(1, &index)?;
    assert_eq!(picked.to_vec()?, [1.0, 10.0, 4_194_323.0, 4_194_334.0, 43.0]);
    picked.backward_with(&vector(&device, &[1.0, 2.0, 3.0, 4.0, 5.0]).unsqueeze(1)?)?;
    assert_eq!(gradient(&offsets), [1.0, 2.0, 3.0, 4.0, 5.0]);
    Ok(())
}

#[test]
fn empty_tensors_give_empty_results() -> Result<()> {
    let device = device();
    let (empty, no_ids) = (Tensor::zeros(&device, &[0, 3])?, Tensor::arange(&device, 0)?);
    assert_eq!(empty.argmax(1)?.shape(), [0, 1]);
    assert_eq!(empty.topk(2, 1)?.values.shape(), [0, 2]);
    assert_eq!(empty.cumsum(0)?.shape(), [0, 3]);
    assert_eq!(empty.gather(1, &no_ids.reshape(&[0, 5])?)?.shape(), [0, 5]);
    assert_eq!(empty.index_add(0, &no_ids, &empty)?.shape(), [0, 3]);

    let x = param(&device, &[1.0, 2.0]);
    let unchanged = x.value()?.index_add(0, &no_ids, &Tensor::zeros(&device, &[0])?)?;
    assert_eq!(unchanged.to_vec()?, [1.0, 2.0]);
    x.value()?.topk(0, 0)?.values.sum()?.backward()?;
    assert_eq!(gradient(&x), [0.0, 0.0]);
    Ok(())
}

#[test]
fn a_long_dimension_is_traced_in_linear_memory() -> Result<()> {
    const LENGTH: usize = 100_000;
    let mesh = DeviceMesh::traced(0, [("dp", 1)])?;
    let device = mesh.device();
    let x = Param::from_tensor(&Tensor::zeros(device, &[2, LENGTH])?)?;
    let sorted = x.value()?.topk(LENGTH, 1)?.values;
    let sums = sorted.index_add(1, &Tensor::arange(device, LENGTH)?, &sorted.cumsum(1)?)?;
    let largest = sums.gather(1, &sums.argmax(1)?)?;
    assert_eq!(largest.shape(), [2, 1]);
    largest.sum()?.backward()?;
    let input_bytes = 2 * LENGTH * size_of::<f32>();
    assert!(device.memory().peak_bytes < 64 * input_bytes);
    Ok(())
}

#[test]
fn errors_name_the_operation_and_the_shapes() -> Result<()> {
    let (device, other) = (device(), device());
    let zeros = |shape: &[usize]| Tensor::zeros(&device, shape).unwrap();
    let ids = |ids: &[u32], shape: &[usize]| Tensor::from_ids(&device, ids, shape).unwrap();
    let (x, row, first) = (zeros(&[2, 3]), zeros(&[1, 3]), ids(&[0], &[1]));
    assert_fails(Tensor::arange(&device, 1 << 32), &["arange", "[4294967296]"]);

    assert_fails(x.argmax(2), &["argmax", "[2, 3]", "dimension 2"]);
    assert_fails(zeros(&[2, 0]).argmax(1), &["argmax", "[2, 0]", "empty"]);
    assert_fails(x.topk(4, -1), &["topk", "[2, 3]", "fewer than 4"]);
    assert_fails(zeros(&[]).cumsum(0), &["cumsum", "[]", "dimension 0"]);
    assert_fails(first.cumsum(0), &["cumsum", "to_dtype"]);

    assert_fails(x.gather(0, &first), &["gather", "[1]", "[2, 3]"]);
    assert_fails(x.gather(1, &ids(&[0; 3], &[3, 1])), &["gather", "[3, 1]", "[2, 3]"]);
    assert_fails(x.gather(1, &ids(&[3], &[1, 1])), &["gather", "id 3", "below 3"]);
    assert_fails(x.gather(1, &ids(&[IGNORED_TARGET], &[1, 1])), &["gather", "id 4294967295"]);
    assert_fails(x.gather(1, &row), &["gather", "from_ids"]);
    assert_fails(x.gather(1, &Tensor::arange(&other, 1)?), &["gather", "different devices"]);

    assert_fails(x.index_add(0, &first, &x), &["index_add", "[1, 3]", "[2, 3]"]);
    assert_fails(x.index_add(0, &ids(&[0], &[1, 1]), &row), &["index_add", "[1, 1]", "vector"]);
    assert_fails(x.index_add(0, &ids(&[2], &[1]), &row), &["index_add", "id 2", "below 2"]);
    assert_fails(x.index_add(0, &first, &row.to_dtype(DType::BF16)?), &["index_add", "dtype"]);
    Ok(())
}
