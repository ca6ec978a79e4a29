//! NVIDIA's libraries, found at run time, and collectives on NCCL.

mod load;
mod search;
mod stream;

pub use load::{Loaded, load};
pub use search::{LIBRARY_PATH, Library};
pub use stream::{ComputeStream, CudaMemory};
