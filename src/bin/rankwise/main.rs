//! The `rankwise` command.

mod bench;
#[cfg(feature = "federated")]
mod federated;
mod inspect;
mod output;
mod run;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use output::{complain, print};

/// Launches and measures jobs that use MPI-style collectives.
#[derive(Parser)]
#[command(name = "rankwise", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program as the ranks of one job
    Run(Box<run::Options>),
    /// Time the collectives and check their results
    Bench(bench::Args),
    /// Show what each rank of your running jobs is doing, and who holds the others up
    Status(inspect::Status),
    /// Record the calls of a running job or service
    #[command(subcommand)]
    Profile(inspect::Profile),
    /// Serve XGBoost's federated collectives to sites that cannot reach each other
    #[cfg(feature = "federated")]
    Federated(federated::Args),
    /// Says how to get this command, whatever its arguments
    #[cfg(not(feature = "federated"))]
    #[command(hide = true, disable_help_flag = true)]
    Federated {
        #[arg(allow_hyphen_values = true)]
        _words: Vec<std::ffi::OsString>,
    },
    /// Print a script that completes this command in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Serve one host of a job; the launcher starts this through ssh
    #[command(hide = true)]
    Agent { version: String },
}

fn main() -> ExitCode {
    let mut words = Vec::from_iter(std::env::args_os());
    if words.get(1).is_some_and(|word| word == "run") {
        run::respell(&mut words[2..]);
    }
    let status = match Cli::parse_from(words).command {
        Command::Run(options) => run::run(*options),
        Command::Bench(args) => Ok(bench::run(&args).map_or_else(|error| complain(&*error).into(), |()| 0)),
        Command::Status(status) => status.run().map(|text| print(text.as_bytes())),
        Command::Profile(profile) => profile.run().map(|text| print(text.as_bytes())),
        #[cfg(feature = "federated")]
        Command::Federated(args) => Ok(federated::run(args).unwrap_or_else(|error| complain(&*error).into())),
        #[cfg(not(feature = "federated"))]
        Command::Federated { .. } => Ok(complain(&std::io::Error::other(
            "this build has no federated server; install with `--features federated`",
        ))
        .into()),
        Command::Agent { version } => rankwise::launch::serve_as_agent(&version),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rankwise", &mut script);
            Ok(print(&script))
        }
    };
    ExitCode::from(status.map_or_else(|error| complain(&error), |status| status as u8))
}
