//! The library, through its public interface.

mod layouts;
mod support;
mod tensors;
