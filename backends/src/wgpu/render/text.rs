//! Completes a shader: it gets what it uses of the files in `wgsl/`, and its macros are expanded.
//!
//! WGSL has no templates and no way to ask for unrolling, so there are two macros. Each ends at the
//! `}` that is indented as it is, and its count or flag is a number or a constant of the shader.
//!
//! - `each i < COUNT {` repeats its block, with `i` a constant.
//! - `when FLAG {` keeps its lines only if the flag is not zero, and `when !FLAG {` only if it is.

use std::collections::HashMap;
use std::sync::LazyLock;

use indexmap::IndexSet;

const FILES: [&str; 7] = [
    include_str!("../wgsl/elements.wgsl"),
    include_str!("../wgsl/math.wgsl"),
    include_str!("../wgsl/doubles.wgsl"),
    include_str!("../wgsl/matmul.wgsl"),
    include_str!("../wgsl/blocks.wgsl"),
    include_str!("../wgsl/attention.wgsl"),
    include_str!("../wgsl/indexed.wgsl"),
];

/// The lines of each declaration, by its name. That of a function ends in `(`.
type Declarations<'a> = HashMap<&'a str, Vec<&'a str>>;

fn is_letter(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Each word of `line`, with any `(` that follows it.
fn names(line: &str) -> impl Iterator<Item = &str> {
    let words = line.split_inclusive(|c| !is_letter(c));
    words
        .map(|word| word.trim_end_matches(|c| !is_letter(c) && c != '('))
        .filter(|word| word.starts_with(is_letter))
}

/// A declaration starts with a line that is not indented.
fn declarations(text: &str) -> Declarations<'_> {
    let (mut all, mut name) = (Declarations::new(), "");
    for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
        if !line.is_empty() && !line.starts_with([' ', '}']) {
            let is_keyword =
                |word: &&str| !["fn", "const", "var", "struct", "alias"].contains(word);
            let mut words = names(line).skip_while(is_keyword).skip(1);
            name = words
                .find(|word| {
                    !["private", "workgroup", "storage", "read", "read_write", "immediate"]
                        .contains(word)
                })
                .expect("a declaration has a name");
        }
        all.entry(name).or_default().push(line);
    }
    all
}

/// `own` with all that its `main` needs.
pub fn complete(own: &str) -> String {
    static LIBRARY: LazyLock<Declarations> =
        LazyLock::new(|| FILES.into_iter().flat_map(declarations).collect());
    let own = declarations(own);
    let find = |name: &str| own.get_key_value(name).or_else(|| LIBRARY.get_key_value(name));
    let number = |name: &str| {
        let value = find(name).and_then(|(_, lines)| lines[0].rsplit(' ').next()).unwrap_or(name);
        value.trim_end_matches(['u', ';']).parse().expect("a macro has a number")
    };
    let (mut wanted, mut text, mut done) = (IndexSet::from(["main("]), String::new(), 0);
    while let Some(name) = wanted.get_index(done) {
        let start = text.len();
        expand(find(name).expect("it was found before").1, &number, &mut text);
        // A constructor looks like a call.
        let used = names(&text[start..]).filter_map(|word| {
            find(word).or_else(|| {
                find(word.strip_suffix('(').filter(|_| word.starts_with(char::is_uppercase))?)
            })
        });
        wanted.extend(used.map(|(name, _)| *name));
        done += 1;
    }
    if names(&text).any(|word| word == "f16") { format!("enable f16;\n{text}") } else { text }
}

fn expand(mut lines: &[&str], number: &dyn Fn(&str) -> usize, text: &mut String) {
    while let [line, rest @ ..] = lines {
        let (indent, words) = line.split_at(line.len() - line.trim_start().len());
        lines = rest;
        if !words.starts_with("each ") && !words.starts_with("when ") {
            text.extend([line, "\n"]);
            continue;
        }
        let end = rest.iter().position(|line| line.strip_prefix(indent) == Some("}"));
        let (body, after) = rest.split_at(end.expect("a macro has an end"));
        lines = &after[1..];
        match Vec::from_iter(words.split(' '))[..] {
            ["each", name, "<", count, "{"] => (0..number(count)).for_each(|at| {
                *text += &format!("{indent}{{\n{indent}  const {name} = {at}u;\n");
                expand(body, number, text);
                text.extend([indent, "}\n"]);
            }),
            ["when", flag, "{"]
                if (number(flag.trim_start_matches('!')) == 0) == flag.starts_with('!') =>
            {
                expand(body, number, text)
            }
            _ => {}
        }
    }
}
