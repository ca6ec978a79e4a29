//! The list of kernels: what each does with its arguments, and what a call costs. Whatever wraps
//! or imitates a back end is written once from it.

/// Calls `$with!` on the declarations, where `$buffer` is the buffer type.
///
/// Each argument starts with its [`Usage`](super::operands::Usage). That of a struct applies to its
/// results, and its other fields are read. An argument in brackets holds no view, and one in braces
/// is a slice. After the arrow comes the call's [`Cost`](super::cost::Cost).
macro_rules! with_kernels {
    ($with:ident, $buffer:ty) => {
        $with! {
            fill(Read [value]: f32, Write out: View<$buffer>) => Cost::NONE;
            copy(Read x: View<$buffer>, Write out: View<$buffer>)
                => Cost::of_kind(Kind::Conversion);
            convert_each(Read {sources}: &[View<$buffer>], Write {outs}: &[View<$buffer>])
                => Cost::of_kind(Kind::Conversion);
            unary(Read [op]: Unary, Read x: View<$buffer>, Write out: View<$buffer>) => Cost::NONE;
            unary_backward(
                Read [op]: Unary, Read x: View<$buffer>, Read dy: View<$buffer>,
                Write dx: View<$buffer>
            ) => Cost::NONE;
            binary(
                Read [op]: Binary, Read a: View<$buffer>, Read b: View<$buffer>,
                Write out: View<$buffer>
            ) => Cost::NONE;
            reduce(Read [op]: Reduction, Read x: View<$buffer>, Write out: View<$buffer>)
                => Cost::NONE.widening(&[out]);
            sum_squares(Read {views}: &[View<$buffer>], Write out: View<$buffer>) => Cost::NONE;
            matmul(Read a: View<$buffer>, Read b: View<$buffer>, Write out: Target<$buffer>)
                => Cost::of_kind(Kind::BatchedProduct)
                    .products(out.view, size(a, 2))
                    .on_gpus(|gpu| gpu.matmul(a, b, out.view));
            dequantize(Read blocks: Blocks<$buffer>, Write out: View<$buffer>)
                => Cost::of_kind(Kind::Conversion);
            quantized_matmul(
                Read [transposed]: bool, Read a: View<$buffer>, Read weight: Blocks<$buffer>,
                Write out: Target<$buffer>
            ) => Cost::NONE
                .products(out.view, size(a, 1))
                .on_gpus(|gpu| gpu.quantized_matmul(a, out.view));
            softmax(Read [log]: bool, Read x: View<$buffer>, Write out: View<$buffer>)
                => Cost::NONE;
            softmax_backward(
                Read [log]: bool, Read y: View<$buffer>, Read dy: View<$buffer>,
                Write dx: View<$buffer>
            ) => Cost::NONE;
            norm(
                Read [norm]: Norm, Read x: View<$buffer>, Read weight: View<$buffer>,
                Read bias: Option<View<$buffer>>, Write out: View<$buffer>
            ) => Cost::NONE.widening(&[weight]);
            add_norm(
                Read [norm]: Norm, Write residual: Residual<$buffer>, Read weight: View<$buffer>,
                Read bias: Option<View<$buffer>>, Write out: View<$buffer>
            ) => Cost::NONE.widening(&[weight]);
            norm_backward(
                Read [norm]: Norm, Read x: View<$buffer>, Read weight: View<$buffer>,
                Read dy: View<$buffer>, Write dx: Target<$buffer>, Write dweight: View<$buffer>
            ) => Cost::NONE.widening(&[weight, dweight]);
            gated(
                Read [activation]: Unary, Read gate: View<$buffer>, Read up: View<$buffer>,
                Write out: View<$buffer>
            ) => Cost::NONE;
            gated_backward(
                Read [activation]: Unary, Read gate: View<$buffer>, Read up: View<$buffer>,
                Read dy: View<$buffer>, Write dgate: View<$buffer>, Write dup: View<$buffer>
            ) => Cost::NONE;
            dropout(Read [mask]: DropoutMask, Read x: View<$buffer>, Write out: View<$buffer>)
                => Cost::NONE;
            rotary(
                Read [inverse]: bool, Read x: View<$buffer>, Read cos_sin: View<$buffer>,
                Write out: View<$buffer>
            ) => Cost::NONE.widening(&[cos_sin]);
            attention(Write operands: Attention<$buffer>)
                => Cost::attention(&operands, &AttentionOptions::default());
            attention_backward(
                Read operands: Attention<$buffer>, Write gradients: AttentionGradients<$buffer>
            ) => Cost::attention_backward(&operands, &AttentionOptions::default(), &gradients);
            attention_with_options(
                Write operands: Attention<$buffer>, Read [options]: AttentionOptions
            ) => Cost::attention(&operands, &options);
            attention_with_options_backward(
                Read operands: Attention<$buffer>, Read [options]: AttentionOptions,
                Write gradients: AttentionGradients<$buffer>
            ) => Cost::attention_backward(&operands, &options, &gradients);
            causal_conv_silu(
                Read [samples]: Option<SampleBounds>, Read x: View<$buffer>,
                Read weight: View<$buffer>, Write out: View<$buffer>
            ) => Cost::NONE.products(out, size(weight, 2));
            causal_conv_silu_backward(
                Read [samples]: Option<SampleBounds>, Read x: View<$buffer>,
                Read weight: View<$buffer>, Read dy: View<$buffer>, Write dx: View<$buffer>,
                Write dweight: View<$buffer>
            ) => Cost::causal_conv_backward(x, weight);
            gated_delta_rule(
                Read [heads]: DeltaHeads, Read [samples]: Option<SampleBounds>,
                Read inputs: DeltaInputs<$buffer>, Update state: Option<View<$buffer>>,
                Write out: View<$buffer>
            ) => Cost::delta_rule(heads, samples.as_ref(), &inputs, false);
            gated_delta_rule_backward(
                Read [heads]: DeltaHeads, Read [samples]: Option<SampleBounds>,
                Read inputs: DeltaInputs<$buffer>, Read dy: View<$buffer>,
                Write gradients: DeltaInputs<$buffer>
            ) => Cost::delta_rule(heads, samples.as_ref(), &inputs, true);
            convolution(
                Read [options]: Convolution, Read x: View<$buffer>, Read weight: View<$buffer>,
                Read bias: Option<View<$buffer>>, Write out: View<$buffer>
            ) => Cost::NONE
                .products(out, filter_len(weight))
                .widening(&[x, weight, out])
                .holding(x.numel())
                .on_gpus(|gpu| gpu.convolution([x, weight, out], None));
            convolution_input_gradient(
                Read [options]: Convolution, Read weight: View<$buffer>, Read dy: View<$buffer>,
                Write dx: Target<$buffer>
            ) => Cost::NONE
                .products(dy, filter_len(weight))
                .widening(&[weight, dy, dx.view])
                .holding(dx.view.numel())
                .on_gpus(|gpu| gpu.convolution([dx.view, weight, dy], Some(dx.view)));
            convolution_weight_gradient(
                Read [options]: Convolution, Read x: View<$buffer>, Read dy: View<$buffer>,
                Write dweight: Target<$buffer>
            ) => Cost::NONE
                .products(dy, filter_len(dweight.view))
                .widening(&[x, dy, dweight.view])
                .holding(x.numel())
                .on_gpus(|gpu| gpu.convolution([x, dweight.view, dy], Some(dweight.view)));
            pool(
                Write op: Pooler<$buffer>, Read [options]: Pooling, Read x: View<$buffer>,
                Write out: View<$buffer>
            ) => Cost::NONE.widening(&[x, out]);
            pool_backward(
                Read op: Pooler<$buffer>, Read [options]: Pooling, Read dy: View<$buffer>,
                Write dx: Target<$buffer>
            ) => Cost::NONE.widening(&[dy, dx.view]);
            gather_rows(
                Read table: View<$buffer>, Read ids: View<$buffer>, Read [first_id]: u32,
                Write out: View<$buffer>
            ) => Cost::NONE;
            scatter_add_rows(
                Read rows: View<$buffer>, Read ids: View<$buffer>, Read [first_id]: u32,
                Update table: View<$buffer>
            ) => Cost::NONE.widening(&[table]).on_gpus(|gpu| gpu.scatter_add_rows(rows, ids));
            cross_entropy_statistics(
                Read logits: View<$buffer>, Read targets: View<$buffer>, Read [first_class]: u32,
                Write statistics: View<$buffer>
            ) => Cost::NONE;
            cross_entropy_gradient(
                Update logits: View<$buffer>, Read targets: View<$buffer>, Read [first_class]: u32,
                Read log_sum_exp: View<$buffer>, Read weights: View<$buffer>
            ) => Cost::NONE;
            adam(Read [step]: AdamStep, Update {parameters}: &[AdamTensors<$buffer>])
                => Cost::of_kind(Kind::Optimizer);
            sgd(Read [step]: SgdStep, Update {parameters}: &[SgdTensors<$buffer>])
                => Cost::of_kind(Kind::Optimizer);
        }
    };
}

/// What the macros that [`with_kernels`] calls do with one of its arguments.
macro_rules! argument {
    (name [$name:ident]) => { $name };
    (name {$name:ident}) => { $name };
    (name $name:ident) => { $name };
    // With `$change` applied to each view.
    (mapped $usage:ident [$name:ident], $change:expr) => { Clone::clone(&$name) };
    (mapped $usage:ident {$name:ident}, $change:expr) => {
        $name[..].map_views(Usage::$usage, $change)?
    };
    (mapped $usage:ident $name:ident, $change:expr) => {
        $name.map_views(Usage::$usage, $change)?
    };
    // As a kernel takes what is mapped.
    (passed $usage:ident {$name:ident}, $change:expr) => {
        &argument!(mapped $usage {$name}, $change)
    };
    (passed $usage:ident $other:tt, $change:expr) => { argument!(mapped $usage $other, $change) };
}
pub(super) use {argument, with_kernels};
