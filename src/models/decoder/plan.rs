//! How a decoder and its output layer are spread over a tensor-parallel axis.

use super::{DecoderSpec, MlpKind, Positions};
use crate::parallel::{Layout, Style};

/// The dimension of the positions in an activation.
const SEQUENCE: isize = 1;

impl DecoderSpec {
    pub fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        let names = self.names;
        let decoder = names.decoder;
        let block = format!("{decoder}.{}.*", names.blocks);
        let attention = format!("{block}.{}", names.attention);

        let stream = if sequence_parallel { Layout::Shard(SEQUENCE) } else { Layout::Replicate };
        let columns = Style::column_wise().input(stream);
        let rows = Style::row_wise().output(stream);
        let head = self.attention.head_dim;
        // The width of the query heads that share one key-value head.
        let group = self.attention.query_heads / self.attention.key_value_heads * head;

        let mut plan = vec![
            (format!("{decoder}.{}", names.token_embedding), rows),
            (format!("{attention}.q_proj"), columns.in_blocks_of(group)),
            (format!("{attention}.k_proj"), columns.in_blocks_of(head)),
            (format!("{attention}.v_proj"), columns.in_blocks_of(head)),
            (format!("{attention}.{}", names.attention_output), rows.in_blocks_of(group)),
        ];
        if let MlpKind::SwiGlu = self.mlp.kind {
            plan.push((format!("{block}.mlp.gate_proj"), columns));
        }
        plan.push((format!("{block}.mlp.{}", names.mlp_up), columns));
        plan.push((format!("{block}.mlp.{}", names.mlp_down), rows));
        plan.push(("lm_head".into(), columns.output(Layout::Replicate)));
        if self.attention.qk_norm {
            plan.push((format!("{attention}.*_norm"), Style::on_shards()));
        }
        if sequence_parallel {
            let on_positions = Style::sequence_parallel(SEQUENCE);
            plan.push((format!("{block}.{}", names.block_norms), on_positions));
            plan.push((format!("{decoder}.{}", names.final_norm), on_positions));
            if let Positions::Learned { .. } = self.positions {
                plan.push((format!("{decoder}.wpe"), rows));
            }
        }
        plan
    }
}
