//! The launcher's paths, as other hosts may know them.
//!
//! A symbolic link here is often a folder there, as when one host serves `/home` from `/export/home`.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// The working directory as the user's shell has it, and then with its links resolved.
pub(super) fn paths() -> Vec<PathBuf> {
    let typed = env::var_os("PWD").map(PathBuf::from);
    let typed = typed.filter(|path| path.is_absolute() && is_same_file(path, Path::new(".")));
    let mut paths = Vec::from_iter(typed.into_iter().chain(env::current_dir().ok()));
    paths.dedup();
    paths
}

/// The same two paths of this program.
pub(super) fn program_paths() -> Vec<PathBuf> {
    let Ok(resolved) = env::current_exe() else { return Vec::new() };
    let name = PathBuf::from(env::args_os().next().unwrap_or_default());
    let folders = match name.components().count() {
        1 => Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default())),
        _ => paths(),
    };
    let mut typed = folders.iter().map(|folder| folder.join(&name));
    let typed = typed.find(|path| path.is_absolute() && is_same_file(path, &resolved));
    let mut paths = Vec::from_iter(typed.into_iter().chain([resolved]));
    paths.dedup();
    paths
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some() && identity(one) == identity(other)
}
