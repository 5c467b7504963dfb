fn main() -> std::process::ExitCode {
    topo_exporter::cli::main()
}
