//! Reads a crate's modules: what each defines, imports and mentions. Code under `#[cfg(test)]` is left out.

use std::path::{Path, PathBuf};

use crate::tokens::{is_word, tokens};

/// The segments of a path such as `super::tree::Tree`.
pub type Segments = Vec<String>;

#[derive(Default)]
pub struct Module {
    pub name: String,
    pub file: PathBuf,
    /// An index into the crate's modules, of which the first is the root.
    pub parent: Option<usize>,
    pub defined: Vec<String>,
    pub imports: Vec<Import>,
    /// Every path outside a `use`, those of one word included.
    pub mentions: Vec<Segments>,
}

/// One leaf of a `use` tree.
pub struct Import {
    /// The name that it binds, or `*`.
    pub name: String,
    pub path: Segments,
    pub is_reexport: bool,
}

/// Gives the text of a file, if there is one.
pub type Files<'a> = &'a dyn Fn(&Path) -> Option<String>;

pub fn read(root: &Path, files: Files<'_>) -> Vec<Module> {
    let mut reader = Reader { files, modules: Vec::new() };
    reader.file(Module { file: root.into(), ..Module::default() });
    reader.modules
}

struct Reader<'a> {
    files: Files<'a>,
    modules: Vec<Module>,
}

impl Reader<'_> {
    fn file(&mut self, module: Module) {
        let source = (self.files)(&module.file).unwrap_or_else(|| panic!("{:?} is missing", module.file));
        let owns_folder = module.parent.is_none() || module.file.ends_with("mod.rs");
        let folder =
            if owns_folder { module.file.with_file_name("") } else { module.file.with_extension("") };
        self.module(module, &folder, &tokens(&source));
    }

    /// `folder` holds the files of the module's children.
    fn module(&mut self, module: Module, folder: &Path, mut rest: &[&str]) {
        let (index, file) = (self.modules.len(), module.file.clone());
        self.modules.push(module);
        let child =
            |name: &str, file| Module { name: name.into(), file, parent: Some(index), ..Module::default() };
        // What stands before the present item: its `path` attributes, and `pub`.
        let (mut paths, mut is_public) = (Vec::new(), false);
        while !rest.is_empty() {
            let module = &mut self.modules[index];
            let len = match rest {
                ["#", "[", "cfg", "(", "test", ..] | ["#", "[", "cfg", "(", "all", "(", "test", ..] => {
                    let attribute = 1 + group_len(&rest[1..]);
                    attribute + item_len(&rest[attribute..])
                }
                ["path", "=", path, "]" | ")", ..] if path.starts_with('"') => {
                    paths.push(file.with_file_name(path.trim_matches('"')));
                    3
                }
                ["pub", "(", ..] => 1 + group_len(&rest[1..]),
                ["mod", name, ";", ..] => {
                    if paths.is_empty() {
                        let flat = folder.join(format!("{name}.rs"));
                        let is_flat = (self.files)(&flat).is_some();
                        paths.push(if is_flat { flat } else { folder.join(name).join("mod.rs") });
                    }
                    for path in paths.drain(..) {
                        self.file(child(name, path));
                    }
                    3
                }
                ["mod", name, "{", ..] => {
                    let len = 2 + group_len(&rest[2..]);
                    self.module(child(name, file.clone()), &folder.join(name), &rest[3..len - 1]);
                    len
                }
                ["use", next, ..] if *next != "<" => {
                    let len = rest.iter().position(|&token| token == ";").unwrap();
                    use_tree(&rest[1..len], Vec::new(), is_public, &mut module.imports);
                    len
                }
                ["struct" | "enum" | "trait" | "type" | "fn" | "const" | "static", name, ..]
                    if is_word(name) && *name != "fn" =>
                {
                    module.defined.push(name.to_string());
                    2
                }
                [".", ".", ..] => 2,
                // A field, a method, or what follows a qualified type such as `<T as Trait>`.
                ["." | "::", name, ..] if is_word(name) => 2,
                [first, ..] if is_word(first) => {
                    let more =
                        rest[1..].chunks_exact(2).take_while(|pair| pair[0] == "::" && is_word(pair[1]));
                    let len = 1 + 2 * more.count();
                    module
                        .mentions
                        .push(rest[..len].iter().step_by(2).map(|word| word.to_string()).collect());
                    len
                }
                _ => 1,
            };
            is_public = rest[0] == "pub";
            rest = &rest[len..];
        }
    }
}

fn use_tree(tree: &[&str], mut path: Segments, is_reexport: bool, imports: &mut Vec<Import>) {
    match tree {
        [] => {}
        ["::", rest @ ..] => use_tree(rest, path, is_reexport, imports),
        ["{", branches @ .., "}"] => {
            let mut rest = branches;
            while !rest.is_empty() {
                let mut len = 0;
                while rest.get(len).is_some_and(|&token| token != ",") {
                    len += group_len(&rest[len..]);
                }
                use_tree(&rest[..len], path.clone(), is_reexport, imports);
                rest = &rest[rest.len().min(len + 1)..];
            }
        }
        [last] | [last, "as", _] => {
            if !["self", "*"].contains(last) {
                path.push(last.to_string());
            }
            let name =
                if tree == ["self"] { path[path.len() - 1].clone() } else { tree[tree.len() - 1].into() };
            imports.push(Import { name, path, is_reexport });
        }
        [first, rest @ ..] => {
            if *first != "$" {
                path.push(first.to_string());
            }
            use_tree(rest, path, is_reexport, imports);
        }
    }
}

/// The tokens from an opening bracket to its partner; 1 for any other token.
fn group_len(tokens: &[&str]) -> usize {
    let mut depth = 0;
    let last = tokens.iter().position(|&token| {
        depth += i32::from(matches!(token, "(" | "[" | "{")) - i32::from(matches!(token, ")" | "]" | "}"));
        depth <= 0
    });
    last.expect("brackets match") + 1
}

/// The tokens of the item, statement or field that comes first.
fn item_len(tokens: &[&str]) -> usize {
    let (mut len, mut is_field) = (0, true);
    while let Some(&token) = tokens.get(len).filter(|&&token| !matches!(token, ")" | "]" | "}")) {
        len += group_len(&tokens[len..]);
        is_field &= !matches!(token, "fn" | "impl" | "struct" | "enum" | "type" | "const" | "static" | "let");
        if matches!(token, ";" | "{") || token == "," && is_field {
            break;
        }
    }
    len
}
