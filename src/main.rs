fn main() -> std::process::ExitCode {
    zurau_tools::main()
}
