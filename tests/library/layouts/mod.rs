//! Meshes, distributed tensors and the parallel layouts.
