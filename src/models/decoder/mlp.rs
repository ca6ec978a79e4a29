//! The feed-forward part of a block.

use super::builder::Builder;
use super::{Activation, LayerNames, MlpKind, MlpSpec};
use crate::nn::{Layer, Linear, Module, Parts};
use crate::{Result, Tensor};

pub(super) struct Mlp {
    names: &'static LayerNames,
    nonlinearity: Nonlinearity,
    up_proj: Layer<Linear>,
    down_proj: Layer<Linear>,
}

enum Nonlinearity {
    SwiGlu { gate_proj: Layer<Linear> },
    Plain(Activation),
}

impl Mlp {
    pub fn new(builder: Builder) -> Layer<Self> {
        let MlpSpec { kind, intermediate_size, bias } = builder.spec.mlp;
        let nonlinearity = match kind {
            MlpKind::SwiGlu => Nonlinearity::SwiGlu {
                gate_proj: builder.input_projection(intermediate_size, bias),
            },
            MlpKind::Plain(activation) => Nonlinearity::Plain(activation),
        };
        Layer::new(Self {
            names: builder.spec.names,
            nonlinearity,
            up_proj: builder.input_projection(intermediate_size, bias),
            down_proj: builder.output_projection(intermediate_size, bias),
        })
    }
}

impl Module for Mlp {
    fn parts(&self, parts: &mut Parts) {
        if let Nonlinearity::SwiGlu { gate_proj } = &self.nonlinearity {
            parts.add("gate_proj", gate_proj);
        }
        parts.add(self.names.mlp_up, &self.up_proj);
        parts.add(self.names.mlp_down, &self.down_proj);
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.nonlinearity {
            Nonlinearity::SwiGlu { gate_proj } => {
                let gate = gate_proj.forward(x)?;
                let up = self.up_proj.forward(x)?;
                self.down_proj.forward(&gate.swiglu(&up)?)
            }
            Nonlinearity::Plain(activation) => {
                let up = self.up_proj.forward(x)?;
                self.down_proj.forward(&activation(&up)?)
            }
        }
    }
}
