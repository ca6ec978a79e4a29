//! The library, through its public interface.

mod attention;
mod bf16_products;
mod buffers;
#[cfg(feature = "cuda")]
#[path = "../common/card.rs"]
mod card;
mod checkpoints;
#[cfg(feature = "wgpu")]
#[path = "../common/child.rs"]
mod child;
mod composed;
mod custom_models;
mod custom_optimizers;
#[cfg(feature = "trainer")]
mod data;
#[cfg(feature = "trainer")]
mod dpo;
mod frozen;
#[cfg(feature = "trainer")]
mod generation;
mod graphs;
mod layouts;
mod models;
mod older_backend;
#[cfg(feature = "trainer")]
mod rescue;
mod saving;
mod support;
mod tensors;
mod token_rows;
#[cfg(feature = "trainer")]
mod trainer;
#[cfg(feature = "wgpu")]
mod unlike_devices;
#[cfg(feature = "wgpu")]
mod wgpu;
