//! The `headrace` command. Data goes to standard output, and everything else to standard error.

mod args;
mod bench;
mod bucket;
mod doctor;
mod drive;
mod gateway;
mod interrupt;
mod location;
mod manifest;
mod membership;
mod objects;
mod open_files;
mod output;
mod retention;
mod status;
mod table;
mod tally;
mod token;
mod top;
mod transfer;
mod units;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use headrace::telemetry::{Exporter, Span};

use crate::{
    args::{Cli, Command},
    interrupt::Interrupted,
    output::{ClosedPipe, Output},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How long the process waits at its end for files that are still being written or removed.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(10);

/// How a command ended, as its exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Done = 0,
    Miss = 1,
    Failed = 2,
}

fn main() -> ExitCode {
    // The allocator has switched them off for the whole process, and the memory for transfers needs them.
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    let cli = Cli::parse();
    let output = Output { json: cli.json, quiet: cli.quiet };
    let outcome = run(cli, output).unwrap_or_else(|error| {
        if error.is::<ClosedPipe>() {
            return Outcome::Done;
        }
        match error.downcast_ref::<Interrupted>() {
            Some(interrupted) => interrupted.end_process(),
            None => output.error(&error),
        }
        Outcome::Failed
    });
    ExitCode::from(outcome as u8)
}

fn run(cli: Cli, output: Output) -> Result<Outcome> {
    let mut builder = match cli.connection.threads() {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = builder.worker_threads(cli.connection.threads()).enable_all().build().context("cannot start")?;
    let _exporter = Exporter::for_client("headrace-cli").inspect_err(|error| output.warn(error.message()));
    // A transfer is one trace. Other commands may run for hours, so each of their calls is its own.
    let outcome = match cli.command {
        Command::Get(_) => runtime.block_on(Span::call("headrace get").run(dispatch(cli, output))),
        Command::Put(_) => runtime.block_on(Span::call("headrace put").run(dispatch(cli, output))),
        _ => runtime.block_on(dispatch(cli, output)),
    };
    runtime.shutdown_timeout(CLEAN_UP_LIMIT);
    outcome
}

async fn dispatch(Cli { connection, command, .. }: Cli, output: Output) -> Result<Outcome> {
    let client = || connection.client();
    match command {
        Command::Put(put) => put.run(&client()?, output).await,
        Command::Get(get) => get.run(&client()?, output).await,
        Command::Stat(stat) => stat.run(&client()?, output).await,
        Command::Ls(list) => list.run(&client()?, output).await,
        Command::Rm(remove) => remove.run(&client()?, output).await,
        Command::Warm(warm) => warm.objects.warm(&client()?, warm.pin, output).await,
        Command::Pin(objects) => objects.warm(&client()?, true, output).await,
        Command::Unpin(objects) => objects.release(&client()?, false, output).await,
        Command::Evict(objects) => objects.release(&client()?, true, output).await,
        Command::Bucket(command) => command.run(&client()?, output).await,
        Command::Token(command) => command.run(&client()?, output).await,
        Command::Status => status::run(&client()?, output).await,
        Command::Top(top) => top.run(&client()?, output).await,
        Command::Doctor => doctor::run(&client()?, output).await,
        Command::Node(command) => command.run(&client()?, output).await,
        Command::Cluster(command) => command.run(&client()?, output).await,
        Command::Drive(command) => command.run(&client()?, output).await,
        Command::Etcd(command) => command.run(&client()?, output).await,
        Command::Bench(bench) => bench.run(&connection, output).await,
        Command::S3Gateway(gateway) => gateway.run(&client()?, output).await,
        Command::S3Credentials => gateway::print_credentials(&client()?, output).await,
        Command::Completions { shell } => {
            // The generator panics if it cannot write, as on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "headrace", &mut script);
            output::print(&String::from_utf8(script)?)?;
            Ok(Outcome::Done)
        }
    }
}
