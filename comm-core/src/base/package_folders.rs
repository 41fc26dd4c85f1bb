//! Where pip and conda put shared libraries, which the system's loader does not search. It is worked
//! out from the environment, without running Python.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The `lib` of each environment, the active one first. conda's libraries are there, and pip's MPIs.
pub fn libraries() -> Vec<PathBuf> {
    libraries_of(&all_prefixes())
}

/// The folders that hold each environment's Python packages, such as `nvidia/nccl/lib`, the active
/// environment's first.
pub fn site_packages() -> Vec<PathBuf> {
    site_packages_of(&all_prefixes())
}

fn all_prefixes() -> Vec<PathBuf> {
    running_python().into_iter().chain(prefixes(|name| std::env::var_os(name))).collect()
}

/// The prefix of the Python that this process is, if it is one. Its environment need not be activated.
fn running_python() -> Option<PathBuf> {
    // Unlike the executable, the first argument has not followed a virtual environment's link.
    let called = std::path::absolute(std::env::args_os().next()?).ok()?;
    let is_python = called.file_name()?.as_encoded_bytes().starts_with(b"python");
    let is_this_process = called.canonicalize().ok()? == std::env::current_exe().ok()?;
    called.ancestors().nth(2).filter(|_| is_python && is_this_process).map(Into::into)
}

fn prefixes(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let mut prefixes: Vec<_> = [path("VIRTUAL_ENV"), path("CONDA_PREFIX")].into();
    // No library is loaded from wherever the process happens to be.
    let searched = variable("PATH").unwrap_or_default();
    for folder in std::env::split_paths(&searched).filter(|folder| folder.is_absolute()) {
        for python in ["python3", "python"].map(|name| folder.join(name)) {
            // A virtual environment's is a link to another prefix's, and both may have packages.
            let Ok(target) = python.canonicalize() else { continue };
            prefixes.extend([python, target].map(|file| file.ancestors().nth(2).map(Into::into)));
        }
    }
    prefixes.push(path("PYTHONUSERBASE").or_else(|| Some(path("HOME")?.join(".local"))));
    // The pip of a distribution's own Python installs there.
    if prefixes.contains(&Some("/usr".into())) {
        prefixes.push(Some("/usr/local".into()));
    }
    prefixes.into_iter().flatten().collect()
}

fn libraries_of(prefixes: &[PathBuf]) -> Vec<PathBuf> {
    distinct_folders(prefixes.iter().map(|prefix| prefix.join("lib")))
}

fn site_packages_of(prefixes: &[PathBuf]) -> Vec<PathBuf> {
    let libraries = prefixes.iter().flat_map(|prefix| ["lib", "lib64"].map(|lib| prefix.join(lib)));
    let pythons = libraries.flat_map(|lib| pythons_in(&lib));
    distinct_folders(pythons.flat_map(|at| ["site-packages", "dist-packages"].map(|s| at.join(s))))
}

/// The entries with names such as `python3.12`, the newest first.
fn pythons_in(lib: &Path) -> Vec<PathBuf> {
    let names = lib.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut names: Vec<_> =
        names.filter(|name| name.as_encoded_bytes().starts_with(b"python3")).collect();
    names.sort_by_key(|name| (name.len(), name.clone()));
    names.iter().rev().map(|name| lib.join(name)).collect()
}

/// Those that exist, each once and with its links resolved.
fn distinct_folders(folders: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    let existing = folders.filter_map(|folder| folder.canonicalize().ok());
    existing.filter(|folder| seen.insert(folder.clone())).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_environment_is_found_once_and_the_active_one_first() {
        let root = std::env::temp_dir().canonicalize().unwrap();
        let root = root.join(format!("comm-package-folders-{}", std::process::id()));
        let sites = [
            "venv/lib/python3.12/site-packages",
            "conda/lib/python3.10/site-packages",
            "conda/lib/python3.9/site-packages",
            "base/lib/python3/dist-packages",
            "home/.local/lib/python3.12/site-packages",
        ];
        for folder in sites.iter().chain(&["venv/bin", "base/bin", "other/bin", "other/lib"]) {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        fs::write(root.join("base/bin/python3.12"), "").unwrap();
        let link = |target, name| std::os::unix::fs::symlink(root.join(target), root.join(name));
        link("base/bin/python3.12", "venv/bin/python").unwrap();
        link("venv/lib", "venv/lib64").unwrap();

        let found = prefixes(|name| match name {
            "VIRTUAL_ENV" => Some(root.join("venv").into()),
            "CONDA_PREFIX" => Some(root.join("conda").into()),
            "HOME" => Some(root.join("home").into()),
            "PATH" => std::env::join_paths(["other/bin", "venv/bin"].map(|b| root.join(b))).ok(),
            _ => Some(OsString::new()),
        });
        let (libraries, site_packages) = (libraries_of(&found), site_packages_of(&found));
        fs::remove_dir_all(&root).unwrap();
        let expected = ["venv", "conda", "base", "home/.local"];
        assert_eq!(libraries, expected.map(|prefix| root.join(prefix).join("lib")));
        assert_eq!(site_packages, sites.map(|site| root.join(site)));
        assert_eq!(prefixes(|_| None), Vec::<PathBuf>::new());
    }
}
