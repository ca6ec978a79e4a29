//! Compares fused kernels with cuBLAS.

use super::kernels::Kernels;
use super::variant::Variant;
use crate::Result;
use crate::accel::cuda::Cuda;
use crate::accel::cuda::attention::cublas;
use crate::accel::gpu::attention_trial::Trial;

/// What differs, in words.
pub(super) fn first_difference(gpu: &Cuda, kernels: &Kernels) -> Result<Option<String>> {
    let Variant { width, soft_cap, dropout } = kernels.variant;
    let trials = Trial::for_checks(width, soft_cap, dropout)?;
    for (trial, keeps_groups_whole) in trials.iter().zip([false, true]) {
        let mut kernels = *kernels;
        kernels.keeps_groups_whole = keeps_groups_whole;
        let found = trial.results(gpu, |arrays| {
            let (operands, options, gradients) = arrays.views();
            kernels.forward(gpu, &operands, options)?;
            kernels.backward(gpu, &operands, options, &gradients)
        })?;
        let expected = trial.results(gpu, |arrays| {
            let (operands, options, gradients) = arrays.views();
            cublas::forward(gpu, &operands, options)?;
            cublas::backward(gpu, &operands, options, &gradients)
        })?;
        if let Some(difference) = found.difference_from(&expected, "cuBLAS") {
            return Ok(Some(difference));
        }
    }
    Ok(None)
}
