//! Launch, first barrier and exit, beside Open MPI: `cargo bench --bench startup`, after `benches/peers/install`.
//!
//! Each launcher runs a program that joins, passes one barrier and leaves. The two take turns, in a network
//! namespace with loopback only, and a figure is the median time from starting the launcher to its exit.

use std::{
    env,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Instant,
};

use rankwise::blocking::World;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Rank counts, and the timed turns at each.
const CASES: [(usize, usize); 2] = [(2, 11), (64, 3)];

fn rank() -> Result<()> {
    let mut world = World::init()?;
    world.barrier()?;
    Ok(world.close()?)
}

/// Runs `command`, which must succeed, and returns how many milliseconds it took.
fn time(command: &mut Command) -> Result<f64> {
    let began = Instant::now();
    match command.stdin(Stdio::null()).status() {
        Ok(status) if status.success() => Ok(began.elapsed().as_secs_f64() * 1e3),
        outcome => Err(format!("{command:?} failed: {outcome:?}").into()),
    }
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Builds the MPI program in `dir`.
fn compile(ompi: &Path, dir: &Path) -> Result<PathBuf> {
    let (source, program) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/mpi_start.c"), dir.join("start"));
    let mut mpicc = Command::new(ompi.join("bin/mpicc"));
    mpicc.env("OMPI_CC", "gcc").arg(format!("-Wl,-rpath,{}/lib", ompi.display()));
    time(mpicc.args(["-O2", source, "-o"]).arg(&program)).map(|_| program)
}

fn compare() -> Result<()> {
    let installed = env::home_dir().map(|home| home.join(".cache/rankwise-peers"));
    let ompi = env::var_os("PEERS").map(PathBuf::from).or(installed).ok_or("set PEERS")?.join("ompi");
    let dir = tempfile::tempdir()?;
    let program = compile(&ompi, dir.path())?;
    for (ranks, turns) in CASES {
        let mut ours = Command::new(env!("CARGO_BIN_EXE_rankwise"));
        ours.args(["run", "-n", &ranks.to_string()]).arg(env::current_exe()?).arg("--rank");
        // As in `peers/compare`. Naming its transport spares Open MPI the search for others.
        let placing = if ranks > thread::available_parallelism()?.get() {
            "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
        } else {
            "--bind-to core"
        };
        let options = format!("--allow-run-as-root -n {ranks} {placing} --mca pml ob1 --mca btl self,sm");
        let mut theirs = Command::new(ompi.join("bin/mpirun"));
        theirs.args(options.split(' ')).arg(&program);

        let times = (0..turns).map(|_| Ok((time(&mut ours)?, time(&mut theirs)?)));
        let (ours, theirs) = times.collect::<Result<(Vec<_>, Vec<_>)>>()?;
        let (ours, theirs) = (median(ours), median(theirs));
        println!("{ranks} ranks: {ours:.1} ms, Open MPI {theirs:.0} ms; {:.3} of its time", ours / theirs);
    }
    Ok(())
}

fn main() -> Result<()> {
    match env::args().nth(1).as_deref() {
        Some("--rank") => rank(),
        Some("--in-namespace") => compare(),
        _ => {
            let script = r#"ip link set lo up && exec "$0" --in-namespace"#;
            Err(Command::new("unshare")
                .args(["-n", "sh", "-c", script])
                .arg(env::current_exe()?)
                .exec()
                .into())
        }
    }
}
