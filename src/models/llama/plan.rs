//! How a Llama is spread over a tensor-parallel axis.

use super::Llama;
use super::family::Family;
use crate::models::language::{SEQUENCE, stream_styles};
use crate::parallel::{Layout, Style};

impl Llama {
    /// Its plan for [`parallelize`](crate::parallel::parallelize).
    ///
    /// Attention is cut between whole key-value groups, so ranks past their count get none of it.
    /// The embedding, the output layer and the loss are cut by vocabulary. With
    /// `sequence_parallel`, each rank holds only some positions of the residual stream.
    pub fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        let config = self.config();
        let [columns, rows] = stream_styles(sequence_parallel);
        let group = config.num_attention_heads / config.num_key_value_heads * config.head_dim;
        let mut plan = vec![
            ("model.embed_tokens", rows),
            ("model.layers.*.self_attn.q_proj", columns.in_blocks_of(group)),
            ("model.layers.*.self_attn.k_proj", columns.in_blocks_of(config.head_dim)),
            ("model.layers.*.self_attn.v_proj", columns.in_blocks_of(config.head_dim)),
            ("model.layers.*.self_attn.o_proj", rows.in_blocks_of(group)),
            ("model.layers.*.mlp.gate_proj", columns),
            ("model.layers.*.mlp.up_proj", columns),
            ("model.layers.*.mlp.down_proj", rows),
            ("lm_head", columns.output(Layout::Replicate)),
        ];
        if config.family == Family::Qwen3 {
            plan.push(("model.layers.*.self_attn.*_norm", Style::on_shards()));
        }
        if sequence_parallel {
            let norms = ["model.layers.*.*_layernorm", "model.norm"];
            plan.extend(norms.map(|name| (name, Style::sequence_parallel(SEQUENCE))));
        }
        plan.into_iter().map(|(name, style)| (name.into(), style)).collect()
    }
}
