//! Finds the folders in which pip and conda put shared libraries, since the system's loader does
//! not search those folders. The paths are worked out from environment variables, without running
//! Python.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The `lib` folder of each Python environment, starting with the active environment. conda
/// installs all its libraries there, and pip installs MPI libraries there.
pub fn libraries() -> Vec<PathBuf> {
    libraries_of(&all_prefixes())
}

/// The folders that hold each environment's Python packages, such as `nvidia/nccl/lib`, the active
/// environment's first.
pub fn site_packages() -> Vec<PathBuf> {
    site_packages_of(&all_prefixes())
}

/// The root folders (prefixes) of all Python environments to search, in order of preference.
fn all_prefixes() -> Vec<PathBuf> {
    let mut all = prefixes(|name| std::env::var_os(name));
    if let Some(running) = running_python() {
        all.insert(0, running);
    }
    all
}

/// If this process is a Python interpreter, returns the prefix of its environment, which need not
/// be activated.
fn running_python() -> Option<PathBuf> {
    // In a virtual environment, `python` is a link. The first argument names the link, while
    // `current_exe` names its target outside the environment.
    let first_argument = std::env::args_os().next()?;
    let called = std::path::absolute(first_argument).ok()?;
    let is_python = called.file_name()?.as_encoded_bytes().starts_with(b"python");
    let is_this_process = called.canonicalize().ok()? == std::env::current_exe().ok()?;
    if is_python && is_this_process { prefix_of(&called) } else { None }
}

/// Turns `PREFIX/bin/python` into `PREFIX`.
fn prefix_of(python: &Path) -> Option<PathBuf> {
    Some(python.parent()?.parent()?.to_owned())
}

/// The prefixes of the Python environments that the variables point to, the active one first.
fn prefixes(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let mut prefixes = Vec::new();
    for name in ["VIRTUAL_ENV", "CONDA_PREFIX"] {
        if let Some(prefix) = path(name) {
            prefixes.push(prefix);
        }
    }

    for folder in std::env::split_paths(&variable("PATH").unwrap_or_default()) {
        // A relative entry could load a library from whatever folder the process runs in.
        if !folder.is_absolute() {
            continue;
        }
        for name in ["python3", "python"] {
            // A virtual environment's Python is a link to another prefix, and both may have
            // packages.
            let python = folder.join(name);
            if let Ok(target) = python.canonicalize() {
                prefixes.extend([python, target].iter().filter_map(|path| prefix_of(path)));
            }
        }
    }

    if let Some(user_base) = path("PYTHONUSERBASE") {
        prefixes.push(user_base);
    } else if let Some(home) = path("HOME") {
        prefixes.push(home.join(".local"));
    }
    // With a distribution's own Python in /usr, pip installs under /usr/local.
    if prefixes.contains(&"/usr".into()) {
        prefixes.push("/usr/local".into());
    }
    prefixes
}

fn libraries_of(prefixes: &[PathBuf]) -> Vec<PathBuf> {
    distinct_folders(prefixes.iter().map(|prefix| prefix.join("lib")))
}

/// The package folders that exist under `prefixes`, such as `lib/python3.12/site-packages`.
fn site_packages_of(prefixes: &[PathBuf]) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for prefix in prefixes {
        for lib in ["lib", "lib64"] {
            for python in pythons_in(&prefix.join(lib)) {
                folders.push(python.join("site-packages"));
                folders.push(python.join("dist-packages"));
            }
        }
    }
    distinct_folders(folders.into_iter())
}

/// The entries of `lib` with names such as `python3.12`, the newest version first.
fn pythons_in(lib: &Path) -> Vec<PathBuf> {
    let Ok(entries) = lib.read_dir() else { return Vec::new() };
    let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
    names.retain(|name| name.as_encoded_bytes().starts_with(b"python3"));
    // Sorting by length first puts 3.9 before 3.10.
    names.sort_by_key(|name| (name.len(), name.clone()));
    names.iter().rev().map(|name| lib.join(name)).collect()
}

/// Returns the `folders` that exist, with their links resolved and without repeats.
fn distinct_folders(folders: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    let mut distinct = Vec::new();
    for folder in folders {
        let Ok(resolved) = folder.canonicalize() else { continue };
        if seen.insert(resolved.clone()) {
            distinct.push(resolved);
        }
    }
    distinct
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
