//! Pipelines: every family, a program's own model, states on other layouts, and misuse.

use gradmesh::accel::Quantization;
use gradmesh::checkpoint::{
    State, load_model_state, load_optimizer_state, model_state, open, optimizer_state, save,
};
use gradmesh::models::{KvCache, LanguageModel, Lora, Registry};
use gradmesh::nn::{BatchNorm, Context, Layer, Linear, Module, SampleBounds, Sequential};
use gradmesh::optim::AdamW;
use gradmesh::parallel::{
    DeviceMesh, Fsdp, MixedPrecision, Pipeline, Recompute, clip_grad_norm, parallelize,
};
use gradmesh::{DType, Device, Result, Tensor, no_grad, parts};

use super::net::{Net, NetShape, Routed};
use crate::support::{
    assert_close, assert_fails, buffer_values, cpu, gradients, on_mesh, reference,
};

fn ids(device: &Device, text: &str) -> Result<Tensor> {
    Tensor::from_ids(device, &Vec::from_iter(text.bytes().map(u32::from)), &[1, text.len()])
}

fn pipeline_of(mesh: &DeviceMesh, model: &Layer<dyn LanguageModel>) -> Result<Pipeline> {
    let pipeline = Pipeline::new(mesh, "pp")?;
    Ok(model.blocks().iter().fold(pipeline, |pipeline, pattern| pipeline.block(pattern)))
}

/// The loss and gradients of micro-batches of unequal, packed samples, and then some logits.
fn train_and_generate(model: &Layer<dyn LanguageModel>, pipeline: &Pipeline) -> Result<Vec<f32>> {
    let device = model.parameters()[0].device().clone();
    let texts = ["A ring has no end", "nor a start", "to speak of."];
    let loss = pipeline.accumulate(texts.len(), |index| {
        let (text, len) = (texts[index], texts[index].len() - 1);
        let samples = SampleBounds::from_lengths([4, len - 4])?;
        device.start_batch(0, 2 * index);
        let loss = || model.loss(&ids(&device, &text[..len])?, &ids(&device, &text[1..])?);
        Context::new().with_samples(samples).scope(loss)
    })?;
    let mut results = vec![loss.item()?];
    results.extend(gradients(model)?);
    model.eval();
    let mut cache = KvCache::default();
    for piece in ["A r", "i", "ng"] {
        results.extend(model.next_logits(&ids(&device, piece)?, &mut cache)?.to_vec()?);
    }
    Ok(results)
}

#[test]
fn every_family_trains_and_generates_as_on_one_rank() {
    for name in ["mistral", "gpt2", "phi3", "gemma3", "gemma4", "qwen3.5"] {
        let run = |stages: usize, tp: usize| {
            on_mesh(&[("pp", stages), ("tp", tp)], |mesh| {
                let model = Registry::new().load(reference(name), mesh.device())?;
                parallelize(&model, mesh.axis("tp")?, model.tp_plan(true))?;
                if tp > 1 {
                    Recompute::new().layer(&model.blocks()[0]).apply(&model)?;
                }
                let pipeline = pipeline_of(mesh, &model)?.extra_in_flight(1);
                pipeline.apply(&model)?;
                train_and_generate(&model, &pipeline)
            })
        };
        // Gemma 4's layers then each take their keys and inputs from other stages.
        for (stages, tp) in [(4, 1), (2, 2)] {
            let expected = &run(1, tp)[0];
            for found in run(stages, tp) {
                assert_close(name, &found, expected, 1e-5);
            }
        }
    }
}

#[test]
fn adapters_on_quantised_weights_in_bf16_train_and_merge_as_on_one_rank() {
    let folder = tempfile::tempdir().unwrap();
    let run = |stages: usize| {
        let saved = folder.path().join(stages.to_string());
        std::fs::create_dir(&saved).unwrap();
        let results = on_mesh(&[("pp", stages)], |mesh| {
            let model = Registry::new().load(reference("gpt2"), mesh.device())?;
            Lora::new(2).dropout(0.3).quantize(Quantization::Q8_0).apply(&model)?;
            MixedPrecision::new(DType::BF16).apply(&model)?;
            let pipeline = pipeline_of(mesh, &model)?;
            pipeline.apply(&model)?;
            let results = train_and_generate(&model, &pipeline)?;
            AdamW::new(model.parameters(), 0.1).step()?;
            model.save((mesh.rank() == 0).then_some(&saved))?;
            Ok(results)
        });
        (results[0].clone(), std::fs::read(saved.join("model.safetensors")).unwrap())
    };
    assert!(run(3) == run(1), "the bits differ");
}

#[test]
fn any_rank_can_write_a_model_that_is_in_stages_and_shards() {
    let saved_by = |shape: &[(&str, usize)], writer: usize| {
        let folder = tempfile::tempdir().unwrap();
        on_mesh(shape, |mesh| {
            let model = Registry::new().load(reference("tied"), mesh.device())?;
            pipeline_of(mesh, &model)?.apply(&model)?;
            Fsdp::new(mesh.axis("fsdp")?).apply(&model)?;
            model.save((mesh.rank() == writer).then_some(folder.path()))
        });
        std::fs::read(folder.path().join("model.safetensors")).unwrap()
    };
    let expected = saved_by(&[("pp", 1), ("fsdp", 1)], 0);
    for writer in [0, 3, 4] {
        assert!(saved_by(&[("pp", 3), ("fsdp", 2)], writer) == expected, "rank {writer}");
    }
}

#[test]
fn a_stage_makes_only_its_own_parameters() {
    let held = on_mesh(&[("pp", 3)], |mesh| {
        let device = mesh.device();
        let model = Sequential::new((0..4).map(|_| Linear::without_bias(device, 1024, 1024)));
        let pipeline = Pipeline::new(mesh, "pp")?.block("*").stages([3, 0, 1]);
        pipeline.apply(&model)?;
        model.forward(&Tensor::zeros(device, &[1, 1024])?)?;
        let rows = |param: gradmesh::nn::Param| Ok(param.local_value()?.shape()[0]);
        let rows = model.parameters().into_iter().map(rows).collect::<Result<Vec<_>>>()?;
        Ok((rows, device.memory().peak_bytes / (1024 * 1024 * 4)))
    });
    let expected = [(vec![1024, 1024, 1024, 0], 3), (vec![0; 4], 0), (vec![0, 0, 0, 1024], 1)];
    assert_eq!(held, expected);
}

/// Takes `steps` on a tied net with scalars and a block that is never used. It goes on from the state
/// in `from`, and saves its own in `to`.
fn train_net(
    mesh: &DeviceMesh,
    steps: usize,
    [from, to]: [Option<&std::path::Path>; 2],
) -> Result<Vec<f32>> {
    let device = mesh.device();
    let net = Net::new(device, &NetShape { tied: true, ..NetShape::default() });
    let model = &net.model;
    net.skip(0b010);
    let pipeline = Pipeline::new(mesh, "pp")?.block("1").block("2").block("3");
    pipeline.apply(model)?;
    Fsdp::new(mesh.axis("fsdp")?).unit("*").apply(model)?;
    let mut optimizer = AdamW::new(model.parameters(), 0.05);
    if let Some(folder) = from {
        let state = open(folder, mesh)?;
        load_model_state(model, state.get("model")?)?;
        load_optimizer_state(model, &mut optimizer, state.get("optimizer")?)?;
    }
    let loss_of = |index: usize| {
        let tokens = Tensor::from_ids(device, &[index as u32, 3, 1], &[3])?;
        model
            .forward(&tokens)?
            .cross_entropy_each(&Tensor::from_ids(device, &[4, 0, 2], &[3])?)?
            .mean()
    };
    let mut norm = 0.0;
    for _ in 0..steps {
        // Gradients add up over schedules and plain passes, with two calls in one of those.
        pipeline.accumulate(2, loss_of)?;
        loss_of(2)?.add(&loss_of(3)?)?.backward()?;
        pipeline.accumulate(1, loss_of)?;
        norm = clip_grad_norm(&model.parameters(), 0.5)?;
        optimizer.step()?;
        optimizer.zero_grad();
    }
    if let Some(folder) = to {
        let parts =
            [("model", model_state(model)?), ("optimizer", optimizer_state(model, &optimizer)?)];
        save(folder, &State::map(parts), mesh)?;
    }
    let values = model.parameters().into_iter().map(|param| param.full_value()?.to_vec());
    Ok([vec![norm], values.collect::<Result<Vec<_>>>()?.concat()].concat())
}

#[test]
fn a_tied_model_goes_on_from_its_checkpoint_on_any_other_layout() {
    let shape = |[stages, shards]: [usize; 2]| [("pp", stages), ("fsdp", shards)];
    let expected = &on_mesh(&shape([1, 1]), |mesh| train_net(mesh, 4, [None, None]))[0];
    for (first, second) in [([3, 1], [1, 2]), ([1, 1], [2, 2]), ([2, 2], [5, 1])] {
        let folder = tempfile::tempdir().unwrap();
        let saved = folder.path().join("saved");
        let saved = Some(saved.as_path());
        on_mesh(&shape(first), |mesh| train_net(mesh, 2, [None, saved]));
        for found in on_mesh(&shape(second), |mesh| train_net(mesh, 2, [saved, None])) {
            assert_close("the norm and the weights", &found, expected, 1e-5);
        }
    }
}

#[test]
fn every_stage_has_the_running_statistics_of_all() {
    let run = |stages: usize| {
        on_mesh(&[("pp", stages)], |mesh| {
            let device = mesh.device();
            let block = |_| {
                Ok(Sequential::new([
                    Linear::new(device, 3, 3).erased(),
                    BatchNorm::new(device, 3)?.erased(),
                ]))
            };
            let model = Sequential::new((0..3).map(block).collect::<Result<Vec<_>>>()?);
            let pipeline = Pipeline::new(mesh, "pp")?.block("*");
            pipeline.apply(&model)?;
            let output = |seed: usize| model.forward(&Tensor::randn(device, seed as u64, &[4, 3])?);
            pipeline.accumulate(3, |index| output(index)?.exp()?.mean())?;
            let after_schedule = buffer_values(&model)?;
            output(7)?;
            Ok([after_schedule, buffer_values(&model)?].concat())
        })
    };
    assert_eq!(run(3), vec![run(1).remove(0); 3]);
}

/// How a [`Gated`] model gives its blocks what its first layer has computed.
#[derive(Clone, Copy)]
enum GateRoute {
    Context,
    Closure,
    Host,
}

struct Gated {
    gate: Layer<Linear>,
    blocks: Vec<Layer<Linear>>,
    route: GateRoute,
}

impl Module for Gated {
    parts!(gate, blocks);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let gate = self.gate.forward(x)?;
        let factor = if let GateRoute::Host = self.route { gate.sum()?.item()? } else { 1.0 };
        let gated = |block: &Linear, x: &Tensor| match self.route {
            GateRoute::Context => block.forward(x)?.mul(Context::current().input("gate")?),
            GateRoute::Closure => block.forward(x)?.mul(&gate),
            GateRoute::Host => block.forward(x)?.scale(factor),
        };
        let run = || self.blocks.iter().try_fold(x.clone(), |x, block| block.call(&x, gated));
        if let GateRoute::Context = self.route {
            return Context::new().with_input("gate", gate.clone()).scope(run);
        }
        run()
    }
}

/// Each stage's result.
fn gated_gradients(stages: usize, route: GateRoute) -> Vec<Result<Vec<f32>>> {
    on_mesh(&[("pp", stages)], |mesh| {
        let device = mesh.device();
        let (gate, blocks) = (Linear::new(device, 3, 3), (0..3).map(|_| Linear::new(device, 3, 3)));
        let model = Layer::new(Gated { gate, blocks: blocks.collect(), route });
        Pipeline::new(mesh, "pp")?.block("blocks.*").apply(&model)?;
        let output = model.forward(&Tensor::randn(device, 0, &[2, 3])?);
        Ok(output.and_then(|output| output.sum()?.backward()).and_then(|()| gradients(&model)))
    })
}

#[test]
fn a_side_input_reaches_later_stages_through_the_context_and_no_other_way() {
    let expected = gated_gradients(1, GateRoute::Context).remove(0).unwrap();
    for found in gated_gradients(3, GateRoute::Context) {
        assert_close("gradients", &found.unwrap(), &expected, 1e-6);
    }
    for route in [GateRoute::Closure, GateRoute::Host] {
        let [first, second] = gated_gradients(2, route).try_into().unwrap();
        assert_fails(second, &["made in another stage", "`Context`"]);
        assert_fails(first, &["rank 1"]);
    }
}

#[test]
fn a_wrong_cut_or_a_wrong_order_is_an_error_that_names_it() {
    on_mesh(&[("pp", 2)], |mesh| {
        let (device, pipeline) = (mesh.device(), Pipeline::new(mesh, "pp")?);
        let model = Routed::new(device, 4);
        assert_fails(pipeline.apply(&model), &["no blocks"]);
        assert_fails(pipeline.clone().block("layer.*").apply(&model), &["layers.0"]);
        let pipeline = pipeline.block("layers.*");
        for counts in [vec![4], vec![2, 3], vec![usize::MAX, 5]] {
            assert_fails(pipeline.clone().stages(counts).apply(&model), &["2 counts", "4 blocks"]);
        }
        let differing = pipeline.clone().stages([mesh.rank(), 4 - mesh.rank()]);
        assert_fails(differing.apply(&model), &["ranks differ", "layers.0 in stage"]);
        assert_fails(pipeline.apply(&Routed::new(&cpu(), 4)), &["mesh's device"]);

        pipeline.apply(&model)?;
        assert_fails(pipeline.apply(&model), &["already wrapped"]);
        let x = Tensor::zeros(device, &[1, 4])?;
        assert_fails(model.layers[0].forward(&x), &["`layers.0`", "outside a call"]);
        let [own, of_other_stage] =
            [3 * mesh.rank(), 3 - 3 * mesh.rank()].map(|at| &model.layers[at].weight);
        assert_fails(own.value(), &["outside a call of its model"]);
        assert_fails(no_grad(|| of_other_stage.value()), &["outside the stages that hold it"]);
        assert_fails(Lora::new(1).apply(&model), &["before"]);
        Ok(())
    });
}

#[test]
fn after_an_error_in_a_call_no_later_call_is_taken_for_it() {
    let routes: [(&[usize], _); 2] =
        [(&[0, 1], "ended in stage 0"), (&[0, 2, 1, 3], "`layers.1` ran after")];
    for (route, problem) in routes {
        on_mesh(&[("pp", 2)], |mesh| {
            let (model, x) =
                (Routed::new(mesh.device(), 4), Tensor::zeros(mesh.device(), &[1, 4])?);
            Pipeline::new(mesh, "pp")?.block("layers.*").apply(&model)?;
            model.route.set(route);
            assert_fails(model.forward(&x), &[problem]);
            model.route.set(&[0, 1, 2, 3]);
            assert_fails(model.forward(&x), &["out of step"]);
            Ok(())
        });
    }
}

#[test]
fn an_export_has_the_frozen_weights_that_were_loaded_even_if_their_file_has_changed() {
    let saved_by = |stages: usize, changed_to: Option<fn(usize) -> Vec<u8>>| {
        let [base, out] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let weights = base.path().join("model.safetensors");
        for name in ["config.json", "model.safetensors"] {
            std::fs::copy(reference("biased").join(name), base.path().join(name)).unwrap();
        }
        std::fs::File::open(&weights).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        on_mesh(&[("pp", stages)], |mesh| {
            let model = Registry::new().load(base.path(), mesh.device())?;
            Lora::new(2).apply(&model)?;
            pipeline_of(mesh, &model)?.apply(&model)?;
            model.forward(&ids(mesh.device(), "Load")?)?;
            if let Some(content) = changed_to.filter(|_| mesh.rank() == 0) {
                let len = weights.metadata().unwrap().len() as usize;
                std::fs::write(&weights, content(len)).unwrap();
            }
            model.save((mesh.rank() == 0).then_some(out.path()))
        });
        std::fs::read(out.path().join("model.safetensors")).unwrap()
    };
    let expected = saved_by(1, None);
    assert!(saved_by(2, Some(|len| vec![0; len])) == expected, "overwritten");
    assert!(saved_by(2, Some(|_| Vec::new())) == expected, "emptied");
}
