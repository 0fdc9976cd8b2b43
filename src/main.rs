//! The `hetr` command.

fn main() -> std::process::ExitCode {
    hetr::cli::main(std::env::args_os()).into()
}
