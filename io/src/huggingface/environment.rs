//! The environment variables of Hugging Face's Python client, read as it reads them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use crate::refuse;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(value: &str) -> bool {
    ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())
}

pub fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| is_true(&value))
}

/// With `~` and `$NAME` expanded, since not everything that sets a variable is a shell.
fn path(name: &str) -> Option<PathBuf> {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let value = variable(name)?;
    Some(shellexpand::full_with_context_no_errors(&value, home, variable).into_owned().into())
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub fn cache() -> io::Result<PathBuf> {
    let chosen = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    let cache = chosen.or_else(|| Some(home()?.join("hub")));
    cache.ok_or_else(|| io::Error::other("there is no folder to keep it in; set HF_HOME"))
}

/// The variable that forbids requests, if one does.
pub fn offline() -> Option<&'static str> {
    let mut names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter();
    names.find(|name| variable(name).is_some()).filter(|name| is_set(name))
}

pub fn endpoint() -> String {
    variable("HF_ENDPOINT")
        .as_deref()
        .unwrap_or("https://huggingface.co")
        .trim_end_matches('/')
        .into()
}

pub fn timeout(name: &str, default_seconds: u32) -> Duration {
    let seconds = variable(name).and_then(|text| text.trim().parse().ok());
    Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(default_seconds).into())
}

pub fn token() -> io::Result<Option<String>> {
    if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let clean = |token: String| {
        Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty())
    };
    let given = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
        .into_iter()
        .find_map(|name| Some((name.to_owned(), clean(variable(name)?)?)));
    let saved = || {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        Some((file.display().to_string(), clean(fs::read_to_string(file).ok()?)?))
    };
    match given.or_else(saved) {
        Some((source, token)) if !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            refuse(format!("{source} does not hold a Hugging Face token"))
        }
        found => Ok(found.map(|(_, token)| token)),
    }
}
