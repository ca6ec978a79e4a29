//! Hides an accelerator's buffer type, so that everything above is compiled once.

use std::any::Any;
use std::rc::Rc;

use super::{
    Accelerator, AdamStep, AdamTensors, Attention, AttentionGradients, Binary, Convolution,
    DropoutMask, MemoryStats, Norm, Pooler, Pooling, Reduction, SgdStep, SgdTensors, Target, Unary,
    View,
};
use crate::{Error, Result};

/// Some accelerator's buffer.
pub type AnyBuffer = Rc<dyn Any>;

pub(crate) fn downcast<B: 'static>(buffer: &AnyBuffer) -> Result<&B> {
    buffer.downcast_ref().ok_or_else(|| Error::invalid("kernel", "a tensor is on another device"))
}

/// A kernel argument that can be given back its buffer type.
trait Restore<B> {
    type Typed;
    fn restore(&self) -> Result<Self::Typed>;
}

impl<'a, B: 'static> Restore<B> for View<'a, AnyBuffer> {
    type Typed = View<'a, B>;
    fn restore(&self) -> Result<Self::Typed> {
        Ok(self.on(downcast(self.buffer)?))
    }
}

impl<B, T: Restore<B>> Restore<B> for Option<T> {
    type Typed = Option<T::Typed>;
    fn restore(&self) -> Result<Self::Typed> {
        self.as_ref().map(T::restore).transpose()
    }
}

impl<'a, B: 'static> Restore<B> for Pooler<'a, AnyBuffer> {
    type Typed = Pooler<'a, B>;
    fn restore(&self) -> Result<Self::Typed> {
        Ok(match self {
            Self::Max { winners } => Pooler::Max { winners: winners.restore()? },
            Self::Average => Pooler::Average,
        })
    }
}

macro_rules! restore_fields {
    ($($name:ident { $($view:ident),+ $(; $($plain:ident),+)? })+) => {$(
        impl<'a, B: 'static> Restore<B> for $name<'a, AnyBuffer> {
            type Typed = $name<'a, B>;
            fn restore(&self) -> Result<Self::Typed> {
                Ok($name { $($view: self.$view.restore()?,)+ $($($plain: self.$plain,)+)? })
            }
        }
    )+};
}

restore_fields! {
    Target { view; accumulate }
    Attention { query, key, value, output, log_sum_exp; scale, causal, dropout }
    AttentionGradients { output, query, key, value }
    AdamTensors { value, gradient, mean, mean_square }
    SgdTensors { value, gradient, velocity }
}

fn restore_all<B, T: Restore<B>>(arguments: &[T]) -> Result<Vec<T::Typed>> {
    arguments.iter().map(T::restore).collect()
}

/// Forwards kernels. An argument in brackets holds no buffer; one in braces is a list.
macro_rules! forward {
    ($($kernel:ident($($argument:tt: $type:ty),+);)+) => {$(
        fn $kernel(&self, $(forward!(@name $argument): $type),+) -> Result<()> {
            self.0.$kernel($(forward!(@pass $argument)),+)
        }
    )+};
    (@name [$name:ident]) => { $name };
    (@name {$name:ident}) => { $name };
    (@name $name:ident) => { $name };
    (@pass [$name:ident]) => { $name };
    (@pass {$name:ident}) => { &restore_all($name)? };
    (@pass $name:ident) => { $name.restore()? };
}

type AnyView<'a> = View<'a, AnyBuffer>;

pub(super) struct Erased<A>(pub A);

impl<A: Accelerator> Accelerator for Erased<A> {
    type Buffer = AnyBuffer;

    fn name(&self) -> String {
        self.0.name()
    }

    fn arithmetic(&self) -> String {
        self.0.arithmetic()
    }

    fn allocate(&self, bytes: usize) -> Result<AnyBuffer> {
        Ok(Rc::new(self.0.allocate(bytes)?))
    }

    fn write(&self, buffer: &AnyBuffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write(downcast(buffer)?, offset, bytes)
    }

    fn read(&self, buffer: &AnyBuffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.read(downcast(buffer)?, offset, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    fn memory(&self) -> MemoryStats {
        self.0.memory()
    }

    fn reset_peak_memory(&self) {
        self.0.reset_peak_memory();
    }

    forward! {
        fill([value]: f32, out: AnyView);
        copy(x: AnyView, out: AnyView);
        unary([op]: Unary, x: AnyView, out: AnyView);
        unary_backward([op]: Unary, x: AnyView, dy: AnyView, dx: AnyView);
        binary([op]: Binary, a: AnyView, b: AnyView, out: AnyView);
        reduce([op]: Reduction, x: AnyView, out: AnyView);
        sum_squares({views}: &[AnyView], out: AnyView);
        matmul(a: AnyView, b: AnyView, out: Target<AnyBuffer>);
        softmax([log]: bool, x: AnyView, out: AnyView);
        softmax_backward([log]: bool, y: AnyView, dy: AnyView, dx: AnyView);
        norm([norm]: Norm, x: AnyView, weight: AnyView, bias: Option<AnyView>, out: AnyView);
        norm_backward(
            [norm]: Norm, x: AnyView, weight: AnyView, dy: AnyView,
            dx: Target<AnyBuffer>, dweight: AnyView
        );
        gated([activation]: Unary, gate: AnyView, up: AnyView, out: AnyView);
        gated_backward(
            [activation]: Unary, gate: AnyView, up: AnyView, dy: AnyView,
            dgate: AnyView, dup: AnyView
        );
        dropout([mask]: DropoutMask, x: AnyView, out: AnyView);
        rotary([inverse]: bool, x: AnyView, turns: AnyView, out: AnyView);
        attention(operands: Attention<AnyBuffer>);
        attention_backward(
            operands: Attention<AnyBuffer>, gradients: AttentionGradients<AnyBuffer>
        );
        convolution(
            [options]: Convolution, x: AnyView, weight: AnyView, bias: Option<AnyView>, out: AnyView
        );
        convolution_input_gradient(
            [options]: Convolution, weight: AnyView, dy: AnyView, dx: Target<AnyBuffer>
        );
        convolution_weight_gradient(
            [options]: Convolution, x: AnyView, dy: AnyView, dweight: Target<AnyBuffer>
        );
        pool(op: Pooler<AnyBuffer>, [options]: Pooling, x: AnyView, out: AnyView);
        pool_backward(op: Pooler<AnyBuffer>, [options]: Pooling, dy: AnyView, dx: Target<AnyBuffer>);
        gather_rows(table: AnyView, ids: AnyView, [first_id]: u32, out: AnyView);
        scatter_add_rows(rows: AnyView, ids: AnyView, [first_id]: u32, table: AnyView);
        cross_entropy_statistics(
            logits: AnyView, targets: AnyView, [first_class]: u32, statistics: AnyView
        );
        cross_entropy_gradient(
            logits: AnyView, targets: AnyView, [first_class]: u32,
            log_sum_exp: AnyView, weights: AnyView
        );
        adam([step]: AdamStep, {parameters}: &[AdamTensors<AnyBuffer>]);
        sgd([step]: SgdStep, {parameters}: &[SgdTensors<AnyBuffer>]);
    }
}
