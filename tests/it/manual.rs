//! The manual and `--help` against the product. The manual's Rust runs as doc tests, and
//! `scripts/check_manual.py` runs its commands and its Python.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hetr::Transformer;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn pages() -> Vec<(PathBuf, String)> {
    let folders = ["docs", "docs/reference"].map(|name| fs::read_dir(root().join(name)).unwrap());
    let files = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|suffix| suffix == "md"));
    let top = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(|name| root().join(name));
    let read = |path| (PathBuf::clone(&path), fs::read_to_string(path).unwrap());
    files.chain(top).map(read).collect()
}

/// The blocks of code in `language`; or with `None`, the prose between them.
fn blocks<'a>(page: &'a str, language: Option<&'static str>) -> impl Iterator<Item = &'a str> {
    let parts = page.split("```").skip(language.iter().len()).step_by(2);
    parts.filter_map(move |part| part.strip_prefix(language.unwrap_or_default()))
}

fn help(command: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_hetr")).args(command).arg("--help").output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

fn all_help() -> String {
    let first = help(&[]);
    let listed = first.lines().skip_while(|&line| line != "Commands:").skip(1);
    let commands = listed.map_while(|line| line.split_whitespace().next());
    let each = commands.filter(|&command| command != "help");
    let each = each.map(|command| format!("\n==== hetr {command}\n{}", help(&[command])));
    first.clone() + &each.collect::<String>()
}

/// A later release may add to this, and takes nothing away.
#[test]
fn help_is_as_released() {
    insta::assert_snapshot!("help", all_help());
}

#[test]
fn commands_in_the_manual_and_in_help_have_only_flags_that_exist() {
    let (pages, helps) = (pages(), all_help());
    let manual = pages.iter().flat_map(|(_, page)| blocks(page, Some("sh")));
    let examples = helps.split("====").filter_map(|help| Some(help.split_once("\nExample")?.1));
    let text = manual.chain(examples).collect::<String>().replace("\\\n", " ");
    let mut checked = 0;
    // What follows `--` is another program's line.
    for line in text.lines().flat_map(|line| line.split(" -- ")) {
        let words = line.split_whitespace().take_while(|&word| word != "#");
        let mut words = words.skip_while(|&word| word != "hetr").skip(1);
        let Some(command) = words.next().filter(|word| word.starts_with(char::is_lowercase)) else {
            continue;
        };
        let help = help(&[command]);
        let (flags, _) = help.split_once("Example").unwrap_or((&help, ""));
        assert!(flags.contains("Usage: "), "no such command: {line}");
        for flag in words.filter(|word| word.starts_with('-')) {
            assert!(flags.split([' ', ',', '\n']).any(|word| word == flag), "{flag} in: {line}");
            checked += 1;
        }
    }
    assert!(checked > 50, "{checked}");
}

#[test]
fn placement_and_cluster_files_in_the_manual_open() {
    let (pages, file, mut checked) = (pages(), tempfile::NamedTempFile::new().unwrap(), 0);
    for text in pages.iter().flat_map(|(_, page)| blocks(page, Some("toml"))) {
        fs::write(&file, text).unwrap();
        let builder = match text {
            _ if text.contains("[dependencies]") => continue,
            _ if text.contains("[[hosts]]") => Transformer::builder().cluster(file.path()),
            _ => Transformer::builder().placement(file.path()),
        };
        builder.build().unwrap();
        checked += 1;
    }
    assert!(checked >= 3, "{checked}");
}

#[test]
fn every_page_is_in_the_readme_and_its_rust_is_run() {
    let (readme, tested) = (include_str!("../../README.md"), include_str!("../../src/lib.rs"));
    for (path, page) in pages() {
        let name = path.strip_prefix(root()).unwrap().to_str().unwrap();
        assert!(name == "README.md" || readme.contains(&format!("]({name})")), "{name}");
        for code in blocks(&page, Some("rust")) {
            assert!(code.starts_with('\n') && tested.contains(&format!("../{name}")), "{name}");
        }
    }
}

/// What GitHub calls the headings of a page.
fn anchors(page: &str) -> HashSet<String> {
    let headings = blocks(page, None).flat_map(str::lines).filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    headings.map(anchor).collect()
}

#[test]
fn links_lead_somewhere() {
    for (path, page) in pages() {
        let links = blocks(&page, None).flat_map(|prose| prose.split("](").skip(1));
        for link in links.map(|rest| rest.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_anchor = || anchors(&fs::read_to_string(&target).unwrap()).contains(anchor);
            let leads = target.exists() && (anchor.is_empty() || has_anchor());
            assert!(leads || link.starts_with("https://"), "{link} in {}", path.display());
        }
    }
}
