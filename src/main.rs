fn main() -> std::process::ExitCode {
    afterwrite::main()
}
