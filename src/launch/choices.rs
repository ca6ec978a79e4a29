//! The words that name a back end and a transport.

use std::str::FromStr;

use crate::{Error, Result};

/// Defines an enum that parses from the lower-case words of a flag.
macro_rules! choice {
    ($(#[$doc:meta])+ $name:ident, $what:literal { $($(#[$attribute:meta])+ $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$attribute])+ $variant,)+
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(word: &str) -> Result<Self> {
                match word {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(Error::Input(format!(
                        "{word:?} is not {}; use one of: {}", $what, [$($word),+].join(", ")
                    ))),
                }
            }
        }
    };
}

choice! {
    /// Which back end a rank computes on.
    DeviceChoice, "a device" {
        /// CUDA if it can be used, else another GPU, else the CPU. Never a software driver, nor
        /// an integrated GPU that is slower than the CPU.
        #[default]
        Auto = "auto",
        /// The host's processor.
        Cpu = "cpu",
        /// A GPU through Vulkan, Metal or DX12, or a software driver if there is no GPU.
        Wgpu = "wgpu",
        /// An NVIDIA GPU.
        Cuda = "cuda",
    }
}

choice! {
    /// Which transport joins the ranks.
    CommsChoice, "a transport" {
        /// NCCL if every rank has a CUDA device of its own. Else the ring, through shared memory
        /// within a machine and TCP between machines.
        #[default]
        Auto = "auto",
        /// The ring over TCP.
        Tcp = "tcp",
        /// The ring over QUIC, which is encrypted.
        Quic = "quic",
        /// NVIDIA's NCCL.
        Nccl = "nccl",
    }
}
