fn main() -> std::process::ExitCode {
    zurau::main()
}
