//! How a decoder and its output layer are spread over a tensor-parallel axis.

use super::{
    AttentionSpec, DecoderSpec, DeltaNetSpec, LayerSpec, MixerSpec, MlpKind, Projections,
    delta_net, per_layer_inputs,
};
use crate::parallel::{Layout, Style};

/// The dimension of the positions in an activation.
const SEQUENCE: isize = 1;

/// Names within some layer, with their styles.
type Plan<Name = &'static str> = Vec<(Name, Style)>;

/// The styles of the projections that read the residual stream, and of those that add to it.
#[derive(Clone, Copy)]
struct Cuts {
    columns: Style,
    rows: Style,
}

impl DecoderSpec {
    pub fn tp_plan(&self, sequence_parallel: bool) -> Plan<String> {
        let names = self.names;
        let stream = if sequence_parallel { Layout::Shard(SEQUENCE) } else { Layout::Replicate };
        let cuts = Cuts {
            columns: Style::column_wise().input(stream),
            rows: Style::row_wise().output(stream),
        };
        let mut decoder = vec![(names.token_embedding, cuts.rows)];
        if self.extras.per_layer_inputs.is_some() {
            decoder.push((per_layer_inputs::EMBEDDING, cuts.rows));
        }
        if sequence_parallel {
            decoder.push((names.final_norm, Style::sequence_parallel(SEQUENCE)));
            decoder.extend(self.learned_positions.map(|_| ("wpe", cuts.rows)));
            decoder.extend(self.on_position_shards(&per_layer_inputs::DECODER_LAYERS));
        }
        let mut plan = within(names.decoder, decoder);

        let block_plan = |layer| self.block_plan(layer, cuts, sequence_parallel);
        let mut blocks = Vec::from_iter(self.layers.iter().map(block_plan));
        let prefix = format!("{}.{}", names.decoder, names.blocks);
        if blocks.iter().all(|block| *block == blocks[0]) {
            plan.extend(within(&format!("{prefix}.*"), blocks.swap_remove(0)));
        } else {
            for (index, block) in blocks.into_iter().enumerate() {
                plan.extend(within(&format!("{prefix}.{index}"), block));
            }
        }
        plan.push(("lm_head".into(), cuts.columns.output(Layout::Replicate)));
        plan
    }

    fn block_plan(&self, layer: &LayerSpec, cuts: Cuts, sequence_parallel: bool) -> Plan<String> {
        let names = self.names;
        let mut plan = match &layer.mixer {
            MixerSpec::Attention(spec) => within(names.attention, self.attention_plan(spec, cuts)),
            MixerSpec::DeltaNet(spec) => within(delta_net::NAME, delta_net_plan(spec, cuts)),
        };
        let mut mlp = match layer.mlp.kind {
            MlpKind::Gated(_) => vec![("gate_proj", cuts.columns), (names.mlp_up, cuts.columns)],
            MlpKind::FusedGated(_) => vec![("gate_up_proj", cuts.columns)],
            MlpKind::Plain(_) => vec![(names.mlp_up, cuts.columns)],
        };
        mlp.push((names.mlp_down, cuts.rows));
        plan.extend(within("mlp", mlp));
        if sequence_parallel {
            plan.push((names.block_norms.into(), Style::sequence_parallel(SEQUENCE)));
            let per_layer = self.on_position_shards(&per_layer_inputs::BLOCK_LAYERS);
            plan.extend(per_layer.into_iter().map(|(name, style)| (name.into(), style)));
        }
        plan
    }

    fn attention_plan(&self, spec: &AttentionSpec, Cuts { columns, rows }: Cuts) -> Plan {
        let queries = ("q_proj", columns.in_blocks_of(spec.group_width() * spec.query_outputs()));
        let heads = columns.in_blocks_of(spec.head_dim);
        let mut plan = match spec.projections {
            Projections::Separate => vec![queries, ("k_proj", heads), ("v_proj", heads)],
            Projections::Fused => vec![("qkv_proj", columns)],
            Projections::KeysAsValues => vec![queries, ("k_proj", heads)],
            Projections::SharedFrom(_) => vec![queries],
        };
        plan.push((self.names.attention_output, rows.in_blocks_of(spec.group_width())));
        if spec.qk_norm {
            plan.push(("*_norm", Style::on_shards()));
        }
        plan
    }

    /// The small layers of the per-layer inputs stay whole, and see only this rank's positions.
    fn on_position_shards(&self, layers: &[&'static str]) -> Plan {
        let layers = if self.extras.per_layer_inputs.is_some() { layers } else { &[] };
        layers.iter().map(|&name| (name, Style::on_shards())).collect()
    }
}

fn delta_net_plan(spec: &DeltaNetSpec, Cuts { columns, rows }: Cuts) -> Plan {
    let (heads, [.., values]) = (spec.group_heads(), spec.group_widths());
    vec![
        ("in_proj_qkv", columns),
        ("conv1d.weight", Style::shard(0)),
        ("in_proj_b", columns.in_blocks_of(heads)),
        ("in_proj_a", columns.in_blocks_of(heads)),
        ("dt_bias", Style::shard(0).in_blocks_of(heads)),
        ("A_log", Style::shard(0).in_blocks_of(heads)),
        ("in_proj_z", columns.in_blocks_of(values)),
        ("norm", Style::on_shards()),
        ("out_proj", rows.in_blocks_of(values)),
    ]
}

/// `plan` with the names that it has outside `layer`.
fn within(layer: &str, plan: Plan<impl AsRef<str>>) -> Plan<String> {
    plan.into_iter().map(|(name, style)| (format!("{layer}.{}", name.as_ref()), style)).collect()
}
