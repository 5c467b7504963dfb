fn main() -> std::process::ExitCode {
    // SAFETY: no other thread has been started.
    unsafe { topo_exporter::cli::main() }
}
