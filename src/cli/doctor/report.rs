//! What `doctor --report` adds: the conformance checks and a short benchmark of each device.

use std::time::Instant;

use super::sheet::Sheet;
use crate::accel::{Accelerator, Cpu};
use crate::conformance::FAMILIES;
use crate::console::{counted, duration};
use crate::launch::speed::{best_rate, best_time, product_flops};
use crate::models::{Llama, LlamaConfig};
use crate::optim::AdamW;
use crate::parallel::MixedPrecision;
use crate::{DType, Device, Result, Tensor};

/// 21M parameters, with heads as wide as those of real models.
const TIMED_MODEL: &str = r#"{"model_type": "llama", "vocab_size": 8192, "hidden_size": 512,
    "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8,
    "num_key_value_heads": 4}"#;
const SEQUENCE_LENGTH: usize = 512;

/// Examines every device, and gives whether all of them passed.
pub(super) fn examine_devices(sheet: &mut Sheet) -> Result<bool> {
    let (mut report, start) = (Report { sheet, failures: 0 }, Instant::now());
    report.examine("the CPU", Cpu::new)?;
    #[cfg(feature = "cuda")]
    for card in 0..crate::accel::cuda::survey::Survey::get().devices().unwrap_or(0) {
        report
            .examine(&format!("CUDA card {card}"), || crate::accel::Cuda::for_local_rank(card))?;
    }
    #[cfg(feature = "wgpu")]
    report.examine_adapters()?;

    let outcome = match report.failures {
        0 => "every check passed".into(),
        failures => format!("{} FAILED", counted(failures, "check")),
    };
    report.sheet.line(format!("\n{outcome}, in {}", duration(start.elapsed())))?;
    Ok(report.failures == 0)
}

struct Report<'a> {
    sheet: &'a mut Sheet,
    failures: usize,
}

impl Report<'_> {
    #[cfg(feature = "wgpu")]
    fn examine_adapters(&mut self) -> Result<()> {
        use crate::accel::wgpu::{Wgpu, adapters::usable_adapters, budget::Sharers};

        let adapters = usable_adapters();
        let has_gpu = adapters.iter().any(|adapter| !adapter.is_software());
        for adapter in adapters {
            if has_gpu && adapter.is_software() {
                self.sheet.line(format!("\n{adapter}\n  SKIPPED, since there is a GPU"))?;
            } else {
                self.examine(&adapter.to_string(), || Wgpu::open_shared(&adapter, Sharers::ALONE))?;
            }
        }
        Ok(())
    }

    fn examine<A: Accelerator>(&mut self, title: &str, open: impl Fn() -> Result<A>) -> Result<()> {
        self.sheet.line(format!("\n{title}"))?;
        let mut device = match open() {
            Ok(accelerator) => Device::new(accelerator),
            Err(error) => return self.row("opening it", Err(error.to_string())),
        };
        for (name, check) in checks() {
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
        self.failures += usize::from(outcome.is_err());
        let text = outcome.unwrap_or_else(|why| format!("FAILS: {}", why.replace('\n', "\n    ")));
        self.sheet.line(format!("  {name:22}{text}"))
    }
}

/// What to show for a check, or why it failed.
type Outcome = std::result::Result<String, String>;
type Check = Box<dyn Fn(&Device) -> Outcome>;

fn checks() -> Vec<(String, Check)> {
    let mut checks: Vec<(String, Check)> = Vec::new();
    for family in FAMILIES {
        let check = move |device: &Device| {
            let pair = [device.clone(), device.clone()];
            family.check_complete(&[pair]).map(|()| "passes".into()).map_err(|failure| failure.0)
        };
        checks.push((family.name.into(), Box::new(check)));
    }
    for dtype in [DType::F32, DType::BF16] {
        let products = move |device: &Device| {
            let flops = product_flops(device, dtype).map_err(|error| error.to_string())?;
            Ok(format!("{:.1} GFLOP/s", flops / 1e9))
        };
        let steps = move |device: &Device| {
            let speed = tokens_per_second(device, dtype).map_err(|error| error.to_string())?;
            Ok(format!("{speed:.0} tokens/s"))
        };
        checks.push((format!("{dtype} matrix product"), Box::new(products)));
        checks.push((format!("{dtype} training step"), Box::new(steps)));
    }
    checks.push(("arithmetic".into(), Box::new(|device| Ok(device.kernels().arithmetic()))));
    checks
}

fn tokens_per_second(device: &Device, dtype: DType) -> Result<f64> {
    let model = Llama::new(&LlamaConfig::from_json(TIMED_MODEL)?, device)?;
    MixedPrecision::new(dtype).apply(&model)?;
    let mut optimizer = AdamW::new(model.parameters(), 1e-4);
    best_rate(&[1, 4, 16], |batch_size| {
        let tokens = batch_size * SEQUENCE_LENGTH;
        let ids = Vec::from_iter(0..tokens as u32);
        let ids = Tensor::from_ids(device, &ids, &[batch_size, SEQUENCE_LENGTH])?;
        let time = best_time(device, || {
            optimizer.zero_grad();
            model.loss(&ids, &ids)?.backward()?;
            optimizer.step()
        })?;
        Ok((tokens, time))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn a_device_that_fails_is_counted_and_named_in_the_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut sheet = Sheet::new(Some(file.path())).unwrap();
        let mut report = Report { sheet: &mut sheet, failures: 0 };
        report
            .examine("a GPU", || Err::<Cpu, _>(Error::Device("it is lost\nfor good".into())))
            .unwrap();
        assert_eq!(report.failures, 1);
        let written = std::fs::read_to_string(file.path()).unwrap();
        assert_eq!(written, "\na GPU\n  opening it            FAILS: it is lost\n    for good\n");
    }
}
