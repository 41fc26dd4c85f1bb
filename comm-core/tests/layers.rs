//! Holds the crate to the table in its `lib.rs`: a layer imports only from the layers below it.

use std::fs;
use std::path::{Path, PathBuf};

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

#[test]
fn layers_import_only_downward() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let map = fs::read_to_string(source.join("lib.rs")).unwrap();
    let rows = map.lines().filter_map(|line| line.strip_prefix("//! | ")?.split('`').nth(1));
    let layers: Vec<&str> = rows.collect();
    assert_eq!(layers.len() + 1, fs::read_dir(&source).unwrap().count(), "{layers:?}");
    for (index, layer) in layers.iter().enumerate() {
        for file in files_in(&source.join(layer)) {
            let text = fs::read_to_string(&file).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            for path in code.flat_map(|line| line.split("crate::").skip(1)) {
                let is_below =
                    layers[index..].iter().any(|below| path.starts_with(&format!("{below}::")));
                assert!(is_below, "{} uses crate::{path}", file.display());
            }
        }
    }
}
