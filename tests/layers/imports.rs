//! Resolves paths to the files that they lead to, through imports, globs and re-exports.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use crate::modules::Module;

/// What each file depends on.
pub type Graph = BTreeMap<PathBuf, BTreeSet<PathBuf>>;

/// Imports that lead further than this are going round in a loop of globs.
const MAX_HOPS: usize = 8;

#[derive(Default)]
pub struct Imports {
    /// Every file that a path passes through, in a re-export too.
    pub named: Graph,
    /// Only the files that define what is used. A re-export is no use.
    pub used: Graph,
}

impl Imports {
    pub fn of(modules: &[Module]) -> Self {
        let mut imports = Self::default();
        for (index, module) in modules.iter().enumerate() {
            let named = imports.named.entry(module.file.clone()).or_default();
            let used = imports.used.entry(module.file.clone()).or_default();
            let imported = module.imports.iter().map(|import| (&import.path, !import.is_reexport));
            for (path, is_use) in imported.chain(module.mentions.iter().map(|path| (path, true))) {
                let mut resolver = Resolver { modules, passed: Vec::new() };
                let Some(target) = resolver.path(index, path, MAX_HOPS) else { continue };
                named.extend(resolver.passed.iter().map(|&passed| modules[passed].file.clone()));
                if let (Target::Item(home), true) = (target, is_use) {
                    used.insert(modules[home].file.clone());
                }
            }
            used.remove(&module.file);
        }
        imports
    }
}

#[derive(Clone, Copy)]
enum Target {
    Module(usize),
    /// Something that this module defines.
    Item(usize),
}

struct Resolver<'a> {
    modules: &'a [Module],
    passed: Vec<usize>,
}

impl Resolver<'_> {
    /// `None` for what lies outside the crate, and for local names.
    fn path(&mut self, from: usize, path: &[String], hops: usize) -> Option<Target> {
        let mut at = from;
        for (position, segment) in path.iter().enumerate() {
            let target = match segment.as_str() {
                "crate" => Target::Module(0),
                "self" => Target::Module(at),
                "super" => Target::Module(self.modules[at].parent?),
                // An item that a macro defines is known only by the module that a path gives for it.
                name => match self.name(at, name, hops) {
                    None if position > 0 && !self.imports(at, name) => Target::Item(at),
                    found => found?,
                },
            };
            let Target::Module(next) = target else { return Some(target) };
            at = next;
            self.passed.push(at);
        }
        Some(Target::Module(at))
    }

    fn imports(&self, within: usize, name: &str) -> bool {
        self.modules[within].imports.iter().any(|import| import.name == name)
    }

    fn name(&mut self, within: usize, name: &str, hops: usize) -> Option<Target> {
        let (modules, hops) = (self.modules, hops.checked_sub(1)?);
        let module = &modules[within];
        if let Some(child) =
            modules.iter().position(|child| child.parent == Some(within) && child.name == name)
        {
            return Some(Target::Module(child));
        }
        if let Some(import) = module.imports.iter().find(|import| import.name == name) {
            return self.path(within, &import.path, hops);
        }
        if module.defined.iter().any(|defined| defined == name) {
            return Some(Target::Item(within));
        }
        let mut globs = module.imports.iter().filter(|import| import.name == "*" && import.path[0] != name);
        globs.find_map(|glob| match self.path(within, &glob.path, hops)? {
            Target::Module(source) => self.name(source, name, hops),
            Target::Item(_) => None,
        })
    }
}
