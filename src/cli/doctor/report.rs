//! What `doctor --report` adds: the conformance checks and a short benchmark of each device.

use std::time::Instant;

use super::sheet::Sheet;
use crate::accel::{Accelerator, Cpu};
use crate::conformance::{FAMILIES, Family};
use crate::launch::speed::{best_rate, best_time, product_flops};
use crate::models::{Llama, LlamaConfig};
use crate::nn::Layer;
use crate::optim::AdamW;
use crate::parallel::{MixedPrecision, clip_grad_norm};
use crate::units::{counted, duration};
use crate::{DType, Device, Error, Result, Tensor};

/// 21M parameters, with heads as wide as those of real models.
const TIMED_MODEL: &str = r#"{"model_type": "llama", "vocab_size": 8192, "hidden_size": 512,
    "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8,
    "num_key_value_heads": 4}"#;
const SEQUENCE_LENGTH: usize = 512;
/// The families that have kernels on cooperative matrices.
#[cfg(feature = "wgpu")]
const COOPERATIVE_FAMILIES: [&str; 3] = ["matmul", "attention_options", "quantized"];

/// Examines every device, and gives whether all of them passed.
pub(super) fn examine_devices(sheet: &mut Sheet) -> Result<bool> {
    sheet.line(format!(
        "\nThe training step is that of a Llama of 21M parameters, on samples of {SEQUENCE_LENGTH} \
         tokens.\nA report that does not end with a verdict was cut short."
    ))?;
    let start = Instant::now();
    let cpu = Device::new(Cpu::new()?);
    let mut report = Report { sheet, expected: first_step(&timed_model(&cpu, DType::F32)?, &cpu)? };
    report.examine("the CPU", Cpu::new)?;
    #[cfg(feature = "cuda")]
    for card in 0..cuda_cards() {
        report
            .examine(&format!("CUDA card {card}"), || crate::accel::Cuda::for_local_rank(card))?;
    }
    #[cfg(feature = "wgpu")]
    report.examine_adapters()?;

    let outcome = match report.sheet.failures {
        0 => "every check passed".into(),
        failures => format!("{} FAILED", counted(failures, "check")),
    };
    report.sheet.line(format!("\n{outcome}, in {}", duration(start.elapsed())))?;
    Ok(report.sheet.failures == 0)
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn cuda_cards() -> usize {
    use crate::launch::{Backend, DeviceChoice};
    Backend::choose(DeviceChoice::Cuda).map_or(0, |cuda| cuda.gpus())
}

struct Report<'a> {
    sheet: &'a mut Sheet,
    /// The CPU's, in f32.
    expected: StepResult,
}

impl Report<'_> {
    #[cfg(feature = "wgpu")]
    fn examine_adapters(&mut self) -> Result<()> {
        use crate::accel::wgpu::{Wgpu, adapters::usable_adapters, budget::Sharers};

        let adapters = usable_adapters();
        let has_gpu = cuda_cards() > 0 || adapters.iter().any(|adapter| !adapter.is_software());
        for adapter in adapters {
            if has_gpu && adapter.is_software() {
                self.sheet.line(format!("\n{adapter}\n  SKIPPED, since there is a GPU"))?;
            } else {
                let open = || Wgpu::open_shared(&adapter, Sharers::ALONE);
                self.examine(&adapter.to_string(), open)?;
                if let Some(gpu) = open().ok().and_then(Wgpu::always_cooperative) {
                    self.examine_cooperative_matrices(gpu)?;
                }
            }
        }
        Ok(())
    }

    /// The families' cases are too small to take cooperative matrices unless they are forced.
    #[cfg(feature = "wgpu")]
    fn examine_cooperative_matrices(&mut self, gpu: crate::accel::Wgpu) -> Result<()> {
        self.sheet.line("  with cooperative matrices forced on:")?;
        let (probe, device) = (gpu.probe(), Device::new(gpu));
        for family in FAMILIES.iter().filter(|family| COOPERATIVE_FAMILIES.contains(&family.name)) {
            self.row(family.name, check_family(family, &device))?;
        }
        let refusals = probe.refusals();
        let outcome =
            if refusals.is_empty() { Ok("none".into()) } else { Err(refusals.join("\n")) };
        self.row("variants turned off", outcome)
    }

    fn examine<A: Accelerator>(&mut self, title: &str, open: impl Fn() -> Result<A>) -> Result<()> {
        self.sheet.line(format!("\n{title}"))?;
        let mut device = match open() {
            Ok(accelerator) => Device::new(accelerator),
            Err(error) => return self.row("opening it", Err(error.to_string())),
        };
        for (name, check) in checks(self.expected) {
            let outcome = check(&device);
            let failed = outcome.is_err();
            self.row(&name, outcome)?;
            // A device that was lost would fail every later check too.
            if failed && let Ok(accelerator) = open() {
                device = Device::new(accelerator);
            }
        }
        Ok(())
    }

    fn row(&mut self, name: &str, outcome: Outcome) -> Result<()> {
        let text = outcome.unwrap_or_else(|why| format!("FAILS: {}", why.replace('\n', "\n    ")));
        self.sheet.line(format!("  {name:22}{text}"))
    }
}

/// What to show for a check, or why it failed.
type Outcome = std::result::Result<String, String>;
type Check = Box<dyn Fn(&Device) -> Outcome>;

fn check_family(family: &Family, device: &Device) -> Outcome {
    let pair = [device.clone(), device.clone()];
    family.check_complete(&[pair]).map(|()| "passes".into()).map_err(|failure| failure.0)
}

fn checks(expected: StepResult) -> Vec<(String, Check)> {
    let mut checks: Vec<(String, Check)> = Vec::new();
    for family in FAMILIES {
        checks.push((family.name.into(), Box::new(|device| check_family(family, device))));
    }
    for dtype in [DType::F32, DType::BF16] {
        let products = move |device: &Device| {
            let flops = product_flops(device, dtype).map_err(|error| error.to_string())?;
            Ok(format!("{:.1} GFLOP/s", flops / 1e9))
        };
        let steps = move |device: &Device| {
            let speed =
                tokens_per_second(device, dtype, expected).map_err(|error| error.to_string())?;
            Ok(format!("{speed:.0} tokens/s"))
        };
        checks.push((format!("{dtype} matrix product"), Box::new(products)));
        checks.push((format!("{dtype} training step"), Box::new(steps)));
    }
    checks.push(("arithmetic".into(), Box::new(|device| Ok(device.kernels().arithmetic()))));
    checks
}

/// Of the timed model's first step, whose products are large enough for the tuned kernels.
#[derive(Clone, Copy, Debug)]
struct StepResult {
    loss: f32,
    grad_norm: f32,
}

impl StepResult {
    /// Fails unless it is `expected`, up to the rounding of `dtype`.
    fn check(self, expected: Self, dtype: DType) -> Result<()> {
        let tolerance = if dtype == DType::F32 { 1e-3 } else { 2e-2 };
        let is_close = |found: f32, expected: f32| (found / expected - 1.0).abs() < tolerance;
        if is_close(self.loss, expected.loss) && is_close(self.grad_norm, expected.grad_norm) {
            return Ok(());
        }
        Err(Error::Device(format!(
            "the loss is {} and the gradient's norm {}; the CPU's are {} and {}",
            self.loss, self.grad_norm, expected.loss, expected.grad_norm
        )))
    }
}

fn timed_model(device: &Device, dtype: DType) -> Result<Layer<Llama>> {
    // Every model then starts from the same weights.
    device.set_seed(0);
    let model = Llama::new(&LlamaConfig::from_json(TIMED_MODEL)?, device)?;
    MixedPrecision::new(dtype).apply(&model)?;
    Ok(model)
}

fn token_ids(device: &Device, batch_size: usize) -> Result<Tensor> {
    let ids = Vec::from_iter(0..(batch_size * SEQUENCE_LENGTH) as u32);
    Tensor::from_ids(device, &ids, &[batch_size, SEQUENCE_LENGTH])
}

fn first_step(model: &Layer<Llama>, device: &Device) -> Result<StepResult> {
    let ids = token_ids(device, 1)?;
    let loss = model.loss(&ids, &ids)?;
    loss.backward()?;
    let grad_norm = clip_grad_norm(&model.parameters(), f32::INFINITY)?;
    Ok(StepResult { loss: loss.item()?, grad_norm })
}

fn tokens_per_second(device: &Device, dtype: DType, expected: StepResult) -> Result<f64> {
    let model = timed_model(device, dtype)?;
    first_step(&model, device)?.check(expected, dtype)?;
    let mut optimizer = AdamW::new(model.parameters(), 1e-4);
    best_rate(&[1, 4, 16], |batch_size| {
        let ids = token_ids(device, batch_size)?;
        let time = best_time(device, || {
            optimizer.zero_grad();
            model.loss(&ids, &ids)?.backward()?;
            optimizer.step()
        })?;
        Ok((batch_size * SEQUENCE_LENGTH, time))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXPECTED: StepResult = StepResult { loss: 9.0, grad_norm: 2.0 };

    #[test]
    fn a_step_that_strays_from_the_cpus_fails() {
        let passes =
            |grad_norm, dtype| StepResult { grad_norm, ..EXPECTED }.check(EXPECTED, dtype).is_ok();
        assert!(passes(2.01, DType::BF16));
        assert!(!passes(2.01, DType::F32) && !passes(f32::NAN, DType::BF16));
    }

    #[test]
    fn a_device_that_fails_is_counted_and_named_in_the_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut sheet = Sheet::new(Some(file.path())).unwrap();
        let mut report = Report { sheet: &mut sheet, expected: EXPECTED };
        report
            .examine("a GPU", || Err::<Cpu, _>(Error::Device("it is lost\nfor good".into())))
            .unwrap();
        assert_eq!(sheet.failures, 1);
        let written = std::fs::read_to_string(file.path()).unwrap();
        assert_eq!(written, "\na GPU\n  opening it            FAILS: it is lost\n    for good\n");
    }
}
