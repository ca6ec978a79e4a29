//! Capturing, showing and replaying.

use gradmesh::graph::{Graph, Phase};
use gradmesh::models::{Llama, LlamaConfig};
use gradmesh::nn::{Layer, Linear, Module, Parts};
use gradmesh::optim::AdamW;
use gradmesh::parallel::{DeviceMesh, Fsdp, MixedPrecision, parallelize};
use gradmesh::{DType, Device, Result, Tensor, no_grad};

use crate::support::{assert_fails, cpu, on_mesh};

fn llama(mesh: &DeviceMesh, layers: usize, sequence_parallel: bool) -> Result<Layer<Llama>> {
    let config = format!(
        r#"{{"model_type": "llama", "vocab_size": 31, "hidden_size": 16, "intermediate_size": 21,
        "num_hidden_layers": {layers}, "num_attention_heads": 2, "attention_bias": true}}"#
    );
    let model = Llama::new(&LlamaConfig::from_json(&config)?, mesh.device())?;
    parallelize(&model, mesh.axis("tp")?, model.tp_plan(sequence_parallel))?;
    Fsdp::new(mesh.axis("dp")?).unit(Llama::BLOCKS).apply(&model)?;
    Ok(model)
}

fn ids(device: &Device, seed: u32) -> Result<Tensor> {
    Tensor::from_ids(device, &Vec::from_iter((0..10).map(|at| (at * at + seed) % 31)), &[2, 5])
}

fn step(model: &Layer<Llama>, optimizer: &mut AdamW, device: &Device) -> Result<()> {
    model.loss(&ids(device, 0)?, &ids(device, 1)?)?.backward()?;
    optimizer.step().map(|()| optimizer.zero_grad())
}

/// On a mesh of `dp` and `tp`.
pub fn assert_replays_give_the_eager_bits(mesh: &DeviceMesh) -> Result<()> {
    for (dtype, sequence_parallel) in [(DType::F32, false), (DType::BF16, true)] {
        let (device, model) = (mesh.device(), llama(mesh, 2, sequence_parallel)?);
        MixedPrecision::new(dtype).apply(&model)?;
        let graph =
            Graph::of_forward(&model, &[&ids(device, 0)?], |inputs| model.forward(&inputs[0]))?;
        assert!(graph.breaks().is_empty(), "{:?}", graph.breaks());
        let mut optimizer = AdamW::new(model.parameters(), 0.1);
        for seed in 1..3 {
            let eager = no_grad(|| model.forward(&ids(device, seed)?))?.to_vec()?;
            assert_eq!(graph.run(&[&ids(device, seed)?])?.to_vec()?, eager);
            // The next replay must take the new weights.
            step(&model, &mut optimizer, device)?;
        }
        let (outside, short) =
            (Tensor::from_ids(device, &[31; 10], &[2, 5])?, ids(device, 0)?.narrow(0, 0, 1)?);
        assert_fails(graph.run(&[&outside]), &["id 31"]);
        assert_fails(graph.run(&[&short]), &["u32 of shape [2, 5]"]);
    }
    Ok(())
}

#[test]
fn a_replay_gives_the_eager_bits_in_any_layout() {
    for [dp, tp] in [[1, 1], [3, 1], [2, 2]] {
        on_mesh(&[("dp", dp), ("tp", tp)], assert_replays_give_the_eager_bits);
    }
}

#[test]
fn inputs_may_be_views_and_may_have_been_one_tensor() -> Result<()> {
    let (device, model) = (cpu(), Linear::new(&cpu(), 1, 1));
    let (x, y) = (Tensor::randn(&device, 0, &[2, 2])?, Tensor::randn(&device, 1, &[3, 2])?);
    assert_fails(Graph::of_forward(&model, &[&x], |inputs| Ok(inputs[0].clone())), &["device"]);
    let model = Linear::new(&device, 2, 2);
    let graph =
        Graph::of_forward(&model, &[&x, &x], |inputs| inputs[0].sub(&inputs[1])?.transpose(0, 1))?;
    let (a, b) = (x.transpose(0, 1)?, y.narrow(0, 1, 2)?);
    assert_eq!(graph.run(&[&a, &b])?.to_vec()?, a.sub(&b)?.transpose(0, 1)?.to_vec()?);
    Ok(())
}

#[test]
fn a_read_or_a_mask_is_a_break_at_its_line() -> Result<()> {
    let device = cpu();
    let (model, x, first) = (Linear::new(&device, 2, 2), Tensor::zeros(&device, &[2])?, line!());
    let graph = Graph::of_forward(&model, &[&x], |inputs| {
        let total = inputs[0].sum()?.item()?;
        inputs[0].scale(total)?.dropout(0.5)
    })?;
    let places = graph
        .breaks()
        .iter()
        .map(|graph_break| (graph_break.location.file(), graph_break.location.line() - first));
    assert_eq!(Vec::from_iter(places), [(file!(), 2), (file!(), 3)]);
    assert_fails(graph.run(&[&x]), &[file!(), "read back"]);
    assert!(graph.to_code().contains("# graph break at") && graph.to_svg().contains("graph break"));
    Ok(())
}

fn graph_of_a_step(mesh: &DeviceMesh, layers: usize) -> Result<Graph> {
    let model = llama(mesh, layers, false)?;
    let mut optimizer = AdamW::new(model.parameters(), 0.1);
    Graph::of_step(&model, || step(&model, &mut optimizer, mesh.device()))
}

#[test]
fn a_traced_rank_does_what_the_real_one_does() -> Result<()> {
    let shape = [("dp", 2), ("tp", 2)];
    for (rank, real) in
        on_mesh(&shape, |mesh| Ok(graph_of_a_step(mesh, 2)?.to_code())).iter().enumerate()
    {
        assert_eq!(graph_of_a_step(&DeviceMesh::traced(rank, shape)?, 2)?.to_code(), *real);
    }
    let graph = graph_of_a_step(&DeviceMesh::traced(0, shape)?, 2)?;
    let of_query = |phase| {
        let module = "model.layers.1.self_attn.q_proj";
        let products =
            graph.operations().iter().filter(move |op| (op.phase, &*op.module) == (phase, module));
        products.map(|op| op.flops).sum::<f64>()
    };
    assert_eq!(
        [Phase::Forward, Phase::Backward].map(of_query),
        [2.0, 4.0].map(|factor| factor * 10.0 * 16.0 * 8.0)
    );
    let sum = graph.operations().iter().find(|op| op.name == "all_reduce").unwrap();
    assert_eq!((sum.axis.as_deref(), sum.sent_bytes), (Some("tp"), 10 * 16 * 4));
    assert!(graph.to_code().contains("lm_head.weight is stored as (tp: Shard(0), dp: Shard(0))"));
    assert_fails(graph.run(&[]), &["only a forward pass"]);
    Ok(())
}

#[test]
fn thirty_layers_are_drawn_in_as_many_boxes_as_five() -> Result<()> {
    let mesh = DeviceMesh::traced(5, [("dp", 4), ("tp", 2)])?;
    let (few, many) = (graph_of_a_step(&mesh, 5)?, graph_of_a_step(&mesh, 30)?);
    assert_eq!(few.to_svg().matches("<rect").count(), many.to_svg().matches("<rect").count());
    assert_eq!(
        [many.to_svg(), many.to_dot()].map(|text| text.matches("30 × model.layers.").count()),
        [2, 2]
    );
    Ok(())
}

struct OddlyNamed(Layer<Linear>);

impl Module for OddlyNamed {
    fn parts(&self, parts: &mut Parts) {
        parts.add("<b a=\"&lt;\">\\\n\u{1b}", &self.0);
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

#[test]
fn a_name_with_markup_stays_text() -> Result<()> {
    let device = cpu();
    let (model, x) =
        (Layer::new(OddlyNamed(Linear::new(&device, 2, 2))), Tensor::zeros(&device, &[2])?);
    let graph = Graph::of_forward(&model, &[&x], |inputs| model.forward(&inputs[0]))?;
    let (svg, dot) = (graph.to_svg(), graph.to_dot());
    assert!(
        svg.contains(">&lt;b a=&quot;&amp;lt;&quot;&gt;\\\u{fffd}\u{fffd}<") && !svg.contains("<b"),
        "{svg}"
    );
    assert!(dot.contains("label=\"<b a=\\\"&amp;lt;\\\">\\\\\u{fffd}\u{fffd}\\n"), "{dot}");
    assert!(
        [graph.to_code(), graph.to_table()]
            .iter()
            .all(|text| text.contains("<b a=\"&lt;\">\\\u{fffd}\u{fffd}"))
    );
    Ok(())
}
