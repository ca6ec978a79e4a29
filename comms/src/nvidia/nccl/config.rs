//! What NCCL is asked for when it makes a communicator.

use std::ffi::{OsStr, c_char, c_int, c_uint};
use std::{env, ptr};

const IMPLICIT_ORDER_VARIABLE: &str = "NCCL_LAUNCH_ORDER_IMPLICIT";
/// The first versions that take the implicit order from that variable, and from the config.
const READS_VARIABLE: c_int = 22_600;
const READS_CONFIG: c_int = 23_100;

/// How the kernels of a GPU's communicators get the one order without which they can deadlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    /// They share a stream, and so run one at a time.
    OneStream,
    /// Each communicator has a stream. NCCL starts the kernels in the order of the calls, and they
    /// may overlap.
    Implicit,
}

impl Order {
    pub fn for_version(version: c_int) -> Self {
        Self::choose(version, env::var_os(IMPLICIT_ORDER_VARIABLE).as_deref())
    }

    /// The variable overrides the config. One stream is safe whatever NCCL makes of its value.
    fn choose(version: c_int, variable: Option<&OsStr>) -> Self {
        match variable {
            None if version >= READS_CONFIG => Self::Implicit,
            Some(value) if value == "1" && version >= READS_VARIABLE => Self::Implicit,
            _ => Self::OneStream,
        }
    }
}

/// `NCCL_CONFIG_UNDEF_INT`.
const UNSET: c_int = c_int::MIN;

/// `ncclConfig_t` of NCCL 2.31, up to the last field that is set. Versions only ever add fields at
/// the end, and each copies the smaller of its own size and `size` over its defaults.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// `cgaClusterSize` to `maxCTAs`.
    blocks: [c_int; 3],
    net_name: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    comm_name: *const c_char,
    /// `collnetEnable` to `graphStreamOrdering`.
    tuning: [c_int; 10],
    launch_order_implicit: c_int,
    /// It lies where padding would, which NCCL would read.
    num_rma_sig: c_int,
}

impl Config {
    /// No call then waits inside NCCL for another rank, so an abort is legal at any time.
    pub fn non_blocking(order: Order) -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: READS_CONFIG as c_uint,
            blocking: 0,
            blocks: [UNSET; 3],
            net_name: ptr::null(),
            split_share: UNSET,
            traffic_class: UNSET,
            comm_name: ptr::null(),
            tuning: [UNSET; 10],
            launch_order_implicit: if order == Order::Implicit { 1 } else { UNSET },
            num_rma_sig: UNSET,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::{Write, stderr};

    use super::*;
    use crate::nvidia::{Library, load};

    #[test]
    fn the_order_is_left_to_nccl_only_where_it_keeps_one() {
        let is_implicit = |version, variable: Option<&str>| {
            Order::choose(version, variable.map(OsStr::new)) == Order::Implicit
        };
        let settings = [None, Some("1"), Some("0"), Some("yes")];
        assert_eq!(settings.map(|setting| is_implicit(22_501, setting)), [false; 4]);
        assert_eq!(
            settings.map(|setting| is_implicit(23_007, setting)),
            [false, true, false, false]
        );
        assert_eq!(
            settings.map(|setting| is_implicit(23_100, setting)),
            [true, true, false, false]
        );
    }

    /// The bytes that a C compiler gives the header's struct, with the fields that we set.
    fn config_by(header: &str) -> Vec<u8> {
        let (_, body) = header.split_once("typedef struct ncclConfig_v").unwrap();
        let (body, _) = body.split_once("} ncclConfig_t;").unwrap();
        let (_, magic) = header.split_once("#define NCCL_API_MAGIC 0x").unwrap();
        let mut bytes = Vec::new();
        for field in body.lines().filter_map(|line| line.trim().strip_suffix(';')) {
            let value = match field {
                "size_t size" => size_of::<Config>().to_ne_bytes().to_vec(),
                "unsigned int magic" => {
                    u32::from_str_radix(&magic[..8], 16).unwrap().to_ne_bytes().to_vec()
                }
                "unsigned int version" => READS_CONFIG.to_ne_bytes().to_vec(),
                "int blocking" => 0i32.to_ne_bytes().to_vec(),
                "int launchOrderImplicit" => 1i32.to_ne_bytes().to_vec(),
                _ if field.starts_with("int ") => UNSET.to_ne_bytes().to_vec(),
                _ if field.contains('*') => 0usize.to_ne_bytes().to_vec(),
                _ => panic!("the field `{field}` is of a new kind"),
            };
            assert!(bytes.len().is_multiple_of(value.len()), "padding precedes `{field}`");
            bytes.extend(value);
        }
        bytes
    }

    #[test]
    fn the_config_is_laid_out_as_in_the_wheels_header() {
        let header = load(Library::Nccl).and_then(|nccl| {
            let path = nccl.path.with_file_name("../include/nccl.h");
            fs::read_to_string(&path).map_err(|cause| format!("{}: {cause}", path.display()))
        });
        let header = match header {
            Ok(header) => header,
            Err(reason) => {
                assert!(env::var_os("GRADMESH_REQUIRE_NVIDIA_WHEELS").is_none(), "{reason}");
                return writeln!(stderr(), "SKIPPED the layout of ncclConfig_t: {reason}").unwrap();
            }
        };
        let (theirs, ours) = (config_by(&header), Config::non_blocking(Order::Implicit));
        // SAFETY: the struct has no padding, so all its bytes are initialised.
        let ours: [u8; size_of::<Config>()] = unsafe { std::mem::transmute(ours) };
        let shared = ours.len().min(theirs.len());
        assert!(shared >= 44, "NCCL 2.19 has 44 bytes of fields");
        assert_eq!(ours[..shared], theirs[..shared]);
    }
}
