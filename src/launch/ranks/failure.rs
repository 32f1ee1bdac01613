//! Why a rank's program did not start.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use crate::{sys, text::escape};

/// How many interpreters Linux follows.
const MAX_INTERPRETERS: usize = 5;

/// Why `command` did not start, and the status that a shell would give.
pub(super) fn explain(command: &Command, cause: &io::Error) -> (String, i32) {
    let dir = command.get_current_dir().unwrap_or(Path::new("."));
    if command.get_current_dir().is_some()
        && let Err(cause) = fs::metadata(dir.join("."))
    {
        return (format!("cannot enter the directory {}: {cause}; choose one with --wdir", show(dir)), 1);
    }
    let path = Path::new(command.get_program());
    let missing = cause.kind() == io::ErrorKind::NotFound;
    let why = match locate(command, dir) {
        Some(file) => interpreter_problem(file, dir).unwrap_or_else(|| sys::explain(cause).to_string()),
        None if missing && dir.join(path).is_file() => {
            format!("{}; for the file in this directory, start its name with ./", sys::explain(cause))
        }
        None => sys::explain(cause).to_string(),
    };
    (format!("cannot start `{}`: {why}", show(path)), if missing { 127 } else { 126 })
}

fn show(path: &Path) -> String {
    escape(&path.to_string_lossy())
}

/// The file that `command` runs, if there is one.
fn locate(command: &Command, dir: &Path) -> Option<PathBuf> {
    let program = command.get_program();
    if program.as_bytes().contains(&b'/') {
        return Some(dir.join(program)).filter(|file| file.is_file());
    }
    let passed = command.get_envs().find(|(name, _)| *name == "PATH").and_then(|(_, value)| value);
    let search = passed.map(Into::into).or_else(|| env::var_os("PATH"))?;
    env::split_paths(&search).map(|folder| dir.join(folder).join(program)).find(|file| file.is_file())
}

/// The system reports a fault of the interpreter as if it were the program's.
fn interpreter_problem(mut file: PathBuf, dir: &Path) -> Option<String> {
    let can_run =
        |file: &Path| fs::metadata(file).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    if !can_run(&file) {
        return None;
    }
    for _ in 0..MAX_INTERPRETERS {
        let mut head = Vec::new();
        File::open(&file).ok()?.take(64 << 10).read_to_end(&mut head).ok()?;
        let name = script_interpreter(&head).or_else(|| elf_interpreter(&head))?;
        let path = Path::new(OsStr::from_bytes(name));
        file = dir.join(path);
        if !can_run(&file) {
            let problem = if file.exists() { "cannot be run" } else { "does not exist" };
            let hint = if name.ends_with(b"\r") { "; the script has Windows line endings" } else { "" };
            return Some(format!("its interpreter `{}` {problem}{hint}", show(path)));
        }
    }
    None
}

fn script_interpreter(head: &[u8]) -> Option<&[u8]> {
    let line = head.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())
}

/// The dynamic loader of a 64-bit, little-endian program.
fn elf_interpreter(head: &[u8]) -> Option<&[u8]> {
    const PT_INTERP: usize = 3;
    let number = |bytes: &[u8], at: usize, len: usize| {
        Some(bytes.get(at..at + len)?.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    };
    head.strip_prefix(b"\x7fELF\x02\x01")?;
    let (table, count) = (head.get(number(head, 32, 8)?..)?, number(head, 56, 2)?);
    let entry = table.chunks(56).take(count).find(|entry| number(entry, 0, 4) == Some(PT_INTERP))?;
    head.get(number(entry, 8, 8)?..)?.split(|&byte| byte == 0).next()
}
