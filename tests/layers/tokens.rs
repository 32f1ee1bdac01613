//! Splits Rust source into tokens, dropping comments and character literals.

/// Words, `::`, single punctuation marks, and string literals with their quotes.
pub fn tokens(mut source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = source.chars().next() {
        let (len, is_token) = match first {
            '/' if source.starts_with("//") => (source.find('\n').unwrap_or(source.len()), false),
            '/' if source.starts_with("/*") => (block_comment_len(source), false),
            '"' => (string_len(source), true),
            '\'' => (character_len(source), false),
            ':' if source.starts_with("::") => (2, true),
            _ if is_word(source) => (raw_string_len(source).unwrap_or_else(|| word_len(source)), true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        let (token, rest) = source.split_at(len);
        if is_token {
            tokens.push(token);
        }
        source = rest;
    }
    tokens
}

pub fn is_word(token: &str) -> bool {
    word_len(token) > 0
}

fn word_len(source: &str) -> usize {
    source.find(|next: char| !next.is_alphanumeric() && next != '_').unwrap_or(source.len())
}

fn block_comment_len(source: &str) -> usize {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 {
        (at, depth) = match &source.as_bytes()[at..at + 2] {
            b"/*" => (at + 2, depth + 1),
            b"*/" => (at + 2, depth - 1),
            _ => (at + 1, depth),
        };
    }
    at
}

fn string_len(source: &str) -> usize {
    let (bytes, mut at) = (source.as_bytes(), 1);
    while bytes[at] != b'"' {
        at += if bytes[at] == b'\\' { 2 } else { 1 };
    }
    at + 1
}

fn raw_string_len(source: &str) -> Option<usize> {
    let fenced = ["r", "br", "cr"].into_iter().find_map(|prefix| source.strip_prefix(prefix))?;
    let text = fenced.trim_start_matches('#').strip_prefix('"')?;
    let end = format!("\"{}", &fenced[..fenced.len() - text.len() - 1]);
    Some(source.len() - text.len() + text.find(&end)? + end.len())
}

/// The length of a character literal, or else of a lifetime.
fn character_len(source: &str) -> usize {
    let mut rest = source[1..].chars();
    match (rest.next(), rest.next()) {
        (Some('\\'), _) => 4 + source[3..].find('\'').unwrap(),
        (Some(character), Some('\'')) => 2 + character.len_utf8(),
        _ => 1 + word_len(&source[1..]),
    }
}
