//! Checks CUDA's bf16 steps at sizes that no CPU can repeat, against other ways to take them.

use crate::Result;
use crate::case::Case;
use crate::programs::train;

const STEPS: usize = 3;
/// With no warm-up, a larger one would overshoot, and magnify the roundings.
const LEARNING_RATE: f64 = 1e-5;
/// Relative. They are those of the short bf16 runs against the CPU.
const LOSS_LIMIT: f64 = 5e-3;
const NORM_LIMIT: f64 = 5e-2;
const CHECKED: &str = "--precision bf16";
const REFERENCES: [(&str, &str); 2] = [
    ("unfused attention", "--precision bf16 --no-fused-attention"),
    // So it fits where bf16 does, and shares no fault that only a large batch brings out.
    ("f32", "--precision f32 --micro-batch-size 1 --recompute"),
];

struct Course {
    losses: Vec<f64>,
    norms: Vec<f64>,
}

fn course_with(case: &Case, flags: &str) -> Result<Course> {
    let folder = tempfile::tempdir()?;
    let all_flags = format!("--device cuda --lr {LEARNING_RATE} {flags}");
    let command = case.prepare(folder.path(), STEPS, &all_flags)?;
    let metrics = train(command, &folder.path().join("run"))?;
    case.check_tokens(&metrics, STEPS)?;
    let values: Option<_> = metrics.iter().map(|step| step.loss.zip(step.grad_norm)).collect();
    let (losses, norms) = values.ok_or(format!("with {flags}, a loss or a norm was not finite"))?;
    println!("{flags}: losses {losses:.5?}, gradients' norms {norms:.5?}");
    Ok(Course { losses, norms })
}

/// Relative, and NaN where both are zero.
fn largest_difference(found: &[f64], expected: &[f64]) -> f64 {
    let differences = found.iter().zip(expected).map(|(value, other)| (value / other - 1.0).abs());
    differences.max_by(f64::total_cmp).unwrap_or(f64::NAN)
}

pub fn run(case: &Case) -> Result<()> {
    let found = course_with(case, CHECKED)?;
    let (mut agrees, mut clauses) = (true, Vec::new());
    for (name, flags) in REFERENCES {
        let expected = course_with(case, flags)?;
        let losses = largest_difference(&found.losses, &expected.losses);
        let norms = largest_difference(&found.norms, &expected.norms);
        agrees &= losses <= LOSS_LIMIT && norms <= NORM_LIMIT;
        clauses.push(format!("by {losses:.1e} and {norms:.1e} from {name}"));
    }
    let summary = format!(
        "losses and gradients' norms differ {} (limits {LOSS_LIMIT:.0e} and {NORM_LIMIT:.0e})",
        clauses.join(", and ")
    );
    if !agrees {
        return Err(summary.into());
    }
    println!("{summary}");
    Ok(())
}
