//! The `commctl` program. Its code is a library, so that the workspace's tests can build a copy.

fn main() -> std::process::ExitCode {
    comm_cli::main()
}
