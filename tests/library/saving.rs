//! What a saved model or adapter holds, and the warnings about what it leaves out.

use std::fs;
use std::path::Path;

use gradmesh::models::{LanguageModel, Llama, Lora, ModelConfig, Vocabulary};
use gradmesh::nn::{BatchNorm, Buffer, Embedding, Layer, Linear, Module, Sequential};
use gradmesh::parallel::Fsdp;
use gradmesh::{DType, Device, Error, Result, Tensor, parts};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::tempdir;

use crate::support::{assert_fails, buffer_values, cpu, on_mesh, with_warnings};

const WEIGHTS: &str = "model.safetensors";
const COUNT: &str = "norm.num_batches_tracked";

/// Its odd sizes would misalign a buffer that followed bf16 weights in a file.
struct Normed {
    embedding: Layer<Embedding>,
    norm: Layer<BatchNorm>,
    lm_head: Layer<Linear>,
    bf16_scale: Buffer,
}

impl Normed {
    fn new(device: &Device) -> Result<Layer<Self>> {
        Ok(Layer::new(Self {
            embedding: Embedding::new(device, 5, 3),
            norm: BatchNorm::new(device, 3)?,
            lm_head: Linear::new(device, 3, 5),
            bf16_scale: Buffer::new(&Tensor::zeros(device, &[1])?.to_dtype(DType::BF16)?),
        }))
    }
}

impl Module for Normed {
    parts!(embedding, norm, lm_head, bf16_scale);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.lm_head.forward(&self.hidden_states(ids)?)
    }
}

impl LanguageModel for Normed {
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        let embedded = self.embedding.forward(ids)?;
        self.norm.forward(&embedded.reshape(&[ids.numel(), 3])?)?.reshape(embedded.shape())
    }

    fn lm_head(&self) -> &Layer<Linear> {
        &self.lm_head
    }
}

#[derive(Clone, Debug)]
struct NormedConfig;

impl ModelConfig for NormedConfig {
    fn build(&self, device: &Device) -> Result<Layer<dyn LanguageModel>> {
        Ok(Normed::new(device)?.into_dyn())
    }

    fn to_json(&self) -> String {
        "{}".into()
    }

    fn vocabulary(&self) -> Vocabulary {
        Vocabulary::new(5, 8)
    }
}

/// Replaces the batch count in a saved folder, or removes it.
fn rewrite_count(folder: &Path, count: Option<i64>) {
    let (file, count) = (fs::read(folder.join(WEIGHTS)).unwrap(), count.map(i64::to_le_bytes));
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    tensors.retain(|(name, _)| name != COUNT);
    if let Some(bytes) = &count {
        tensors.push((COUNT.into(), TensorView::new(Dtype::I64, vec![], bytes).unwrap()));
    }
    fs::write(folder.join(WEIGHTS), safetensors::serialize(tensors, None).unwrap()).unwrap();
}

#[test]
fn buffers_are_saved_unrounded_and_aligned_and_load_again() -> Result<()> {
    let (device, folder) = (cpu(), tempdir().unwrap());
    let model = Normed::new(&device)?;
    model.forward(&Tensor::from_ids(&device, &[0, 1, 4], &[1, 3])?)?;
    model.bf16_scale.assign(&Tensor::full(&device, 1.5, &[1])?)?;
    // f32 cannot hold this count.
    model.norm.num_batches_tracked.assign(&Tensor::from_ids(&device, &[(1 << 24) + 1], &[])?)?;
    for dtype in [DType::F32, DType::BF16] {
        model.save_as(Some(folder.path()), dtype)?;
        let file = fs::read(folder.path().join(WEIGHTS)).unwrap();
        let (_, header) = SafeTensors::read_metadata(&file).unwrap();
        assert_eq!(header.info(COUNT).unwrap().dtype, Dtype::I64);
        for (name, info) in header.tensors() {
            assert_eq!(info.data_offsets.0 % (info.dtype.bitsize() / 8), 0, "{name}");
        }

        let (loaded, warnings) = with_warnings(|| NormedConfig.load(folder.path(), &device))?;
        assert_eq!(warnings, "");
        assert_eq!(buffer_values(&loaded)?, buffer_values(&model)?);
        let (_, count) =
            loaded.named_buffers().into_iter().find(|(name, _)| name == COUNT).unwrap();
        assert_eq!(count.value()?.to_ids()?, [(1 << 24) + 1]);
    }
    Ok(())
}

#[test]
fn sharded_ranks_may_all_save_to_one_folder() -> Result<()> {
    let folder = tempdir().unwrap();
    let saved = on_mesh(&[("fsdp", 3)], |mesh| {
        let model = Normed::new(mesh.device())?;
        Fsdp::new(mesh.axis("fsdp")?).apply(&model)?;
        model.save(Some(folder.path()))?;
        model.lm_head.weight.full_value()?.to_vec()
    });
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    let loaded = NormedConfig.load(folder.path(), &cpu())?;
    assert_eq!(loaded.lm_head().weight.full_value()?.to_vec()?, saved[0]);
    Ok(())
}

#[test]
fn a_missing_buffer_is_a_warning_and_one_that_does_not_fit_an_error() -> Result<()> {
    let (device, folder) = (cpu(), tempdir().unwrap());
    let model = Normed::new(&device)?;
    model.save(Some(folder.path()))?;
    rewrite_count(folder.path(), None);
    let (loaded, warnings) = with_warnings(|| NormedConfig.load(folder.path(), &device))?;
    assert!(warnings.ends_with(&format!("initial values: `{COUNT}`")), "{warnings}");
    assert_eq!(buffer_values(&loaded)?, buffer_values(&model)?);

    rewrite_count(folder.path(), Some(-1));
    assert_fails(NormedConfig.load(folder.path(), &device), &[COUNT, "-1", "u32"]);
    Ok(())
}

#[test]
fn the_writing_rank_warns_of_a_folder_with_no_config() -> Result<()> {
    let (model, folder) = (Normed::new(&cpu())?, tempdir().unwrap());
    let ((), warnings) = with_warnings(|| model.save(Some(folder.path())))?;
    assert!(warnings.contains("no config.json"), "{warnings}");
    assert_eq!(with_warnings(|| model.save(None))?.1, "");
    Ok(())
}

#[test]
fn saving_an_adapter_names_the_trained_state_that_it_leaves_out() -> Result<()> {
    let (device, folder, lora) = (cpu(), tempdir().unwrap(), Lora::new(2).targets(["0"]));
    let (norm, head) = (BatchNorm::new(&device, 4)?, Linear::new(&device, 4, 2));
    let model =
        Sequential::new([Linear::new(&device, 4, 4).erased(), norm.erased(), head.erased()]);
    let input = Tensor::randn(&device, 0, &[5, 4])?;
    let warnings_of = |folder| with_warnings(|| lora.save(&model, "base", folder));
    model.forward(&input)?;
    lora.apply(&model)?;
    assert_eq!(warnings_of(Some(folder.path()))?.1, "");

    head.set_trainable(true);
    model.forward(&input)?;
    let ((), warnings) = warnings_of(Some(folder.path()))?;
    assert!(warnings.contains("parameters: `2.weight`, `2.bias`;"), "{warnings}");
    assert!(warnings.contains("buffers: `1.running_mean`, `1.running_var`"), "{warnings}");
    assert_eq!(warnings_of(None)?.1, "");
    Ok(())
}

#[test]
fn adapters_that_the_config_would_not_describe_are_refused() -> Result<()> {
    let (device, folder, lora) = (cpu(), tempdir().unwrap(), Lora::new(2));
    let backbone = Sequential::new((0..2).map(|_| Linear::new(&device, 4, 4)));
    let model = Sequential::new([backbone.erased(), Linear::new(&device, 4, 2).erased()]);
    lora.apply(&backbone)?;
    let out = Some(folder.path());
    assert_fails(lora.save(&model, "base", out), &["`1`", "no adapter"]);
    assert_fails(Lora::new(2).targets(["0"]).save(&backbone, "base", out), &["`1.weight`"]);
    assert_fails(Lora::new(2).alpha(1.0).save(&backbone, "base", out), &["`0`", "alpha"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    lora.save(&backbone, "base", out)
}

#[test]
fn a_built_in_models_adapters_are_saved_by_any_lora_with_a_warning() -> Result<()> {
    let reference = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/tied");
    let (model, folder) = (Llama::load(reference, &cpu())?, tempdir().unwrap());
    let warnings_of =
        |lora: &Lora| with_warnings(|| lora.save(&model, "base", Some(folder.path())));
    let lora = Lora::new(2).targets(["q_proj"]);
    lora.apply(&model)?;
    assert_eq!(warnings_of(&lora)?.1, "");
    assert!(warnings_of(&Lora::new(2))?.1.contains("no adapter"));
    Ok(())
}

#[test]
fn a_damaged_folders_error_has_no_wrapper() {
    let (device, folder) = (cpu(), tempdir().unwrap());
    assert!(matches!(Llama::load(folder.path().join("gone"), &device), Err(Error::Input(_))));
    fs::write(folder.path().join("model.safetensors.index.json"), "{").unwrap();
    assert!(matches!(NormedConfig.load(folder.path(), &device), Err(Error::Input(_))));
}
