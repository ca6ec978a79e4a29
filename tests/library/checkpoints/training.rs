//! Models and optimizers go on from a checkpoint as if nothing had happened.

use gradmesh::checkpoint::{
    self, Saving, State, load_model_state, load_optimizer_state, load_random_state, model_state,
    optimizer_state, random_state,
};
use gradmesh::nn::{Embedding, Layer, Linear, Sequential};
use gradmesh::optim::{AdamW, ParamGroup, Schedule};
use gradmesh::parallel::{DeviceMesh, Fsdp, Style, parallelize};
use gradmesh::{Result, Tensor};

use super::counting;
use crate::support::on_mesh;

/// A tied embedding and output layer, and between them three projections fused in one.
fn tied_and_fused(mesh: &DeviceMesh) -> Result<Layer<Sequential>> {
    let embedding = Embedding::new(mesh.device(), 7, 5);
    let head = Linear::from_params(embedding.weight.clone(), None).erased();
    let [fused, joined] = [(5, 9), (9, 5)].map(|(i, o)| Linear::new(mesh.device(), i, o).erased());
    let model = Sequential::new([embedding.erased(), fused, joined, head]);
    let plan =
        [("1", Style::column_wise().in_blocks_of(3)), ("2", Style::row_wise().in_blocks_of(3))];
    parallelize(&model, mesh.axis("tp")?, plan)?;
    Fsdp::new(mesh.axis("dp")?).apply(&model)?;
    Ok(model)
}

#[test]
fn weights_that_count_up_go_from_2x2_to_3x1_and_stay_tied() {
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[("dp", 2), ("tp", 2)], |mesh| {
        let model = tied_and_fused(mesh)?;
        for (first, param) in model.parameters().iter().enumerate() {
            param.assign(&counting(mesh.device(), param.shape(), first)?)?;
        }
        checkpoint::save(folder.path(), &model_state(&model)?, mesh)
    });
    on_mesh(&[("dp", 3), ("tp", 1)], |mesh| {
        let model = tied_and_fused(mesh)?;
        load_model_state(&model, &checkpoint::open(folder.path(), mesh)?)?;
        assert_eq!(model.parameters().len(), 5);
        for (first, param) in model.parameters().iter().enumerate() {
            let expected = counting(mesh.device(), param.shape(), first)?;
            assert_eq!(param.full_value()?.to_vec()?, expected.to_vec()?);
        }
        Ok(())
    });
}

struct Training {
    model: Layer<Sequential>,
    optimizer: AdamW,
    input: Tensor,
}

impl Training {
    /// Its first group is empty, and its second bias never has a gradient.
    fn new(mesh: &DeviceMesh, seed: u64) -> Result<Self> {
        mesh.device().set_seed(seed);
        let model =
            Sequential::new([(3, 5), (5, 2)].map(|(i, o)| Linear::new(mesh.device(), i, o)));
        let params = model.parameters();
        params[3].set_trainable(false);
        Fsdp::new(mesh.axis("dp")?).apply(&model)?;
        let optimizer = AdamW::new([], 0.1 + seed as f64).group(ParamGroup::new(params));
        Ok(Self {
            model,
            optimizer,
            input: Tensor::randn(mesh.device(), mesh.rank() as u64, &[4, 3])?,
        })
    }

    /// Sets the next step's rate at its end, as PyTorch's schedulers do.
    fn step(&mut self, number: u64) -> Result<Vec<Vec<f32>>> {
        self.model.forward(&self.input.dropout(0.5)?)?.square()?.sum()?.backward()?;
        self.optimizer.step()?;
        self.optimizer.zero_grad();
        self.optimizer.set_rate_factor(Schedule::cosine(5, 9).factor(number + 1));
        self.model.parameters().iter().map(|param| param.full_value()?.to_vec()).collect()
    }
}

#[test]
fn in_the_middle_of_a_warm_up_the_next_update_is_identical() {
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[("dp", 2)], |mesh| {
        let mut original = Training::new(mesh, 0)?;
        (1..3).try_for_each(|number| original.step(number).map(drop))?;
        let state = State::map([
            ("model", model_state(&original.model)?),
            ("optimizer", optimizer_state(&original.model, &original.optimizer)?),
            ("random", random_state(mesh)?),
        ]);
        let saving = Saving::start(folder.path(), &state, mesh)?;
        drop(state);
        // It changes the weights in place while they are being saved.
        let expected = original.step(3)?;
        saving.finish()?;

        let (mut copy, saved) = (Training::new(mesh, 1)?, checkpoint::open(folder.path(), mesh)?);
        load_model_state(&copy.model, saved.get("model")?)?;
        load_optimizer_state(&copy.model, &mut copy.optimizer, saved.get("optimizer")?)?;
        load_random_state(mesh, saved.get("random")?)?;
        assert_eq!(copy.step(3)?, expected);
        Ok(())
    });
}
