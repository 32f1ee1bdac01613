//! `rankwise run`.

use std::{
    env,
    ffi::{OsStr, OsString},
    io,
    ops::RangeInclusive,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::Duration,
};

use clap::{
    Args, Command, Parser, ValueHint,
    builder::{OsStringValueParser, TypedValueParser},
};
use rankwise::launch::{Bind, Job, Program};

use crate::output::{complain, print, warn};

#[derive(Args)]
#[command(override_usage = "rankwise run -n N [OPTIONS] PROGRAM [ARGS]... [: -n N OTHER [ARGS]...]...", after_help = EXAMPLES)]
pub struct Options {
    #[command(flatten)]
    first: Part,

    /// Stop the job after this long, as in 90 (seconds) or 2h, with status 124
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<Duration>,
    /// The time between asking ranks to stop and killing them [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    grace: Option<Duration>,
    /// Go on after ranks die, while this many are left; the survivors call shrink
    #[arg(long, value_name = "M")]
    min_ranks: Option<usize>,
    /// Replace up to this many dead ranks; the others call admit
    #[arg(long, value_name = "K", default_value_t = 0)]
    respawn: u32,
    /// Let further nodes join the running job, up to this many ranks; the others call admit
    #[arg(long, value_name = "N")]
    max_ranks: Option<usize>,
    /// Start the whole job again when it fails, up to this many times
    #[arg(long, value_name = "K", default_value_t = 0)]
    max_restarts: u32,
    /// Give each rank its share of the host's CPUs, in these units: none, core, socket or numa
    #[arg(long, value_name = "UNIT", default_value = "none")]
    bind_to: Bind,
    /// Start each line of output with its rank
    #[arg(long)]
    tag_output: bool,
    /// Also copy each rank's output to DIR/rank-N.log, and the launcher's to DIR/launcher.log
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    output_dir: Option<PathBuf>,
    /// The rank that reads standard input, or none [default: 0]
    #[arg(long, value_name = "RANK", value_parser = reader)]
    stdin: Option<Reader>,
    /// Run this rank under gdb, which gets the terminal and its Ctrl-C
    #[arg(long, value_name = "RANK")]
    debug: Option<usize>,
    /// Replaces gdb; it is given the program and its arguments, as in 'rust-lldb --'
    #[arg(long, value_name = "COMMAND")]
    debugger: Option<String>,
    /// Record every call, write a Chrome trace to FILE, and print a summary
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Print each rank and its host, and start nothing
    #[arg(long)]
    dry_run: bool,

    /// The hosts and their slots, as in a:4,b:4
    #[arg(short = 'H', long, alias = "host", value_name = "LIST", group = "place", help_heading = HOSTS)]
    hosts: Option<String>,
    /// A hostfile of Open MPI, Hydra or DeepSpeed
    #[arg(short = 'f', long, alias = "machinefile", value_name = "FILE", group = "place", help_heading = HOSTS)]
    hostfile: Option<PathBuf>,
    /// The slots of each host that states none
    #[arg(long, value_name = "N", help_heading = HOSTS)]
    ppn: Option<usize>,
    /// The slots of every host, whatever it states
    #[arg(long, visible_alias = "nproc-per-node", value_name = "N", value_parser = per_node, help_heading = HOSTS)]
    npernode: Option<usize>,
    /// Replaces ssh; it is given a host and a shell command
    #[arg(long, value_name = "COMMAND", help_heading = HOSTS)]
    ssh: Option<String>,
    /// The rankwise binary on the other hosts [default: this one's path, or else from PATH]
    #[arg(long, value_name = "PATH", help_heading = HOSTS)]
    agent: Option<String>,
    /// The network between hosts: an interface's name, or a subnet
    #[arg(long, value_name = "NAME|SUBNET", help_heading = HOSTS)]
    interface: Option<String>,
    /// Listen only on these ports, as in 5000-5100
    #[arg(long, value_name = "A-B", value_parser = ports, help_heading = HOSTS)]
    port_range: Option<RangeInclusive<u16>>,
    /// Encrypt the ranks' data too; control messages always are
    #[arg(long, help_heading = HOSTS)]
    encrypt: bool,

    /// The number of hosts on which you run this command, with one RANKWISE_SECRET
    #[arg(long, value_name = "N", value_parser = nodes, group = "place", help_heading = NODES)]
    nnodes: Option<usize>,
    /// This host's number, from 0
    #[arg(long, value_name = "I", requires = "nnodes", help_heading = NODES)]
    node_rank: Option<usize>,
    /// Where node 0 listens
    #[arg(long, value_name = "HOST:PORT", requires = "nnodes", help_heading = NODES)]
    addr: Option<String>,
}

const EXAMPLES: &str = "\
Examples:
  rankwise run -n 4 ./train --epochs 3           four ranks on this host
  rankwise run --hosts a:4,b:4 ./train           eight ranks, through ssh
  rankwise run -f hosts --npernode 1 ./train     one rank on each host of a hostfile
  rankwise run -n 1 ./server : -n 4 ./worker     two programs in one job
  rankwise run -n 4 --debug 2 ./train            rank 2 under gdb
  rankwise run -n 4 --output-dir logs ./train    a log for each rank
  rankwise run --nnodes 2 --node-rank 0 --addr head:29500 --ppn 4 ./train
                                                 one of two hosts, without ssh";

#[derive(Clone)]
struct Reader(Option<usize>);

const HOSTS: &str = "Many hosts";
const NODES: &str = "Many hosts, without ssh";

// One program and what may be set for it alone.
#[derive(Parser)]
#[command(
    name = ":",
    no_binary_name = true,
    override_usage = "rankwise run ... : -n N [OPTIONS] PROGRAM [ARGS]..."
)]
struct Part {
    /// The number of ranks [default: one per slot]
    #[arg(short = 'n', long = "np", value_name = "N")]
    ranks: Option<usize>,
    /// Set a variable in the ranks, or pass on its value here
    #[arg(short = 'x', value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<(OsString, OsString)>,
    /// The ranks' working directory [default: this one]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    wdir: Option<PathBuf>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    words: Vec<OsString>,
}

pub fn run(options: Options) -> rankwise::Result<i32> {
    let mut job = Job::new().bind_to(options.bind_to).tag_output(options.tag_output).encrypt(options.encrypt);
    job = programs(options.first).into_iter().fold(job, Job::program);
    job = options.hosts.into_iter().fold(job, Job::hosts);
    job = options.hostfile.into_iter().fold(job, Job::hostfile);
    job = options.ppn.into_iter().fold(job, Job::per_host);
    job = options.npernode.into_iter().fold(job, Job::ranks_per_host);
    job = options.debug.into_iter().fold(job, Job::debug);
    job = options.debugger.into_iter().fold(job, Job::debugger);
    if let Some(Reader(rank)) = options.stdin {
        job = job.stdin(rank);
    }
    job = options.ssh.into_iter().fold(job, Job::ssh);
    job = options.agent.into_iter().fold(job, Job::agent);
    job = options.interface.into_iter().fold(job, Job::interface);
    job = options.port_range.into_iter().fold(job, Job::port_range);
    job = options.timeout.into_iter().fold(job, Job::timeout);
    job = options.min_ranks.into_iter().fold(job, Job::min_ranks).max_restarts(options.max_restarts);
    job = options.max_ranks.into_iter().fold(job, Job::max_ranks).respawn(options.respawn);
    job = options.profile.into_iter().fold(job, Job::profile);
    job = options.grace.into_iter().fold(job, Job::grace);
    job = options.output_dir.into_iter().fold(job, Job::output_dir);
    match (options.nnodes, options.node_rank, options.addr) {
        (Some(count), Some(this), Some(addr)) => job = job.nodes(count, this, addr),
        // One node has nobody to meet, as under torchrun.
        (None, ..) | (Some(1), None | Some(0), _) => {}
        _ => return Ok(complain(&io::Error::other("--nnodes needs --node-rank and --addr")).into()),
    }
    if !options.dry_run {
        return job.run();
    }
    let map =
        String::from_iter(job.placement()?.iter().enumerate().map(|(rank, host)| format!("{rank} {host}\n")));
    Ok(print(map.as_bytes()))
}

/// Splits the words at each `:` that one of a program's own options follows. The first program's
/// variables and directory are the default for the others.
fn programs(mut part: Part) -> Vec<Program> {
    let (env, dir) = (part.env.clone(), part.wdir.clone());
    let opens_part = |word: &OsStr| {
        ["-n", "--np", "-x", "-wdir", "--wdir"].iter().any(|option| {
            let value = word.as_bytes().strip_prefix(option.as_bytes());
            word == "-np"
                || value.is_some_and(|value| {
                    value.first().is_none_or(|&next| next == b'=' || next.is_ascii_digit())
                })
        })
    };
    let mut programs = Vec::new();
    loop {
        let colon = part.words[1..].windows(2).position(|pair| pair[0] == ":" && opens_part(&pair[1]));
        let rest = colon.map(|at| part.words.split_off(at + 1));
        if hides_program(&part.words[1..]) {
            warn(
                "`:` is passed on as an argument, and starts no program, since -n, -x or --wdir does not follow it at once; other options, hosts too, go before the first program",
            );
        }
        let mut program = Program::new(&part.words[0]).args(&part.words[1..]);
        program = part.ranks.into_iter().fold(program, Program::ranks);
        program = part.wdir.or(dir.clone()).into_iter().fold(program, Program::dir);
        programs.push(
            env.iter().chain(&part.env).fold(program, |program, (name, value)| program.env(name, value)),
        );
        let Some(mut rest) = rest else { return programs };
        respell(&mut rest[1..]);
        part = Part::parse_from(&rest[1..]);
    }
}

/// Whether `args` has what `mpirun` would take for another program, as in `: -host b -n 2 ./worker`.
fn hides_program(args: &[OsString]) -> bool {
    let is_count = |pair: &[OsString]| {
        ["-n", "-np", "--np"].iter().any(|option| pair[0] == *option)
            && pair[1].as_bytes().first().is_some_and(u8::is_ascii_digit)
    };
    args.split(|word| word == ":").skip(1).any(|words| {
        words.first().is_some_and(|word| word.as_bytes().starts_with(b"-")) && words.windows(2).any(is_count)
    })
}

/// Respells long options that are typed as for `mpirun` (`-np`) or for torchrun (`--node_rank`), up to the program.
pub fn respell(words: &mut [OsString]) {
    let command = Options::augment_args(Command::new("run"));
    let mut words = words.iter_mut();
    while let Some(word) = words.next().filter(|word| word.as_bytes().starts_with(b"-") && *word != "--") {
        let text = word.to_string_lossy().into_owned();
        let typed = text.split('=').next().unwrap_or_default();
        let name = &*typed.trim_start_matches('-').replace('_', "-");
        let long = command.get_arguments().find(|option| {
            option.get_long() == Some(name)
                || option.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
        });
        if long.is_some() {
            let value = OsStr::from_bytes(&word.as_bytes()[typed.len()..]);
            *word = OsString::from_iter([OsStr::new("--"), OsStr::new(name), value]);
        }
        let short = || {
            command
                .get_arguments()
                .find(|option| option.get_short().is_some_and(|short| name.chars().eq([short])))
        };
        if long.or_else(short).is_some_and(|option| option.get_action().takes_values()) && !text.contains('=')
        {
            words.next();
        }
    }
}

fn variable(text: OsString) -> Result<(OsString, OsString), &'static str> {
    let mut halves = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = halves.next().filter(|name| !name.is_empty()).ok_or("a variable needs a name")?;
    let value = halves.next().map(Into::into).or_else(|| env::var_os(name));
    Ok((name.into(), value.ok_or("that variable is not set here; write NAME=VALUE")?))
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    rankwise::parse_duration(text).ok_or("expected a number of seconds, or a time such as 90s, 5m or 2h")
}

fn per_node(text: &str) -> Result<usize, &'static str> {
    text.parse().map_err(|_| "expected a number of ranks; torchrun's auto, cpu and gpu are not supported")
}

fn nodes(text: &str) -> Result<usize, &'static str> {
    text.parse().map_err(|_| "expected one number of nodes; for a job that may shrink, see --min-ranks")
}

fn reader(text: &str) -> Result<Reader, &'static str> {
    match text {
        "none" => Ok(Reader(None)),
        _ => text.parse().map(|rank| Reader(Some(rank))).map_err(|_| "expected one rank's number, or none"),
    }
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let range =
        text.split_once(['-', ':']).and_then(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?));
    range.filter(|range| !range.is_empty() && *range.start() > 0).ok_or("expected a range such as 5000-5100")
}
