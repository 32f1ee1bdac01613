//! Host lists and hostfiles, through `--dry-run`.

use crate::harness::*;

fn dry_run(hostfile: impl AsRef<[u8]>, options: &str) -> Ended {
    let sandbox = Sandbox::new();
    sandbox.write("hosts", hostfile);
    let ended = sandbox.start(&mut sandbox.run(&format!("--dry-run {options} touch started"))).wait();
    assert!(!sandbox.path("started").exists());
    ended
}

#[test]
fn every_dialect_and_encoding_gives_the_same_map() {
    let utf16 =
        |unit: fn(u16) -> [u8; 2]| Vec::from_iter("\u{feff}a:2\r\nb\r\n".encode_utf16().flat_map(unit));
    let files: [&[u8]; 13] = [
        b"a slots=2\nb slots=1\n",
        b"a:2\nb",
        b"a cpu=2 cpu-max=4\nb port=2200 slots=1\n",
        b"a count=2 username=me slots_max=2\nb user-name=me\n",
        b"// hosts\na /* two\n # */\na // not /* this\nb\n",
        b"a:2\nc\nb\n^C\n",
        b"me@a slots=2 max_slots=8\nb user=me\n",
        b"a\nb\nA\n",
        b"# caf\xe9\n\n\ta\tSLOTS = 2 # two\n  \nb  \n",
        b"\xef\xbb\xbfa:2\r\nb\r\n",
        b"a max_slots=2\rb\r",
        &utf16(u16::to_le_bytes),
        &utf16(u16::to_be_bytes),
    ];
    for file in files {
        assert_eq!(dry_run(file, "--hostfile hosts").out, "0 a\n1 a\n2 b\n", "{}", file.escape_ascii());
    }
    assert_eq!(dry_run("[::1]:2\n2001:db8::2\n", "-f hosts").out, "0 ::1\n1 ::1\n2 2001:db8::2\n");
}

#[test]
fn ranks_fill_a_host_before_the_next() {
    assert_eq!(dry_run("", "-n 3 --hosts a:2,b:4,c").out, "0 a\n1 a\n2 b\n");
    assert_eq!(dry_run("", "-ppn 2 -H a,b:1").out, "0 a\n1 a\n2 b\n");
    assert_eq!(dry_run("", "-H localhost,a,127.0.0.1").out, "0 localhost\n1 a\n2 127.0.0.1\n");
    let nodes = "--nnodes 2 --node-rank 1 --addr head:1";
    assert_eq!(dry_run("", &format!("-n 3 {nodes}")).out, "0 node-0\n1 node-0\n2 node-1\n");
}

#[test]
fn other_launchers_counts_per_host_override_the_hostfile() {
    let file = "a slots=4\nb\nb\n";
    for flag in ["--npernode 1", "-npernode 1", "--nproc-per-node 1", "--nproc_per_node=1"] {
        let ended = dry_run(file, &format!("-f hosts {flag}"));
        assert_eq!((&*ended.out, &*ended.err), ("0 a\n1 b\n", ""), "{flag}");
    }
    assert_eq!(dry_run("", "-H a:1,b:1 -n 3 --npernode 2").out, "0 a\n1 a\n2 b\n");
    assert_eq!(dry_run("", "--nnodes=1 --nproc_per_node 2").lines().len(), 2);
    dry_run(file, "-f hosts -n 3 --npernode 1").expect(2, &["--npernode gives 2 slots"]);
    dry_run("a max_slots=2", "-f hosts --npernode 3").expect(2, &["max_slots is 2"]);

    let ended = dry_run(file, "-f hosts --ppn 1");
    assert_eq!(ended.lines().len(), 6);
    ended.expect(0, &["warning", "a has 4 slots", "--npernode 1"]);
    assert_eq!(dry_run("a:2\nb", "-f hosts --ppn 2").err, "");
}

#[test]
fn what_looks_like_a_port_and_what_is_ignored_get_one_warning() {
    for (file, said) in [
        ("10.0.0.5:1088\n10.0.0.6:1088", "hosts, line 1: `:1088` after a host means 1088 slots"),
        ("a:2\n[fd00::1]:22", "write port=22"),
        ("a:2 binding=rr\nb binding=rr", "see --bind-to"),
    ] {
        let ended = dry_run(file, "-n 2 -f hosts");
        ended.expect(0, &["warning", said]);
        assert_eq!(ended.err.lines().count(), 1);
    }
    assert_eq!(dry_run("a slots=1088\nb:128", "-n 2 -f hosts").err, "");
}

#[test]
fn a_bad_hostfile_is_named_with_its_line_and_cause() {
    for (file, said) in [
        ("a\n\nb slots=two\n", "hosts, line 3: `two` is not a number of slots"),
        ("a:0", "line 1: `0` is not"),
        ("# nothing\n", "hosts: it names no host"),
        ("", "hosts: it names no host"),
        ("a:2\n", "3 ranks do not fit: hosts gives 2 slots"),
        ("a 4", "line 1: `4` is not slots=N"),
        ("a:2 slots=3", "set already"),
        ("a slots=4 max_slots=2", "max_slots is 2"),
        ("me@a\nyou@a", "line 2: a is named with two different users"),
        ("-oProxyCommand=x", "is not a host name"),
        ("-l@a", "is not a user name"),
        ("a port=1\na port=2", "line 2: a is named with two different ports"),
        ("/*\n*/ a port=70000", "line 2: `70000` is not a port"),
        ("a:2222 slots=4", "write port=2222"),
        ("a\n/* b", "has no end"),
        ("fe80::1%eth0", "a zone is not supported"),
        ("[fe80::1%eth0]:2", "a zone is not supported"),
        ("a;b", "is not a host name"),
        ("a\x1b[2J", "a\\u{1b}[2J"),
    ] {
        dry_run(file, "-n 3 --hostfile hosts").expect(2, &[said]);
    }
    dry_run("", "--hostfile absent").expect(2, &["hostfile absent"]);
    dry_run("", "--hostfile /dev/zero").expect(2, &["at most 16 MiB"]);
    dry_run("", "--hosts=a,-b").expect(2, &["`-b` is not a host name"]);
}
