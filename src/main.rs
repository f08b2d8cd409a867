fn main() -> std::process::ExitCode {
    zurau::cli::main()
}
