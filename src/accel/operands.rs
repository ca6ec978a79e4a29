//! The list of kernels, and a way to visit the views in their arguments. Whatever wraps or imitates
//! a back end is written once from these.

use super::{AdamTensors, Attention, AttentionGradients, Pooler, SgdTensors, Target, View};
use crate::Result;

/// Calls `$with!` on the signatures, where `$buffer` is the buffer type. An argument in brackets
/// holds no view.
macro_rules! with_kernels {
    ($with:ident, $buffer:ty) => {
        $with! {
            fill([value]: f32, out: View<$buffer>);
            copy(x: View<$buffer>, out: View<$buffer>);
            unary([op]: Unary, x: View<$buffer>, out: View<$buffer>);
            unary_backward([op]: Unary, x: View<$buffer>, dy: View<$buffer>, dx: View<$buffer>);
            binary([op]: Binary, a: View<$buffer>, b: View<$buffer>, out: View<$buffer>);
            reduce([op]: Reduction, x: View<$buffer>, out: View<$buffer>);
            sum_squares({views}: &[View<$buffer>], out: View<$buffer>);
            matmul(a: View<$buffer>, b: View<$buffer>, out: Target<$buffer>);
            softmax([log]: bool, x: View<$buffer>, out: View<$buffer>);
            softmax_backward([log]: bool, y: View<$buffer>, dy: View<$buffer>, dx: View<$buffer>);
            norm(
                [norm]: Norm, x: View<$buffer>, weight: View<$buffer>, bias: Option<View<$buffer>>,
                out: View<$buffer>
            );
            norm_backward(
                [norm]: Norm, x: View<$buffer>, weight: View<$buffer>, dy: View<$buffer>,
                dx: Target<$buffer>, dweight: View<$buffer>
            );
            gated([activation]: Unary, gate: View<$buffer>, up: View<$buffer>, out: View<$buffer>);
            gated_backward(
                [activation]: Unary, gate: View<$buffer>, up: View<$buffer>, dy: View<$buffer>,
                dgate: View<$buffer>, dup: View<$buffer>
            );
            dropout([mask]: DropoutMask, x: View<$buffer>, out: View<$buffer>);
            rotary([inverse]: bool, x: View<$buffer>, turns: View<$buffer>, out: View<$buffer>);
            attention(operands: Attention<$buffer>);
            attention_backward(operands: Attention<$buffer>, gradients: AttentionGradients<$buffer>);
            convolution(
                [options]: Convolution, x: View<$buffer>, weight: View<$buffer>,
                bias: Option<View<$buffer>>, out: View<$buffer>
            );
            convolution_input_gradient(
                [options]: Convolution, weight: View<$buffer>, dy: View<$buffer>, dx: Target<$buffer>
            );
            convolution_weight_gradient(
                [options]: Convolution, x: View<$buffer>, dy: View<$buffer>, dweight: Target<$buffer>
            );
            pool(op: Pooler<$buffer>, [options]: Pooling, x: View<$buffer>, out: View<$buffer>);
            pool_backward(
                op: Pooler<$buffer>, [options]: Pooling, dy: View<$buffer>, dx: Target<$buffer>
            );
            gather_rows(table: View<$buffer>, ids: View<$buffer>, [first_id]: u32, out: View<$buffer>);
            scatter_add_rows(
                rows: View<$buffer>, ids: View<$buffer>, [first_id]: u32, table: View<$buffer>
            );
            cross_entropy_statistics(
                logits: View<$buffer>, targets: View<$buffer>, [first_class]: u32,
                statistics: View<$buffer>
            );
            cross_entropy_gradient(
                logits: View<$buffer>, targets: View<$buffer>, [first_class]: u32,
                log_sum_exp: View<$buffer>, weights: View<$buffer>
            );
            adam([step]: AdamStep, {parameters}: &[AdamTensors<$buffer>]);
            sgd([step]: SgdStep, {parameters}: &[SgdTensors<$buffer>]);
        }
    };
}

/// What the macros that [`with_kernels`] calls do with one of its arguments.
macro_rules! argument {
    (name [$name:ident]) => { $name };
    (name {$name:ident}) => { $name };
    (name $name:ident) => { $name };
    // With `$change` applied to each view.
    (mapped [$name:ident], $change:expr) => { $name };
    (mapped {$name:ident}, $change:expr) => { $name[..].map_views(stringify!($name), $change)? };
    (mapped $name:ident, $change:expr) => { $name.map_views(stringify!($name), $change)? };
    // As a kernel takes what is mapped.
    (passed {$name:ident}, $change:expr) => { &argument!(mapped {$name}, $change) };
    (passed $other:tt, $change:expr) => { argument!(mapped $other, $change) };
}
pub(super) use {argument, with_kernels};

/// What a kernel's signature calls a view.
#[derive(Clone, Copy)]
pub(super) struct Role {
    pub argument: &'static str,
    /// The field of the argument, or the argument itself.
    pub name: &'static str,
    /// The result is added to it.
    pub accumulates: bool,
}

pub(super) type Change<'f, 'a, 'b, B, C> =
    &'f mut dyn FnMut(Role, View<'a, B>) -> Result<View<'b, C>>;

/// An argument that holds views.
pub(super) trait Views<'a, B: 'a> {
    type On<'b, C: 'b>;

    fn map_views<'b, C>(
        &self,
        argument: &'static str,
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
        argument: &'static str,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<View<'b, C>> {
        change(Role { argument, name: argument, accumulates: false }, *self)
    }
}

impl<'a, B> Views<'a, B> for Target<'a, B> {
    type On<'b, C: 'b> = Target<'b, C>;

    fn map_views<'b, C>(
        &self,
        argument: &'static str,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<Target<'b, C>> {
        let role = Role { argument, name: argument, accumulates: self.accumulate };
        Ok(Target { view: change(role, self.view)?, accumulate: self.accumulate })
    }
}

impl<'a, B> Views<'a, B> for Pooler<'a, B> {
    type On<'b, C: 'b> = Pooler<'b, C>;

    fn map_views<'b, C>(
        &self,
        _: &'static str,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<Pooler<'b, C>> {
        Ok(match self {
            Self::Max { winners } => Pooler::Max { winners: winners.map_views("winners", change)? },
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
        argument: &'static str,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<Self::On<'b, C>> {
        self.as_ref().map(|own| own.map_views(argument, change)).transpose()
    }
}

impl<'a, B: 'a, T: Views<'a, B>> Views<'a, B> for [T] {
    type On<'b, C: 'b> = Vec<T::On<'b, C>>;

    fn map_views<'b, C>(
        &self,
        argument: &'static str,
        change: Change<'_, 'a, 'b, B, C>,
    ) -> Result<Self::On<'b, C>> {
        self.iter().map(|own| own.map_views(argument, change)).collect()
    }
}

macro_rules! views_in_fields {
    ($($name:ident { $($view:ident),+ $(; $($plain:ident),+)? } $($flag:ident)?,)+) => {$(
        impl<'a, B> Views<'a, B> for $name<'a, B> {
            type On<'b, C: 'b> = $name<'b, C>;

            fn map_views<'b, C>(
                &self,
                argument: &'static str,
                change: Change<'_, 'a, 'b, B, C>,
            ) -> Result<$name<'b, C>> {
                let mut in_field = |role, view| change(Role { argument, ..role }, view);
                Ok($name {
                    $($view: self.$view.map_views(stringify!($view), &mut in_field)?,)+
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
    Attention { query, key, value, output, log_sum_exp; scale, causal, dropout } causal,
    AttentionGradients { output, query, key, value },
    AdamTensors { value, gradient, mean, mean_square },
    SgdTensors { value, gradient, velocity },
}
