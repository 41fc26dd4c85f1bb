//! Holds `comm_api::parallel` to the public API, so that a user could have written it.

use std::fs;
use std::path::{Path, PathBuf};

// Here its `crate::` paths reach only what `comm_api` exports.
use comm_api::*;

#[allow(dead_code, unused_imports, clippy::wrong_self_convention)]
#[path = "../../comm-api/src/parallel/mod.rs"]
mod parallel;

/// Each file under `path`, with its text.
fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![(path.into(), fs::read_to_string(path).unwrap())],
    }
}

/// The compiler allows both of these, though no program may rely on either.
#[test]
fn parallel_uses_no_internal_crate_and_no_hidden_function() {
    let under = |folder| sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder));
    let mut internal = [
        "comm_control",
        "comm_core",
        "comm_engine",
        "comm_local",
        "comm_mpi",
        "comm_nccl",
        "comm_ucx",
    ]
    .map(String::from)
    .to_vec();
    for (_, text) in [under("comm-core/src"), under("comm-api/src")].concat() {
        for item in text.split("#[doc(hidden)]").skip(1) {
            let head = item.split(['{', ';']).next().unwrap();
            let name = head.split_once("fn ").and_then(|(_, rest)| rest.split(['(', '<']).next());
            internal
                .extend(name.iter().flat_map(|name| [format!(".{name}("), format!("::{name}")]));
        }
    }
    assert!(internal.contains(&".handle(".into()) && internal.contains(&"::invalid".into()));
    for (file, text) in under("comm-api/src/parallel") {
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        for line in code.filter(|line| !line.starts_with("use super::")) {
            let used = internal.iter().find(|name| line.contains(*name));
            assert_eq!(used, None, "{}: {line}", file.display());
        }
    }
}
