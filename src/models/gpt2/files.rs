//! How GPT-2's files hold its parameters: with the queries', keys' and values' projections as one,
//! and with each block's matrices transposed.

use crate::models::export::{Naming, Place};

pub(in crate::models) const NAMING: Naming =
    Naming { base_prefix: "transformer.", buffers: &[".attn.bias", ".attn.masked_bias"], place };

const FUSED: [&str; 3] = [".q_proj.", ".k_proj.", ".v_proj."];
const MATRICES: [&str; 3] = [".c_attn.weight", ".c_proj.weight", ".c_fc.weight"];

fn place(name: &str) -> Place {
    let part = FUSED.iter().position(|own| name.contains(own));
    let name = part.map_or(name.into(), |part| name.replace(FUSED[part], ".c_attn."));
    // The three share an adapter's first matrix.
    let part = part.filter(|_| !name.contains(".lora_A."));
    Place {
        part: part.unwrap_or(0),
        parts: part.map_or(1, |_| FUSED.len()),
        transposed: MATRICES.iter().any(|own| name.ends_with(own)),
        name,
    }
}
