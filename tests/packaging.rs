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

/// The README's code blocks in `language`.
fn readme_blocks(language: &str) -> Vec<&'static str> {
    let blocks = include_str!("../README.md").split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Makes the README's first program a crate `name` in `dir`, beside the library at `package`, and returns its folder.
fn readme_crate(dir: &Path, name: &str, package: &Path, manifest: &str) -> PathBuf {
    std::os::unix::fs::symlink(package, dir.join("rankwise")).unwrap();
    let root = dir.join(name);
    fs::create_dir_all(root.join("src")).unwrap();
    let head = format!("[package]\nname = \"{name}\"\nedition = \"2024\"\n[workspace]\n");
    fs::write(root.join("Cargo.toml"), head + manifest).unwrap();
    fs::write(root.join("src/main.rs"), readme_blocks("rust")[0]).unwrap();
    fs::copy(package.join("Cargo.lock"), root.join("Cargo.lock")).unwrap();
    root
}

fn assert_runs_on_four_ranks(launcher: &Path, name: &str) {
    let program = build_dir().join("debug").join(name);
    let output = succeed(Command::new(launcher).args(["run", "-n", "4"]).arg(program));
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, [0, 1, 2, 3].map(|rank| format!("rank {rank} of 4 has the mean 1.5")), "{launcher:?}");
}

#[test]
#[cfg(feature = "cli")]
#[ignore = "second tier: builds the library again"]
fn the_readme_s_program_runs_in_a_crate_that_depends_on_rankwise_alone() {
    let outside = tempfile::tempdir().unwrap();
    let root = readme_crate(outside.path(), "first", Path::new(CHECKOUT), readme_blocks("toml")[0]);
    succeed(cargo(&["build", "--quiet", "--offline"]).current_dir(root));
    assert_runs_on_four_ranks(Path::new(env!("CARGO_BIN_EXE_rankwise")), "first");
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
    // With the README's profile lines too.
    let root = readme_crate(outside.path(), "newcomer", &package, &readme_blocks("toml")[..2].concat());
    succeed(cargo(&["build", "--quiet"]).current_dir(root));

    let url = repository();
    for (name, source) in
        [("path", &["--path", package.to_str().unwrap()][..]), ("git", &["--git", &url, "rankwise"])]
    {
        let root = outside.path().join(name);
        succeed(cargo(&["install", "--quiet", "--locked", "--debug"]).args(source).arg("--root").arg(&root));
        assert_runs_on_four_ranks(&root.join("bin/rankwise"), "newcomer");
    }
}
