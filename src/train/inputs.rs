//! Everything that a run reads, opened on every rank and checked to be the same.

use super::Options;
use super::batches::Batches;
use super::consensus::Consensus;
use super::layout::Layout;
use super::run_folder::moved_model;
use super::settings::Settings;
use super::source::{Origin, Source, find_folder};
use crate::Result;
use crate::data::{BUILTIN_TEXT, TokenStream};
use crate::models::Llama;
use crate::nn::Layer;
use crate::parallel::{DeviceMesh, check_same};

pub(super) struct Inputs {
    pub source: Source,
    pub settings: Settings,
    pub batches: Batches,
    /// Its weights have not been read or drawn yet.
    pub model: Layer<Llama>,
}

impl Inputs {
    pub fn open(
        options: &Options,
        layout: Layout,
        mesh: &DeviceMesh,
        consensus: &Consensus,
    ) -> Result<Self> {
        // Rank 0 goes first, so that the download shown is the one being waited for.
        let name = moved_model(options).or_else(|| options.model.clone());
        let find = || Origin::find(name.as_deref(), |name| find_folder(name, mesh.rank() == 0));
        let first = consensus.agree((mesh.rank() == 0).then(find).transpose())?;
        let origin = first.map_or_else(find, Ok);
        let inputs =
            consensus.agree(origin.and_then(|own| Self::read(options, layout, own, mesh)))?;
        consensus.agree(inputs.compare(layout, mesh))?;
        Ok(inputs)
    }

    fn read(options: &Options, layout: Layout, origin: Origin, mesh: &DeviceMesh) -> Result<Self> {
        let source = Source::open(origin)?.with_flags(options);
        let settings = Settings::new(options, &source);
        mesh.device().set_seed(settings.seed);
        let model = source.build(mesh.device())?;

        let (tokenizer, vocabulary) = (&source.tokenizer, source.config.vocab_size);
        let text = match &options.data {
            Some(path) => TokenStream::from_file(path, tokenizer, vocabulary)?,
            None => {
                TokenStream::from_text(BUILTIN_TEXT, "the built-in text", tokenizer, vocabulary)?
            }
        };
        let (share, shares) = layout.share_of(mesh.rank());
        let batches = Batches::new(text, &settings, share, shares)?;
        Ok(Self { source, settings, batches, model })
    }

    fn compare(&self, layout: Layout, mesh: &DeviceMesh) -> Result<()> {
        let (world, text) = (mesh.world(), self.batches.text());
        check_same(world, "flags", &[self.settings.lines(), vec![layout.to_string()]].concat())?;
        let config = self.source.config.to_json();
        let config = config.lines().map(|line| line.trim().trim_end_matches(',').to_owned());
        let weights = self.model.parameters();
        let weights = weights.iter().filter_map(|param| param.recipe_identity());
        check_same(world, "model", &config.chain(weights).collect::<Vec<_>>())?;
        check_same(world, "data", &[text.description()])
    }
}
