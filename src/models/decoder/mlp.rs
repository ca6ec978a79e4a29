//! The feed-forward part of a block.

use super::builder::Builder;
use super::sections::Sections;
use super::{Activation, LayerNames, MlpKind, MlpSpec};
use crate::accel::Unary;
use crate::nn::{Layer, Linear, Module, Parts};
use crate::{Result, Tensor};

pub(super) struct Mlp {
    names: &'static LayerNames,
    expansion: Expansion,
    down_proj: Layer<Linear>,
}

/// The layers before `down_proj`, with their activation.
enum Expansion {
    Gated { gate_proj: Layer<Linear>, up_proj: Layer<Linear>, activation: Unary },
    FusedGated { gate_up_proj: Layer<Linear>, sections: Sections<2>, activation: Unary },
    Plain { up_proj: Layer<Linear>, activation: Activation },
}

impl Mlp {
    pub fn new(builder: Builder, spec: MlpSpec) -> Layer<Self> {
        let MlpSpec { kind, intermediate_size, bias } = spec;
        let projection = || builder.input_projection(intermediate_size, bias);
        let expansion = match kind {
            MlpKind::Gated(activation) => {
                Expansion::Gated { gate_proj: projection(), up_proj: projection(), activation }
            }
            MlpKind::FusedGated(activation) => {
                let sections = Sections { groups: intermediate_size, widths: [1, 1] };
                let gate_up_proj = builder.input_projection(sections.total_width(), bias);
                Expansion::FusedGated { gate_up_proj, sections, activation }
            }
            MlpKind::Plain(activation) => Expansion::Plain { up_proj: projection(), activation },
        };
        Layer::new(Self {
            names: builder.spec.names,
            expansion,
            down_proj: builder.output_projection(intermediate_size, bias),
        })
    }
}

impl Module for Mlp {
    fn parts(&self, parts: &mut Parts) {
        match &self.expansion {
            Expansion::Gated { gate_proj, up_proj, .. } => {
                parts.add("gate_proj", gate_proj);
                parts.add(self.names.mlp_up, up_proj);
            }
            Expansion::FusedGated { gate_up_proj, .. } => parts.add("gate_up_proj", gate_up_proj),
            Expansion::Plain { up_proj, .. } => parts.add(self.names.mlp_up, up_proj),
        }
        parts.add(self.names.mlp_down, &self.down_proj);
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let expanded = match &self.expansion {
            Expansion::Gated { gate_proj, up_proj, activation } => {
                gate_proj.forward(x)?.gated(*activation, &up_proj.forward(x)?)?
            }
            Expansion::FusedGated { gate_up_proj, sections, activation } => {
                sections.of_this_rank(gate_up_proj.forward(x)?)?.gated_halves(*activation)?
            }
            Expansion::Plain { up_proj, activation } => activation(&up_proj.forward(x)?)?,
        };
        self.down_proj.forward(&expanded)
    }
}
