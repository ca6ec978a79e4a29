//! In the folder above: `cargo fuzz run --sanitizer none wire`

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| gradmesh_comms::parse_everything(bytes));
