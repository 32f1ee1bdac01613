//! The crate as users receive it: packaged, installed, and depended on.

mod command;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use command::succeed;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// Where builds go. It outlives the test, so that dependencies are compiled once.
fn build_dir() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("packaging")
}

fn cargo(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args(arguments).current_dir(CHECKOUT).env("CARGO_TARGET_DIR", build_dir());
    command.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
    command
}

/// Commits the files of the checkout, as they are now, to a new repository, and returns its URL.
fn repository() -> String {
    // Cargo keeps a clone of each URL that it has seen, so this one is always the same.
    let repository = build_dir().join("repository.git");
    if repository.exists() {
        fs::remove_dir_all(&repository).unwrap();
    }
    succeed(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository));
    for arguments in [&["add", "--all"][..], &["commit", "--quiet", "--no-gpg-sign", "--message=Snapshot"]] {
        let mut git = Command::new("git");
        git.current_dir(CHECKOUT).env("GIT_DIR", &repository).env("GIT_WORK_TREE", CHECKOUT);
        succeed(git.args(["-c", "user.name=test", "-c", "user.email=test@example.invalid"]).args(arguments));
    }
    format!("file://{}", repository.display())
}

/// Builds, in `dir`, a new crate that depends on the library at `package`, and returns its program.
fn dependent_program(dir: &Path, package: &Path) -> PathBuf {
    let manifest = format!(
        r#"
        [package]
        name = "newcomer"
        edition = "2024"
        [dependencies]
        rankwise = {{ path = {package:?}, default-features = false }}
        [workspace]
        "#
    );
    let main = r#"
        fn main() -> rankwise::Result<()> {
            let mut world = rankwise::blocking::World::init()?;
            let product = world.allreduce_one(world.rank() + 2, rankwise::Op::Prod)?;
            println!("rank {} has {product}", world.rank());
            world.close()
        }
    "#;
    fs::create_dir_all(dir.join("src")).unwrap();
    fs::write(dir.join("Cargo.toml"), manifest).unwrap();
    fs::write(dir.join("src/main.rs"), main).unwrap();
    fs::copy(package.join("Cargo.lock"), dir.join("Cargo.lock")).unwrap();
    succeed(cargo(&["build", "--quiet"]).current_dir(dir));
    build_dir().join("debug/newcomer")
}

#[test]
#[ignore = "full tier: needs git, the crate registry and several builds"]
fn a_crate_built_on_the_package_runs_under_each_installed_launcher() {
    let outside = tempfile::tempdir().unwrap();
    succeed(&mut cargo(&["package", "--quiet", "--locked", "--allow-dirty", "--no-verify"]));
    // Building the launcher and a program from the unpacked crate is the verification.
    let name = concat!("rankwise-", env!("CARGO_PKG_VERSION"));
    let archive = build_dir().join(format!("package/{name}.crate"));
    succeed(Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(outside.path()));
    let package = outside.path().join(name);
    let program = dependent_program(&outside.path().join("newcomer"), &package);

    let url = repository();
    for (name, source) in
        [("path", &["--path", package.to_str().unwrap()][..]), ("git", &["--git", &url, "rankwise"])]
    {
        let root = outside.path().join(name);
        succeed(cargo(&["install", "--quiet", "--locked", "--debug"]).args(source).arg("--root").arg(&root));

        let mut launcher = Command::new(root.join("bin/rankwise"));
        let output = succeed(launcher.current_dir(outside.path()).args(["run", "-n", "3"]).arg(&program));
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, ["rank 0 has 24", "rank 1 has 24", "rank 2 has 24"], "installed from {name}");
    }
}
