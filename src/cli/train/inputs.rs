//! Everything that a run reads, opened on every rank and checked to be the same.

use super::Options;
use super::batches::Batches;
use super::consensus::Consensus;
use super::data::Data;
use super::layout::Layout;
use super::run_folder::moved_model;
use super::settings::Settings;
use super::source::{Origin, Source, find_folder};
use crate::Result;
use crate::hub::cached_model;
use crate::models::any::Model;
use crate::parallel::{DeviceMesh, check_same};

pub(super) struct Inputs {
    pub source: Source,
    pub settings: Settings,
    pub batches: Batches,
    pub evaluation: Option<Batches>,
    /// Its weights have not been read or drawn yet.
    pub model: Model,
}

impl Inputs {
    /// One rank of each machine `is_first_here`.
    pub fn open(
        options: &Options,
        layout: Layout,
        (mesh, consensus): (&DeviceMesh, &Consensus),
        is_first_here: bool,
    ) -> Result<Self> {
        let name = moved_model(options).or_else(|| options.model.clone());
        let find = |asks_the_hub: bool| {
            Origin::find(name.as_deref(), |name| {
                let cached = if asks_the_hub { None } else { cached_model(name) };
                cached.map_or_else(|| find_folder(name, mesh.rank() == 0), Ok)
            })
        };
        // Rank 0 goes first, so that the download shown is the one being waited for. Then one rank
        // of each other machine asks, and the rest find the model in the cache.
        let mut found = consensus.agree((mesh.rank() == 0).then(|| find(true)).transpose())?;
        let origin = consensus
            .in_turn(is_first_here, || found.take().map_or_else(|| find(is_first_here), Ok))?;
        let source =
            consensus.agree(Source::open(origin).and_then(|own| own.with_flags(options)))?;
        let mut settings = consensus.agree(Settings::new(options, &source))?;
        mesh.device().set_seed(settings.seed);
        let model = consensus.agree(source.build(mesh.device(), settings.lora.as_ref()))?;

        // The others then find the tokens in the cache.
        let data =
            consensus.in_turn(is_first_here, || Data::open(options, &source, settings.seq_len))?;
        consensus.agree(settings.fit_to(options, &data))?;
        let (share, in_order) = (layout.share_of(mesh.rank()), settings.unshuffled());
        let batches = consensus.agree(Batches::new(data.training, &settings, share))?;
        let evaluation = data.evaluation.map(|own| Batches::new(own, &in_order, share));
        let evaluation = consensus.agree(evaluation.transpose())?;
        let inputs = Self { source, settings, batches, evaluation, model };
        consensus.agree(inputs.compare(layout, mesh)).map(|()| inputs)
    }

    fn compare(&self, layout: Layout, mesh: &DeviceMesh) -> Result<()> {
        let world = mesh.world();
        check_same(world, "flags", &[self.settings.lines(), vec![layout.to_string()]].concat())?;
        let config = self.source.config.to_json();
        let config = config.lines().map(|line| line.trim().trim_end_matches(',').to_owned());
        let weights = self.model.layer.parameters();
        let weights = weights.iter().filter_map(|param| param.recipe_identity());
        check_same(world, "model", &config.chain(weights).collect::<Vec<_>>())?;
        let sets = [&self.batches].into_iter().chain(&self.evaluation);
        check_same(world, "data", &Vec::from_iter(sets.map(|own| own.samples.dataset.identity())))
    }
}
