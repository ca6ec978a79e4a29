//! Each operation of a training step, as work to time.

use gradmesh::accel::{
    AdamStep, AdamTensors, Attention, AttentionGradients, AttentionOptions, Binary, Blocks,
    Convolution, Norm, Quantization, Residual, SampleBounds, Target, Unary, View,
};
use gradmesh::models::{Llama, LlamaConfig};
use gradmesh::optim::AdamW;
use gradmesh::parallel::{MixedPrecision, clip_grad_norm};
use gradmesh::{DType, Device, Result, Tensor};
use serde::Serialize;

use crate::array::Array;
use crate::random::token_ids;
use crate::shape::Shape;
use crate::work::{Kernels, Work};

const RMS_NORM: Norm = Norm { centered: false, eps: 1e-5 };

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    Forward,
    Backward,
    Both,
}

/// The three products of a linear layer.
#[derive(Clone, Copy)]
pub enum Product {
    Output,
    InputGradient,
    WeightGradient,
}

/// Makes the operations of a model of `shape`, whose activations are of `dtype`.
#[derive(Clone, Copy)]
pub struct Operations<'a> {
    pub device: &'a Device,
    pub dtype: DType,
    pub shape: Shape,
}

fn overwritten<B>(view: View<B>) -> Target<B> {
    Target { view, accumulate: false }
}

impl Operations<'_> {
    fn array(self, shape: &[usize]) -> Result<Array> {
        Array::random(self.device, self.dtype, shape)
    }

    fn floats(self, shape: &[usize]) -> Result<Array> {
        Array::random(self.device, DType::F32, shape)
    }

    /// `width` values for each token.
    fn rows(self, width: usize) -> Result<Array> {
        self.array(&[self.shape.tokens(), width])
    }

    fn ids(self, count: usize) -> Result<Array> {
        Array::ids(self.device, &Vec::from_iter(token_ids(self.shape.vocabulary).take(count)))
    }

    pub fn copy(self, len: usize) -> Result<Work> {
        let arrays = [self.floats(&[len])?, self.floats(&[len])?];
        Ok(Work::on_arrays(self.device, arrays, |kernels, [x, out]| kernels.copy(x, out)))
    }

    pub fn square_product(self, side: usize) -> Result<Work> {
        // Of the three, this has neither factor transposed.
        self.linear(Product::InputGradient, [side; 3])
    }

    /// With the operands laid out as a layer has them.
    pub fn linear(self, product: Product, [rows, inputs, outputs]: [usize; 3]) -> Result<Work> {
        let (x, y) = (self.array(&[1, rows, inputs])?, self.array(&[1, rows, outputs])?);
        let weight = [1, outputs, inputs];
        let arrays = match product {
            Product::Output => [x, self.array(&weight)?.transposed(), y],
            Product::InputGradient => [y, self.array(&weight)?, x],
            Product::WeightGradient => [y.transposed(), x, self.floats(&weight)?],
        };
        let work = Work::on_arrays(self.device, arrays, |kernels, [a, b, out]| {
            kernels.matmul(a, b, overwritten(out))
        });
        Ok(work.with_flops(2.0 * (rows * inputs * outputs) as f64))
    }

    /// Causal. With `records`, the batch is samples of those lengths, end to end.
    pub fn attention(self, pass: Pass, records: Option<&[usize]>) -> Result<Work> {
        let Shape { batch, length, heads, kv_heads, .. } = self.shape;
        let lengths = records.map_or(vec![length; batch], Vec::from);
        let (batch, length) = records.map_or((batch, length), |lengths| (1, lengths.iter().sum()));
        let mut options = AttentionOptions::default();
        options.samples =
            records.map(|lengths| SampleBounds::from_lengths(lengths.to_vec())).transpose()?;
        let width = self.shape.head_width();
        let of_heads = |heads| self.array(&[batch, length, heads, width]);
        let operands =
            [of_heads(heads)?, of_heads(kv_heads)?, of_heads(kv_heads)?, of_heads(heads)?];
        let gradients =
            [of_heads(heads)?, of_heads(kv_heads)?, of_heads(kv_heads)?, of_heads(heads)?];
        let log_sum_exp = self.floats(&[batch, heads, length])?;
        let forward_bytes: usize = operands.iter().map(Array::bytes).sum();

        let run = move |kernels: &Kernels, pass| {
            let [query, key, value, output] = operands.each_ref().map(Array::view);
            let operands = || Attention {
                query,
                key,
                value,
                output,
                log_sum_exp: log_sum_exp.view(),
                scale: (width as f32).sqrt().recip(),
                causal: true,
                dropout: None,
            };
            if pass != Pass::Backward {
                kernels.attention_with_options(operands(), options.clone())?;
            }
            if pass != Pass::Forward {
                let [query, key, value, output] = gradients.each_ref().map(Array::view);
                let gradients = AttentionGradients { query, key, value, output };
                kernels.attention_with_options_backward(operands(), options.clone(), gradients)?;
            }
            Ok(())
        };
        // Backward reads what forward writes.
        run(self.device.kernels(), Pass::Forward)?;
        let forwards = match pass {
            Pass::Forward => 1,
            Pass::Backward => 2,
            Pass::Both => 3,
        };
        let forward_flops: f64 =
            lengths.iter().map(|&length| self.shape.attention_flops(length)).sum();
        let device = self.device.clone();
        let work = Work::new(self.device, move || run(device.kernels(), pass));
        Ok(work.with_flops(forwards as f64 * forward_flops).with_bytes(forwards * forward_bytes))
    }

    pub fn norm(self) -> Result<Work> {
        let width = self.shape.width;
        let arrays = [self.rows(width)?, self.array(&[width])?, self.rows(width)?];
        Ok(Work::on_arrays(self.device, arrays, |kernels, [x, weight, out]| {
            kernels.norm(RMS_NORM, x, weight, None, out)
        }))
    }

    pub fn add_norm(self) -> Result<Work> {
        let rows = || self.rows(self.shape.width);
        let arrays = [rows()?, rows()?, rows()?, self.array(&[self.shape.width])?, rows()?];
        Ok(Work::on_arrays(self.device, arrays, |kernels, [x, term, sum, weight, out]| {
            kernels.add_norm(RMS_NORM, Residual::new(x, term, sum), weight, None, out)
        }))
    }

    /// It adds to the residual's gradient.
    pub fn norm_backward(self) -> Result<Work> {
        let width = self.shape.width;
        let (x, dy, dx) = (self.rows(width)?, self.rows(width)?, self.rows(width)?);
        let updated = dx.bytes();
        let arrays = [x, self.array(&[width])?, dy, dx, self.floats(&[width])?];
        let work = Work::on_arrays(self.device, arrays, |kernels, [x, weight, dy, dx, dweight]| {
            let dx = Target { view: dx, accumulate: true };
            kernels.norm_backward(RMS_NORM, x, weight, dy, dx, dweight)
        });
        Ok(work.with_more_bytes(updated))
    }

    pub fn add(self) -> Result<Work> {
        let width = self.shape.width;
        let arrays = [self.rows(width)?, self.rows(width)?, self.rows(width)?];
        Ok(Work::on_arrays(self.device, arrays, |kernels, [a, b, out]| {
            kernels.binary(Binary::Add, a, b, out)
        }))
    }

    pub fn swiglu(self) -> Result<Work> {
        let rows = || self.rows(self.shape.mlp_width);
        Ok(Work::on_arrays(self.device, [rows()?, rows()?, rows()?], |kernels, [gate, up, out]| {
            kernels.gated(Unary::Silu, gate, up, out)
        }))
    }

    pub fn swiglu_backward(self) -> Result<Work> {
        let rows = || self.rows(self.shape.mlp_width);
        let arrays = [rows()?, rows()?, rows()?, rows()?, rows()?];
        Ok(Work::on_arrays(self.device, arrays, |kernels, [gate, up, dy, dgate, dup]| {
            kernels.gated_backward(Unary::Silu, gate, up, dy, dgate, dup)
        }))
    }

    pub fn rotary(self) -> Result<Work> {
        let (Shape { batch, length, heads, .. }, width) = (self.shape, self.shape.head_width());
        let queries = || self.array(&[batch, length, heads, width]);
        let arrays = [queries()?, self.floats(&[length, 2, width / 2])?, queries()?];
        Ok(Work::on_arrays(self.device, arrays, |kernels, [x, cos_sin, out]| {
            kernels.rotary(false, x, cos_sin, out)
        }))
    }

    pub fn embedding(self) -> Result<Work> {
        let Shape { vocabulary, width, .. } = self.shape;
        let out = self.rows(width)?;
        let bytes = 2 * out.bytes();
        let arrays = [self.array(&[vocabulary, width])?, self.ids(self.shape.tokens())?, out];
        let work = Work::on_arrays(self.device, arrays, |kernels, [table, ids, out]| {
            kernels.gather_rows(table, ids, 0, out)
        });
        Ok(work.with_bytes(bytes))
    }

    pub fn embedding_backward(self) -> Result<Work> {
        let (Shape { vocabulary, width, .. }, tokens) = (self.shape, self.shape.tokens());
        let distinct =
            std::collections::HashSet::<_>::from_iter(token_ids(vocabulary).take(tokens));
        let dy = self.rows(width)?;
        let bytes = dy.bytes() + 2 * distinct.len() * width * size_of::<f32>();
        let arrays = [dy, self.ids(tokens)?, self.floats(&[vocabulary, width])?];
        let work = Work::on_arrays(self.device, arrays, |kernels, [dy, ids, table]| {
            kernels.scatter_add_rows(dy, ids, 0, table)
        });
        Ok(work.with_bytes(bytes))
    }

    pub fn cross_entropy(self, rows: usize) -> Result<Work> {
        let logits = self.array(&[rows, self.shape.vocabulary])?;
        let arrays = [logits, self.ids(rows)?, self.floats(&[3, rows])?];
        Ok(Work::on_arrays(self.device, arrays, |kernels, [logits, targets, statistics]| {
            kernels.cross_entropy_statistics(logits, targets, 0, statistics)
        }))
    }

    pub fn cross_entropy_backward(self, rows: usize) -> Result<Work> {
        let logits = self.array(&[rows, self.shape.vocabulary])?;
        let (updated, full) = (logits.bytes(), |value| Array::full(self.device, value, &[rows]));
        let arrays = [logits, self.ids(rows)?, full(10.0)?, full(1.0)?];
        let work = Work::on_arrays(self.device, arrays, |kernels, [logits, ids, sums, weights]| {
            kernels.cross_entropy_gradient(logits, ids, 0, sums, weights)
        });
        Ok(work.with_more_bytes(updated))
    }

    /// Of one layer's weights, as are the next three.
    pub fn cast(self) -> Result<Work> {
        let weights = [self.shape.layer_weights()];
        let arrays = [self.floats(&weights)?, self.array(&weights)?];
        Ok(Work::on_arrays(self.device, arrays, |kernels, [x, out]| {
            kernels.convert_each(&[x], &[out])
        }))
    }

    pub fn dequantize(self, format: Quantization) -> Result<Work> {
        let (rows, columns) = (self.shape.layer_weights() / self.shape.width, self.shape.width);
        let words = Array::random(self.device, DType::U32, &[rows, format.row_words(columns)])?;
        let arrays = [words, self.array(&[rows, columns])?];
        Ok(Work::on_arrays(self.device, arrays, move |kernels, [words, out]| {
            kernels.dequantize(Blocks::new(words, format, columns), out)
        }))
    }

    pub fn gradient_norm(self) -> Result<Work> {
        let arrays = [self.floats(&[self.shape.layer_weights()])?, self.floats(&[1])?];
        Ok(Work::on_arrays(self.device, arrays, |kernels, [gradient, out]| {
            kernels.sum_squares(&[gradient], out)
        }))
    }

    pub fn adam(self) -> Result<Work> {
        let weights = [self.shape.layer_weights()];
        let (random, ones) = (|| self.floats(&weights), Array::full(self.device, 1.0, &weights)?);
        let updated = 3 * ones.bytes();
        let step = AdamStep {
            gradient_scale: 1.0,
            l2: 0.0,
            one_minus_beta1: 0.1,
            beta2: 0.95,
            one_minus_beta2: 0.05,
            decay: 1.0,
            step_size: 1e-5,
            root_correction: 1.0,
            eps: 1e-8,
        };
        let arrays = [random()?, random()?, random()?, ones];
        let work = Work::on_arrays(self.device, arrays, move |kernels, views| {
            let [value, gradient, mean, mean_square] = views;
            kernels.adam(step, &[AdamTensors { value, gradient, mean, mean_square }])
        });
        Ok(work.with_more_bytes(updated))
    }

    /// 3 × 3, with both gradients. Its result is shaped like `images`.
    pub fn convolution(self, images: [usize; 4]) -> Result<Work> {
        let (channels, options) = (images[1], Convolution::default().padding(1));
        let (maps, weight) = (|| self.array(&images), [channels, channels, 3, 3]);
        let arrays = [maps()?, self.array(&weight)?, maps()?, maps()?, self.floats(&weight)?];
        let work = Work::on_arrays(self.device, arrays, move |kernels, [x, weight, y, dx, dw]| {
            kernels.convolution(options, x, weight, None, y)?;
            kernels.convolution_input_gradient(options, weight, y, overwritten(dx))?;
            kernels.convolution_weight_gradient(options, x, y, overwritten(dw))
        });
        Ok(work.with_flops(6.0 * (images.iter().product::<usize>() * channels * 9) as f64))
    }

    pub fn training_step(self) -> Result<Work> {
        let Self { device, dtype, shape } = self;
        let model = Llama::new(&LlamaConfig::from_json(&shape.config_json())?, device)?;
        MixedPrecision::new(dtype).apply(&model)?;
        let (params, mut optimizer) = (model.parameters(), AdamW::new(model.parameters(), 1e-5));
        let ids = Vec::from_iter(token_ids(shape.vocabulary).take(shape.tokens() + 1));
        let batch = |ids| Tensor::from_ids(device, ids, &[shape.batch, shape.length]);
        let (inputs, targets) = (batch(&ids[..shape.tokens()])?, batch(&ids[1..])?);
        let step = move || {
            model.loss(&inputs, &targets)?.backward()?;
            clip_grad_norm(&params, 1.0)?;
            optimizer.step()?;
            optimizer.zero_grad();
            Ok(())
        };
        Ok(Work::new(device, step).with_flops(shape.step_flops()))
    }
}
