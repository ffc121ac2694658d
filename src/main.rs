fn main() -> std::process::ExitCode {
    leveret::cli::main()
}
