//! The `gradmesh` command.

fn main() -> std::process::ExitCode {
    gradmesh::cli::main()
}
