//! Names of things on Hugging Face: `[hf:]OWNER/REPO[@REVISION][/PATH]`.

use std::io;
use std::path::Path;

use percent_encoding::percent_decode_str;

use crate::refuse;

/// A repository at a revision, or something in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    /// `OWNER/REPO`, or `REPO` alone for the oldest models.
    pub repository: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    /// A file or a folder in the repository, or nothing.
    pub path: String,
    /// Whether it was written without `hf:`.
    pub may_be_path: bool,
}

impl Name {
    /// What `model` names on Hugging Face, or nothing if it is a path on this machine. Without
    /// `hf:` it is a path if it starts with something that exists, so a misspelt file stays one.
    pub fn of(model: &Path) -> io::Result<Option<Self>> {
        let Some(text) = model.to_str() else { return Ok(None) };
        if let Some(name) = text.strip_prefix("hf://").or(text.strip_prefix("hf:")) {
            return Self::parse(name).map(Some).map_or_else(
                || {
                    refuse(
                        "write hf:OWNER/REPO or hf:OWNER/REPO/FILE, with any @REVISION after REPO",
                    )
                },
                Ok,
            );
        }
        let is_local = |name: &Self| {
            let first = Path::new(text.split('/').next().unwrap_or(text));
            // A folder may bear an owner's name and hold only some of the owner's models.
            let start = if name.path.is_empty() { model } else { first };
            let suffix = Path::new(&name.repository).extension().unwrap_or_default();
            start.symlink_metadata().is_ok()
                || ["onnx", "json", "safetensors", "gguf"]
                    .iter()
                    .any(|file| suffix.eq_ignore_ascii_case(file))
        };
        Ok(Self::parse(text)
            .filter(|name| !is_local(name))
            .map(|name| Self { may_be_path: true, ..name }))
    }

    fn parse(text: &str) -> Option<Self> {
        let mut parts: Vec<_> = text.trim_end_matches('/').split('/').collect();
        let mut rest = parts.split_off(parts.len().min(2));
        let head = parts.join("/");
        let (repository, revision) = head.split_once('@').unwrap_or((&head, "main"));
        let mut revision = percent_decode_str(revision).decode_utf8().ok()?.into_owned();
        // As in the Python client, these need no escaped slashes.
        if revision == "refs" && matches!(rest[..], ["pr" | "convert", _, ..]) {
            revision = format!("refs/{}", Vec::from_iter(rest.drain(..2)).join("/"));
        }
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
                // The cache writes a slash as two dashes.
                && !word.contains("--")
        };
        let path = rest.join("/");
        (repository.split('/').all(is_word)
            && descends(&revision)
            && (path.is_empty() || descends(&path)))
        .then(|| Self { repository: repository.into(), revision, path, may_be_path: false })
    }

    pub(super) fn is_commit(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|byte| byte.is_ascii_hexdigit())
    }
}

/// Whether `path` leads to something below the folder that it starts in.
pub fn descends(path: &str) -> bool {
    let is_odd = |c: char| c.is_control() || c == '\\' || cfg!(windows) && c == ':';
    path.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(is_odd))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_told_from_paths_and_taken_apart() {
        let parts = |text: &str| {
            let name = Name::of(Path::new(text)).unwrap();
            name.map(|name| [name.repository, name.revision, name.path].join(" | "))
        };
        for (text, expected) in [
            ("gpt2", "gpt2 | main | "),
            ("a/b-1.5/", "a/b-1.5 | main | "),
            ("hf:src/b/onnx/my model.onnx", "src/b | main | onnx/my model.onnx"),
            ("hf://a/b@v1/m.onnx", "a/b | v1 | m.onnx"),
            ("a/b@refs/pr/7/m.onnx", "a/b | refs/pr/7 | m.onnx"),
            ("a/b@new%2Fbranch", "a/b | new/branch | "),
        ] {
            assert_eq!(parts(text).as_deref(), Some(expected));
        }
        for path in ["src", "src/b/m.onnx", "m.onnx", "a/m.onnx", "./a/b", "/a/b", "../a/b", ""] {
            assert_eq!(parts(path), None, "{path}");
        }
        for wrong in ["hf:", "hf:a/../m", "hf:a/b/../m", "hf:a/b@..%2F..", "hf:a/b@", "hf:a--b"] {
            assert!(Name::of(Path::new(wrong)).is_err(), "{wrong}");
        }
    }
}
