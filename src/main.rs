//! The `gradmesh` command.

fn main() -> std::process::ExitCode {
    let is_unset = |name| std::env::var_os(name).is_none();
    if cfg!(target_os = "linux") && is_unset("XDG_RUNTIME_DIR") && is_unset("MESA_VK_DEVICE_SELECT")
    {
        // With no desktop, Mesa's layer that orders GPUs by display only prints an error.
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    gradmesh::cli::main()
}
