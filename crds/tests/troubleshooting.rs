//! Holds `docs/troubleshooting.md` to the reasons that the programs can give.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

/// What a source file that gives reasons contains.
const MARKS: &str = r"Finding::new\(|[^A-Za-z]Problem \{|[^a-z_]problem\(|fn reason\(";

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// The string literals in those files that are one word in upper camel case.
fn reasons_in_the_code() -> BTreeSet<String> {
    let mut grep = Command::new("grep");
    grep.args(["-rlE", "--include=*.rs", "--exclude-dir=tests", MARKS, "operator", "sidecar"]);
    let files = String::from_utf8(grep.current_dir(root()).output().unwrap().stdout).unwrap();
    let is_reason = |word: &&str| {
        word.starts_with(char::is_uppercase)
            && word.ends_with(char::is_lowercase)
            && word.chars().all(char::is_alphabetic)
    };
    let mut reasons = BTreeSet::new();
    for file in files.lines() {
        let source = std::fs::read_to_string(root().join(file)).unwrap();
        let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        reasons.extend(source.split('"').filter(is_reason).map(String::from));
    }
    // This one is the API server's.
    reasons.remove("NamespaceTerminating");
    reasons
}

#[test]
fn the_page_has_a_row_for_every_reason_and_no_other() {
    let page = std::fs::read_to_string(root().join("docs/troubleshooting.md")).unwrap();
    let rows = page.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split_once('`')?.0));
    let documented: BTreeSet<_> = rows.filter(|it| !it.contains(' ')).map(String::from).collect();
    let given = reasons_in_the_code();
    assert_eq!(&given - &documented, BTreeSet::new(), "these need a row");
    assert_eq!(&documented - &given, BTreeSet::new(), "nothing gives these");
}
