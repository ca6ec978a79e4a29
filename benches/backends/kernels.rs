//! Times each kernel of a bf16 training step against its floor.

use clap::{Args, ValueEnum};
use gradmesh::DType;
use gradmesh::accel::Quantization;
use serde::Deserialize;
use serde_json::json;

use crate::Result;
use crate::devices::Backend;
use crate::figures::{Figure, FiguresFile, KernelTime, PeerTime};
use crate::operations::{Operations, Pass, Product};
use crate::programs::{Peer, json_lines};
use crate::random::record_lengths;
use crate::shape::Shape;
use crate::table::{duration, per_second};
use crate::timing::Samples;
use crate::work::Work;

const COPY: &str = "large copy";
const PRODUCT: &str = "large product";
const LORA_RANK: usize = 16;

#[derive(Clone, Copy, ValueEnum)]
enum Group {
    Attention,
    Products,
    Others,
}

#[derive(Args)]
pub struct Setup {
    /// Take a tiny model's sizes, in place of a 1B Llama's
    #[arg(long)]
    small: bool,
    /// Samples in the batch
    #[arg(long, value_parser = crate::batch_size())]
    batch_size: usize,
    #[command(flatten)]
    figures: FiguresFile,
}

impl Setup {
    fn shape(&self) -> Shape {
        Shape { batch: self.batch_size, ..if self.small { Shape::TINY } else { Shape::LLAMA_1B } }
    }

    fn rounds(&self) -> usize {
        if self.small { 2 } else { 7 }
    }
}

#[derive(Args)]
pub struct Options {
    backend: Backend,
    group: Group,
    #[command(flatten)]
    setup: Setup,
}

/// The f32 values of the copy that measures bandwidth, and the side of the product that measures
/// arithmetic.
fn peak_sizes(shape: Shape) -> (usize, usize) {
    (shape.vocabulary * shape.width, shape.mlp_width)
}

struct AttentionCase {
    name: String,
    shape: Shape,
    pass: Pass,
    records: Option<Vec<usize>>,
}

fn attention_cases(shape: Shape) -> Vec<AttentionCase> {
    // So many records have about as many tokens as a dense batch.
    let ragged = Vec::from_iter(record_lengths(shape).take(4 * shape.batch));
    let mut cases = Vec::new();
    for (data, records) in [("dense", None), ("ragged", Some(ragged))] {
        for width in [64, 128] {
            for (pass, suffix) in [(Pass::Forward, ""), (Pass::Backward, ", backward")] {
                let name = format!("attention, {data}, heads of {width}{suffix}");
                let (shape, records) = (shape.with_head_width(width), records.clone());
                cases.push(AttentionCase { name, shape, pass, records });
            }
        }
    }
    cases
}

/// The logits are made for so many tokens at once.
fn loss_rows(shape: Shape) -> usize {
    shape.tokens() / 4
}

/// Makes the work of a group one at a time, since all of it together may not fit.
fn for_each_kernel(
    group: Group,
    operations: Operations,
    mut time: impl FnMut(&str, Work) -> Result<()>,
) -> Result<()> {
    let shape = operations.shape;
    let (Shape { vocabulary, width, mlp_width, .. }, tokens) = (shape, shape.tokens());
    match group {
        Group::Attention => {
            for AttentionCase { name, shape, pass, records } in attention_cases(shape) {
                let operations = Operations { shape, ..operations };
                time(&name, operations.attention(pass, records.as_deref())?)?;
            }
        }
        Group::Products => {
            for (layer, sizes) in [
                ("q_proj", [tokens, width, width]),
                ("k_proj", [tokens, width, shape.kv_width()]),
                ("up_proj", [tokens, width, mlp_width]),
                ("down_proj", [tokens, mlp_width, width]),
                ("lm_head", [loss_rows(shape), width, vocabulary]),
                ("lora_A", [tokens, width, LORA_RANK]),
                ("lora_B", [tokens, LORA_RANK, mlp_width]),
            ] {
                for (product, suffix) in [
                    (Product::Output, ""),
                    (Product::InputGradient, ", input's gradient"),
                    (Product::WeightGradient, ", weight's gradient"),
                ] {
                    time(&format!("{layer}{suffix}"), operations.linear(product, sizes)?)?;
                }
            }
        }
        Group::Others => {
            time("RMS norm", operations.norm()?)?;
            time("add and RMS norm", operations.add_norm()?)?;
            time("RMS norm, backward", operations.norm_backward()?)?;
            time("add", operations.add()?)?;
            time("SwiGLU", operations.swiglu()?)?;
            time("SwiGLU, backward", operations.swiglu_backward()?)?;
            time("rotation", operations.rotary()?)?;
            time("embedding", operations.embedding()?)?;
            time("embedding, backward", operations.embedding_backward()?)?;
            time("cross-entropy", operations.cross_entropy(loss_rows(shape))?)?;
            time("cross-entropy, backward", operations.cross_entropy_backward(loss_rows(shape))?)?;
            time("cast to bf16", operations.cast()?)?;
            time("q8_0 to bf16", operations.dequantize(Quantization::Q8_0)?)?;
            time("q4_0 to bf16", operations.dequantize(Quantization::Q4_0)?)?;
            time("gradient's norm", operations.gradient_norm()?)?;
            time("AdamW", operations.adam()?)?;
        }
    }
    Ok(())
}

pub fn run(Options { backend, group, setup }: &Options) -> Result<()> {
    let (device, shape) = (&backend.open()?, setup.shape());
    let operations = Operations { device, dtype: DType::BF16, shape };
    let measure = |name: &str, mut work: Work| -> Result<KernelTime> {
        let seconds = (0..setup.rounds()).map(|_| work.sample());
        let seconds = Samples(seconds.collect::<gradmesh::Result<_>>()?);
        println!("{name}: {}", duration(seconds.median()));
        Ok(KernelTime {
            name: name.into(),
            device: device.name(),
            batch: [shape.batch, shape.length],
            flops: work.flops,
            bytes: work.bytes as f64,
            floors: [0.0; 2],
            seconds,
        })
    };
    let (copy_len, product_side) = peak_sizes(shape);
    let copy = measure(COPY, operations.copy(copy_len)?)?;
    let product = measure(PRODUCT, operations.square_product(product_side)?)?;
    let bandwidth = copy.bytes / copy.seconds.median();
    let arithmetic = product.flops / product.seconds.median();
    let record = |time: KernelTime| {
        let floors = [time.bytes / bandwidth, time.flops / arithmetic];
        setup.figures.append(&Figure::Kernel(KernelTime { floors, ..time }))
    };
    record(copy)?;
    record(product)?;
    let mut count = 0;
    for_each_kernel(*group, operations, |name, work| {
        count += 1;
        record(measure(name, work)?)
    })?;
    let (bandwidth, arithmetic) = (per_second(bandwidth, "B"), per_second(arithmetic, "FLOP"));
    println!("{count} kernels, against {bandwidth} and {arithmetic}, on {}", device.name());
    Ok(())
}

#[derive(Args)]
pub struct PeerOptions {
    #[command(flatten)]
    setup: Setup,
    #[command(flatten)]
    peer: Peer,
}

#[derive(Deserialize)]
struct PeerLine {
    name: String,
    on: String,
    card: String,
    method: Option<String>,
    seconds: Samples,
}

/// Has PyTorch time attention, and the copy and the product that set the floors.
pub fn run_peer(PeerOptions { setup, peer }: &PeerOptions) -> Result<()> {
    let shape = setup.shape();
    let (copy_len, product_side) = peak_sizes(shape);
    let mut kernels = vec![
        json!({ "name": COPY, "copy": copy_len }),
        json!({ "name": PRODUCT, "product": product_side }),
    ];
    for AttentionCase { name, shape, pass, records } in attention_cases(shape) {
        kernels.push(json!({ "name": name, "shape": shape, "pass": pass, "records": records }));
    }
    let request = json!({ "rounds": setup.rounds(), "kernels": kernels });
    let lines: Vec<PeerLine> = json_lines(&peer.ask("kernels", &request)?)?;
    let [first, ..] = &lines[..] else { return Err("PyTorch timed nothing".into()) };
    println!("{} kernels, in {}", lines.len(), first.on);
    for PeerLine { name, on, card, method, seconds } in lines {
        let batch = [shape.batch, shape.length];
        let time = PeerTime { name, on, card, method, batch, seconds };
        setup.figures.append(&Figure::PeerKernel(time))?;
    }
    Ok(())
}
