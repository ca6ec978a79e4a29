//! Products and attention on cooperative matrices, which a GPU multiplies on its matrix units. The
//! kernels are in `shaders/wgsl/cooperative`.

pub(super) mod attention;
mod offer;
pub(super) mod product;
mod testing;
pub(super) mod verdict;

use std::cell::RefCell;
use std::env;
use std::rc::Rc;

pub(super) use offer::describe_matrices;
use offer::{Factor, Matrices};
use wgpu::Features;

use super::Wgpu;
use super::adapters::Adapter;
use crate::{Error, Result};

const VARIABLE: &str = "GRADMESH_COOPERATIVE_MATRICES";

#[derive(Clone, Copy, PartialEq)]
enum Policy {
    Off,
    IfFaster,
    Always,
}

impl Policy {
    fn from_environment() -> Result<Self> {
        match env::var_os(VARIABLE).unwrap_or_default() {
            value if value.is_empty() || value == "auto" => Ok(Self::IfFaster),
            value if value == "off" => Ok(Self::Off),
            value if value == "always" => Ok(Self::Always),
            value => Err(Error::Input(format!("{VARIABLE} is {value:?}; use auto, always or off"))),
        }
    }
}

/// What a device keeps for cooperative matrices.
pub(super) struct Cooperative {
    policy: Policy,
    /// For each [`Factor`].
    products: [product::Choice; 2],
    attention: attention::Choice,
    /// Each variant that was turned off, and why.
    pub refusals: Rc<RefCell<Vec<String>>>,
    /// A test's fault: a text of the kernels' source, and what replaces it.
    edit: Option<[&'static str; 2]>,
}

impl Cooperative {
    /// For a device that may have the `allowed` features.
    pub fn new(adapter: &Adapter, allowed: Features) -> Result<Self> {
        let policy = Policy::from_environment()?;
        let is_allowed = policy != Policy::Off && allowed.contains(Matrices::FEATURES);
        let offered = |factor| Matrices::offered(adapter, factor).filter(|_| is_allowed);
        let products = Factor::ALL.map(|factor| product::Choice::new(adapter, offered(factor)));
        let (attention, refusals) = Default::default();
        Ok(Self { policy, products, attention, refusals, edit: None })
    }

    /// Those that the device must be opened with.
    pub fn features(&self) -> Features {
        let has_any = self.products.iter().any(product::Choice::has_tiles);
        if has_any { Matrices::FEATURES } else { Features::empty() }
    }
}

/// The matrices that kernels take, in words. Ranks that differ in this round differently, so any
/// choice that is still open is made now.
pub(super) fn in_use(gpu: &Wgpu) -> String {
    // A device's failure comes back from its next call.
    let of_products = Factor::ALL.map(|factor| product::matrices(gpu, factor).ok()?);
    let of_attention = attention::matrices(gpu).unwrap_or_default();
    format!(
        "products on {}, attention on {}",
        offer::listed(of_products.into_iter().flatten()),
        offer::listed(of_attention.into_iter())
    )
}
