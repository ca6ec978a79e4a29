//! Meshes, distributed tensors and the parallel layouts.
//!
//! A case is written once, against a [`layout::Rank`], and runs on every [`layout::Layout`]. A new
//! back end or layout is added in `layout.rs`, and all cases then cover it.

mod batch_norm;
mod drawn;
mod drawn_llamas;
mod dropout;
mod dtensors;
mod failures;
mod gradients;
mod large_calls;
mod layout;
mod memory;
mod meshes;
mod metered;
mod net;
mod order;
mod packing;
mod passes;
mod pipelines;
mod precision;
mod recomputation;
mod shard_marks;
mod states;
mod tensor_parallel;
mod training;
mod wrapping;
