//! Each folder of `src` uses only those below it, and no files import each other in a circle.

mod imports;
mod modules;
mod tokens;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use imports::{Graph, Imports};

/// From top to bottom. Folders of one layer may use each other, but not in a circle.
const LAYERS: &[&[&str]] = &[
    &["bin", "fuzz"],
    &["testing"],
    &["world", "service", "federated", "inspect"],
    &["launch"],
    &["engine"],
    &["client"],
    &["coordinator"],
    &["store", "bootstrap", "telemetry"],
    &["job"],
    &["schedule"],
    &["transport", "net"],
    &["reduce", "sys", "config", "error", "ordered", "signature", "text"],
];

/// Pairs that the layers would allow: a plan knows nothing of how its bytes travel.
const FORBIDDEN: [(&str, &str); 2] = [("schedule", "transport"), ("schedule", "net")];

/// The folder of `src` that holds `file`, or its name if it has none. The crate's root is in no layer.
fn folder(file: &Path) -> Option<&str> {
    Path::new(file.iter().next()?).file_stem()?.to_str().filter(|&name| name != "lib")
}

fn layer_violations(imports: &Imports) -> BTreeSet<String> {
    let layer = |folder| LAYERS.iter().position(|layer| layer.contains(&folder));
    let mut violations = BTreeSet::new();
    for (file, targets) in &imports.named {
        let Some(from) = folder(file) else { continue };
        if layer(from).is_none() {
            violations.insert(format!("{from} is in no layer"));
        }
        for to in targets.iter().filter_map(|target| folder(target)) {
            if layer(to).is_some_and(|to| Some(to) < layer(from)) || FORBIDDEN.contains(&(from, to)) {
                violations.insert(format!("{} imports {to}", file.display()));
            }
        }
    }
    violations
}

/// The circles among files, and then among folders.
fn circles(imports: &Imports) -> BTreeSet<String> {
    let (mut files, mut folders) = (Graph::new(), Graph::new());
    for (file, targets) in &imports.used {
        for target in targets {
            match (folder(file), folder(target)) {
                (Some(from), Some(to)) if from != to => {
                    folders.entry(from.into()).or_default().insert(to.into())
                }
                _ => files.entry(file.clone()).or_default().insert(target.clone()),
            };
        }
    }
    let each = [files, folders].into_iter();
    each.flat_map(|graph| Vec::from_iter(graph.keys().filter_map(|start| shortest_circle(&graph, start))))
        .collect()
}

/// Written from its first member in alphabetical order, so that a circle has one spelling.
fn shortest_circle(graph: &Graph, start: &PathBuf) -> Option<String> {
    let mut seen = BTreeSet::new();
    let mut routes = std::collections::VecDeque::from([vec![start]]);
    while let Some(mut route) = routes.pop_front() {
        for next in graph.get(route[route.len() - 1]).into_iter().flatten() {
            if next == start {
                let first = (0..route.len()).min_by_key(|&at| route[at])?;
                route.rotate_left(first);
                route.push(route[0]);
                return Some(Vec::from_iter(route.iter().map(|file| file.to_string_lossy())).join(" -> "));
            }
            if seen.insert(next) {
                routes.push_back([&route[..], &[next]].concat());
            }
        }
    }
    None
}

/// The crate whose `root` is that file of `src`.
fn real(root: &str) -> Imports {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let imports = Imports::of(&modules::read(root.as_ref(), &|file| fs::read_to_string(src.join(file)).ok()));
    assert!(imports.used.values().any(|targets| !targets.is_empty()), "no import was found in {root}");
    imports
}

#[test]
fn no_folder_imports_one_above_it() {
    let violations = layer_violations(&real("lib.rs"));
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn no_files_of_the_library_import_each_other_in_a_circle() {
    let circles = circles(&real("lib.rs"));
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn no_files_of_the_binary_import_each_other_in_a_circle() {
    let circles = circles(&real("bin/rankwise/main.rs"));
    assert!(circles.is_empty(), "{circles:#?}");
}

/// A sound crate, with `addition` at the end of the file `changed`.
fn sample(changed: &str, addition: &str) -> Imports {
    let files = [
        ("lib.rs", "mod world; mod schedule; mod net; mod transport; pub use world::{World, blocking};"),
        ("world.rs", "pub struct World(crate::net::Socket); pub mod blocking { pub struct World; }"),
        ("schedule.rs", "pub struct Plan;"),
        ("transport.rs", "pub struct Link(crate::net::Socket);"),
        ("net/mod.rs", "mod codec; mod retry; mod socket; pub use self::{codec::*, socket::Socket};"),
        ("net/codec.rs", "pub struct Codec(super::retry::Retry);"),
        ("net/retry.rs", "pub struct Retry;"),
        ("net/socket.rs", "use super::Codec; pub struct Socket(Codec);"),
        ("net/unix.rs", "use crate::World;"),
        ("extra.rs", ""),
    ];
    let text = |file: &Path| {
        let (name, text) = files.iter().find(|(name, _)| Path::new(name) == file)?;
        Some(format!("{text}\n{}", if *name == changed { addition } else { "" }))
    };
    Imports::of(&modules::read("lib.rs".as_ref(), &text))
}

#[test]
fn an_upward_import_is_caught_however_it_is_written() {
    for import in [
        "use crate::world::World;",
        "use crate::{net::{self, Socket}, world::{blocking::{World as Blocking}}};",
        "use super::super::world;",
        "use crate::world::*;",
        "use crate::*; fn f(_: World) {}",
        "use crate::World;",
        "pub(crate) use crate::blocking::World;",
        "fn f() { let _ = ('\"', r#\"\\\"#, 0..crate::world::World::size::<u8>()); }",
        "mod inner { fn f<'a>(_: &'a super::super::super::World) {} }",
        "macro_rules! m { () => { $crate::World } }",
        "struct S { #[cfg(test)] a: u8, b: crate::World }",
        "#[cfg(test)] mod tests {} use crate::World;",
    ] {
        let violations = layer_violations(&sample("net/retry.rs", import));
        assert_eq!(Vec::from_iter(violations), ["net/retry.rs imports world"], "{import}");
    }
    for (file, addition, violation) in [
        ("schedule.rs", "use crate::net::Socket;", "schedule.rs imports net"),
        ("net/mod.rs", "#[cfg_attr(unix, path = \"unix.rs\")] mod os;", "net/unix.rs imports world"),
        ("lib.rs", "mod extra;", "extra is in no layer"),
    ] {
        assert_eq!(Vec::from_iter(layer_violations(&sample(file, addition))), [violation]);
    }
}

#[test]
fn a_circle_is_caught_through_reexports() {
    for (file, addition, circle) in [
        ("net/retry.rs", "use super::codec::Codec;", "net/codec.rs -> net/retry.rs -> net/codec.rs"),
        (
            "net/retry.rs",
            "fn f(_: crate::net::Socket) {}",
            "net/codec.rs -> net/retry.rs -> net/socket.rs -> net/codec.rs",
        ),
        ("net/retry.rs", "use crate::transport::Link;", "net -> transport -> net"),
    ] {
        assert_eq!(Vec::from_iter(circles(&sample(file, addition))), [circle]);
    }
}

#[test]
fn comments_strings_and_tests_import_nothing() {
    for addition in [
        "",
        "/// See [`crate::World`].\n/* /* */ crate::World */ const S: &str = \"\\\" crate::World\";",
        "#[cfg(test)] mod tests { use crate::{World, net::Socket}; }",
        "#[cfg(test)] #[allow(unused)] pub fn f<A, B>(_: crate::World) { super::Socket::new(); }",
        "#[cfg(test)] mod missing;",
    ] {
        let imports = sample("net/retry.rs", addition);
        assert_eq!((layer_violations(&imports), circles(&imports)), Default::default(), "{addition}");
    }
}
