//! Visits the views in kernels' arguments.

use super::{
    AdamTensors, Attention, AttentionGradients, Blocks, DeltaInputs, Pooler, Residual, SgdTensors,
    Target, View,
};
use crate::Result;

/// What a kernel does with a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    Read,
    Write,
    Update,
}

pub(super) type Change<'f, 'a, 'b, B, C> =
    &'f mut dyn FnMut(Usage, View<'a, B>) -> Result<View<'b, C>>;

/// An argument that holds views.
pub(super) trait Views<'a, B: 'a> {
    type On<'b, C: 'b>;

    fn map_views<'b, C>(
        &self,
        usage: Usage,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<Self::On<'b, C>>;

    /// Whatever else it holds that a reader would want to know.
    fn settings(&self) -> Option<&'static str> {
        None
    }
}

impl<'a, B> Views<'a, B> for View<'a, B> {
    type On<'b, C: 'b> = View<'b, C>;

    fn map_views<'b, C>(
        &self,
        usage: Usage,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<View<'b, C>> {
        change(usage, *self)
    }
}

impl<'a, B> Views<'a, B> for Target<'a, B> {
    type On<'b, C: 'b> = Target<'b, C>;

    fn map_views<'b, C>(
        &self,
        usage: Usage,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<Target<'b, C>> {
        let usage = if self.accumulate { Usage::Update } else { usage };
        Ok(Target { view: change(usage, self.view)?, accumulate: self.accumulate })
    }
}

impl<'a, B> Views<'a, B> for Pooler<'a, B> {
    type On<'b, C: 'b> = Pooler<'b, C>;

    fn map_views<'b, C>(
        &self,
        usage: Usage,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<Pooler<'b, C>> {
        Ok(match self {
            Self::Max { winners } => Pooler::Max { winners: change(usage, *winners)? },
            Self::Average => Pooler::Average,
        })
    }

    fn settings(&self) -> Option<&'static str> {
        Some(if matches!(self, Self::Average) { "Average" } else { "Max" })
    }
}

impl<'a, B: 'a, T: Views<'a, B>> Views<'a, B> for Option<T> {
    type On<'b, C: 'b> = Option<T::On<'b, C>>;

    fn map_views<'b, C>(
        &self,
        usage: Usage,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<Self::On<'b, C>> {
        self.as_ref().map(|operand| operand.map_views(usage, change)).transpose()
    }
}

impl<'a, B: 'a, T: Views<'a, B>> Views<'a, B> for [T] {
    type On<'b, C: 'b> = Vec<T::On<'b, C>>;

    fn map_views<'b, C>(
        &self,
        usage: Usage,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<Self::On<'b, C>> {
        self.iter().map(|operand| operand.map_views(usage, change)).collect()
    }
}

macro_rules! views_in_fields {
    (@usage read $usage:ident) => { Usage::Read };
    (@usage result $usage:ident) => { $usage };
    ($($name:ident { $($use:ident $view:ident),+ $(; $($plain:ident),+)? } $($flag:ident)?,)+) => {$(
        impl<'a, B> Views<'a, B> for $name<'a, B> {
            type On<'b, C: 'b> = $name<'b, C>;

            fn map_views<'b, C>(
                &self,
                usage: Usage,
                change: Change<'_, 'a, 'b, B, C>,
            ) -> Result<$name<'b, C>> {
                Ok($name {
                    $($view: self.$view.map_views(views_in_fields!(@usage $use usage), change)?,)+
                    $($($plain: self.$plain,)+)?
                })
            }

            $(fn settings(&self) -> Option<&'static str> {
                self.$flag.then_some(stringify!($flag))
            })?
        }
    )+};
}

views_in_fields! {
    Attention {
        read query, read key, read value, result output, result log_sum_exp; scale, causal, dropout
    } causal,
    AttentionGradients { read output, result query, result key, result value },
    DeltaInputs { result packed, result log_decay, result beta },
    Residual { read x, read term, result sum },
    Blocks { result words; format, columns },
    AdamTensors { result value, read gradient, result mean, result mean_square },
    SgdTensors { result value, read gradient, result velocity },
}
