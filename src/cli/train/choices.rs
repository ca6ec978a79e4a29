//! The values of the flags that choose among a few words.

use clap::ValueEnum;

use crate::DType;
use crate::train::{LrSchedule, Precision};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum ScheduleFlag {
    /// Falls along half a cosine, to --min-lr at the last step
    Cosine,
    Constant,
    /// Falls along a line to --min-lr
    Linear,
    /// Warmup-stable-decay: constant, and then linear over the last --decay-steps
    Wsd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum LayoutFlag {
    Auto,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum ObjectiveFlag {
    /// To predict the targets of each sample
    Sft,
    /// To prefer each record's `chosen` answer to its `rejected` one
    Dpo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum PrecisionFlag {
    F32,
    /// bf16 parameters, activations and gathers, over f32 weights, gradients and optimizer state
    Bf16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum ExportDtype {
    F32,
    Bf16,
}

impl From<ExportDtype> for DType {
    fn from(dtype: ExportDtype) -> Self {
        match dtype {
            ExportDtype::F32 => Self::F32,
            ExportDtype::Bf16 => Self::BF16,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum ReduceDtype {
    F32,
    /// Half the traffic, for a rounding at each rank; stored gradients stay f32
    Bf16,
}

impl From<ScheduleFlag> for LrSchedule {
    fn from(flag: ScheduleFlag) -> Self {
        match flag {
            ScheduleFlag::Cosine => Self::Cosine,
            ScheduleFlag::Constant => Self::Constant,
            ScheduleFlag::Linear => Self::Linear,
            ScheduleFlag::Wsd => Self::Wsd,
        }
    }
}

impl From<PrecisionFlag> for Precision {
    fn from(flag: PrecisionFlag) -> Self {
        match flag {
            PrecisionFlag::F32 => Self::F32,
            PrecisionFlag::Bf16 => Self::Bf16,
        }
    }
}

impl From<ReduceDtype> for Precision {
    fn from(flag: ReduceDtype) -> Self {
        match flag {
            ReduceDtype::F32 => Self::F32,
            ReduceDtype::Bf16 => Self::Bf16,
        }
    }
}
