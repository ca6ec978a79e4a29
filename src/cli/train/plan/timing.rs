//! The least time that a step can take.

use clap::Args;

use crate::cli::flag_values::{not_negative, positive};
use crate::train::Forecast;

/// With no speeds given, layouts are ranked as if these were: 1,000 FLOPs take as long as a byte.
const ASSUMED_TFLOPS: f64 = 100.0;
const ASSUMED_GBITS: f64 = 800.0;

#[derive(Args, Default)]
#[command(next_help_heading = "Plan")]
pub(super) struct SpeedFlags {
    /// A device's speed in matrix products, in 10^12 FLOP/s
    #[arg(long, value_name = "X", value_parser = positive, requires = "link_gbits")]
    tflops: Option<f64>,
    /// What a rank can send, in Gbit/s
    #[arg(long, value_name = "X", value_parser = positive, requires = "tflops")]
    link_gbits: Option<f64>,
    /// The same among the ranks of --tp [default: --link-gbits]
    #[arg(long, value_name = "X", value_parser = positive, requires = "tflops")]
    tp_link_gbits: Option<f64>,
    /// The microseconds from one rank to the next [default: none]
    #[arg(long, value_name = "X", value_parser = not_negative, requires = "tflops")]
    latency_us: Option<f64>,
}

/// Seconds.
#[derive(Clone, Copy)]
pub(super) struct Times {
    pub compute: f64,
    /// Its collectives are waited for at once.
    pub tensor_parallel: f64,
    /// Its collectives overlap the rest.
    pub data_parallel: f64,
}

impl Times {
    pub fn floor(self) -> f64 {
        (self.compute + self.tensor_parallel).max(self.data_parallel)
    }

    /// Overlap is never perfect, so of two layouts with one floor, the one that sends less is better.
    pub fn merit(self) -> f64 {
        self.floor() + 0.1 * self.data_parallel
    }
}

impl SpeedFlags {
    pub fn are_given(&self) -> bool {
        self.tflops.is_some()
    }

    pub fn times(&self, forecast: &Forecast) -> Times {
        let link = self.link_gbits.unwrap_or(ASSUMED_GBITS);
        let along = |axis: &str, gbits: f64| {
            let traffic = forecast.traffic.get(axis).copied().unwrap_or_default();
            // A ring passes each chunk on as it comes, so latency hides behind a long transfer.
            (traffic.sent_bytes as f64 * 8e-9 / gbits)
                .max(traffic.hops as f64 * self.latency_us.unwrap_or(0.0) * 1e-6)
        };
        let bytes = ["dp", "fsdp"]
            .map(|axis| forecast.traffic.get(axis).map_or(0, |traffic| traffic.sent_bytes));
        // The two share the rank's link.
        let shared = bytes.iter().sum::<u64>() as f64 * 8e-9 / link;
        Times {
            compute: forecast.flops / self.tflops.unwrap_or(ASSUMED_TFLOPS) / 1e12,
            tensor_parallel: along("tp", self.tp_link_gbits.unwrap_or(link)),
            data_parallel: shared.max(along("dp", link)).max(along("fsdp", link)),
        }
    }
}
