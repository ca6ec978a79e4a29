//! NVIDIA's libraries, found at run time, and collectives on NCCL.

mod load;
mod nccl;
mod search;
mod stream;
#[cfg(all(test, target_os = "linux"))]
mod tests;

#[doc(hidden)]
pub use load::{Loaded, load};
pub use nccl::Nccl;
#[doc(hidden)]
pub use search::{LIBRARY_PATH, Library};
pub use stream::{ComputeStream, CudaMemory};
