//! Samples that lie end to end give the numbers of a padded batch, on every layout.

use gradmesh::graph::Graph;
use gradmesh::models::{Gpt2, Gpt2Config, KvCache, LanguageModel, Llama, LlamaConfig, Registry};
use gradmesh::nn::{Context, Layer, SampleBounds};
use gradmesh::parallel::{DeviceMesh, Recompute, parallelize};
use gradmesh::{Device, IGNORED_TARGET, Result, Tensor};

use crate::support::{assert_close, assert_fails, cpu, gradients, on_mesh, reference};

const VOCABULARY: usize = 23;
/// One of a single token, and some longer than the CPU's block of queries.
const LENGTHS: [usize; 5] = [7, 1, 61, 18, 50];

fn llama(device: &Device, keys: &str) -> Result<Layer<Llama>> {
    let config = LlamaConfig::from_json(&format!(
        r#"{{{keys}, "vocab_size": {VOCABULARY}, "hidden_size": 24, "intermediate_size": 20,
            "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3,
            "initializer_range": 0.3, "attention_dropout": 0.2}}"#
    ))?;
    Llama::new(&config, device)
}

fn gpt2(device: &Device) -> Result<Layer<Gpt2>> {
    let config = Gpt2Config::from_json(&format!(
        r#"{{"model_type": "gpt2", "vocab_size": {VOCABULARY}, "n_embd": 12, "n_layer": 2,
            "n_head": 3, "n_positions": 64, "initializer_range": 0.3, "attn_pdrop": 0.2,
            "resid_pdrop": 0.2, "embd_pdrop": 0.2, "bos_token_id": 0, "eos_token_id": 0}}"#
    ))?;
    Gpt2::new(&config, device)
}

/// The ids, the targets and the context of [`LENGTHS`].
fn batch(device: &Device, is_packed: bool) -> Result<(Tensor, Tensor, Context)> {
    let longest = LENGTHS.into_iter().max().unwrap();
    let (mut ids, mut targets) = (Vec::new(), Vec::new());
    for (sample, len) in LENGTHS.into_iter().enumerate() {
        let id = |at: usize| ((at * at + 5 * sample) % VOCABULARY) as u32;
        for at in 0..if is_packed { len } else { longest } {
            ids.push(id(at));
            targets.push(if at < len && at % 4 != 2 { id(at + 1) } else { IGNORED_TARGET });
        }
    }
    let (shape, context) = match is_packed {
        true => ([1, ids.len()], Context::new().with_samples(SampleBounds::from_lengths(LENGTHS)?)),
        false => ([LENGTHS.len(), longest], Context::new()),
    };
    Ok((
        Tensor::from_ids(device, &ids, &shape)?,
        Tensor::from_ids(device, &targets, &shape)?,
        context,
    ))
}

fn loss_and_gradients<M: LanguageModel + ?Sized>(
    model: &Layer<M>,
    is_packed: bool,
) -> Result<Vec<f32>> {
    let device = model.parameters()[0].device().clone();
    let (ids, targets, context) = batch(&device, is_packed)?;
    device.start_batch(3, 2);
    let loss = context.scope(|| model.loss(&ids, &targets))?;
    loss.backward()?;
    Ok([loss.to_vec()?, gradients(model)?].concat())
}

fn check<M: LanguageModel + ?Sized>(
    build: impl Fn(&Device) -> Result<Layer<M>> + Sync,
) -> Result<()> {
    let padded = loss_and_gradients(&build(&cpu())?, false)?;
    for (ranks, sequence_parallel, recomputes) in
        [(1, false, false), (1, false, true), (2, false, true), (3, true, false), (2, true, true)]
    {
        let run = |mesh: &DeviceMesh| {
            let (model, axis) = (build(mesh.device())?, mesh.axis("tp")?);
            parallelize(&model, axis.clone(), model.tp_plan(sequence_parallel))?;
            if recomputes {
                // The layers inside a block are not taken for pure, so their values are compared too.
                let blocks = &model.blocks()[0];
                let inner = format!("{blocks}.*attn");
                Recompute::new().layer(blocks).layer(&inner).reshard_inputs(axis).apply(&model)?;
            }
            loss_and_gradients(&model, true)
        };
        let case = format!("{ranks} ranks, {sequence_parallel}, {recomputes}");
        for packed in on_mesh(&[("tp", ranks)], run) {
            assert_close(&case, &packed, &padded, 1e-5);
        }
    }
    Ok(())
}

#[test]
fn a_llama_has_the_same_loss_gradients_and_dropout_with_a_window_or_a_scaled_rotation() -> Result<()>
{
    for keys in [
        r#""model_type": "llama""#,
        r#""model_type": "mistral", "sliding_window": 9"#,
        r#""model_type": "llama", "max_position_embeddings": 16,
           "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}"#,
    ] {
        check(|device| llama(device, keys))?;
    }
    Ok(())
}

#[test]
fn gpt2_has_the_same_loss_gradients_and_dropout_past_its_count_of_positions() -> Result<()> {
    check(gpt2)
}

#[test]
fn fused_projections_shared_keys_and_recurrent_states_give_the_same_too() -> Result<()> {
    for name in ["phi3", "gemma4", "qwen3.5"] {
        let text = std::fs::read_to_string(reference(name).join("config.json")).unwrap();
        let with_dropout = text.replace(r#"dropout": 0.0"#, r#"dropout": 0.2"#);
        assert_ne!(text, with_dropout);
        let config = Registry::new().parse(&with_dropout)?;
        check(|device| config.load(&reference(name), device))?;
    }
    Ok(())
}

#[test]
fn bounds_that_do_not_fit_the_ids_are_refused() -> Result<()> {
    let device = cpu();
    let (model, (rows, _, _), (row, _, context)) =
        (gpt2(&device)?, batch(&device, false)?, batch(&device, true)?);
    assert_fails(context.scope(|| model.forward(&rows)), &["[5, 61]", "5 samples of 137 tokens"]);
    assert_fails(context.scope(|| model.next_logits(&row, &mut KvCache::default())), &["cache"]);
    assert_fails(SampleBounds::from_lengths([3, 0]), &["sample 1 has no tokens"]);
    assert_fails(SampleBounds::from_lengths([usize::MAX, 2]), &["tokens"]);
    assert!(Context::current().samples().is_none());
    Ok(())
}

#[test]
fn only_positions_with_a_target_get_logits() -> Result<()> {
    let device = cpu();
    let (model, (ids, targets, context)) = (gpt2(&device)?, batch(&device, true)?);
    let graph =
        Graph::of_step(&model, || context.scope(|| model.loss(&ids, &targets))?.backward())?;
    let counted = targets.to_ids()?.iter().filter(|&&id| id != IGNORED_TARGET).count();
    let loss = graph.operations().iter().find(|op| op.name == "cross_entropy_statistics");
    assert_eq!(loss.unwrap().inputs[0].shape, [counted, VOCABULARY]);
    Ok(())
}

#[test]
fn the_rows_that_count_follow_a_view_of_the_targets_and_a_graphs_next_targets() -> Result<()> {
    let device = cpu();
    let (x, weight) = (Tensor::randn(&device, 0, &[2, 2, 3])?, Tensor::randn(&device, 1, &[4, 3])?);
    let fused = |targets: &Tensor| x.linear_cross_entropy_sum(&weight, targets);
    let plain = |targets: &Tensor| x.linear(&weight, None)?.cross_entropy_each(targets)?.sum();
    let all = Tensor::from_ids(&device, &[0, IGNORED_TARGET, 3, 1, IGNORED_TARGET, 2], &[3, 2])?;
    let (first, second) = (all.narrow(0, 0, 2)?, all.narrow(0, 1, 2)?);
    let (turned, none) =
        (first.transpose(0, 1)?, Tensor::from_ids(&device, &[IGNORED_TARGET; 4], &[2, 2])?);
    let graph = Graph::of_forward(&gpt2(&device)?, &[&first], |inputs| fused(&inputs[0]))?;
    for targets in [first, second, turned.contiguous()?, turned, none] {
        let expected = plain(&targets)?.to_vec()?;
        assert_close("eagerly", &fused(&targets)?.to_vec()?, &expected, 1e-6);
        assert_close("as a graph", &graph.run(&[&targets])?.to_vec()?, &expected, 1e-6);
    }
    Ok(())
}
