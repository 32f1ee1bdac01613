//! Hostfiles and host lists. Nothing is started or looked up.

#![no_main]

use rankwise::launch::{Job, Program};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    for job in [Job::new().hostfile(file.path()), Job::new().hosts(String::from_utf8_lossy(bytes))] {
        match job.program(Program::new("true").ranks(4)).placement() {
            // Neither ssh nor a shell may take a name for anything else.
            Ok(hosts) => assert!(hosts.iter().all(|host| {
                !host.starts_with('-')
                    && host.chars().all(|c| c.is_ascii_alphanumeric() || "._-:".contains(c))
            })),
            Err(error) => rankwise::fuzz::assert_harmless(&error.to_string()),
        }
    }
});
