//! The saves in a folder, and how a save is created or deleted atomically.
//!
//! The saves are the folders `save-1`, `save-2` and so on. Each save is written as a draft,
//! `save-N.TOKEN.partial`, and renamed once all its files are on the disk. An old save is renamed
//! to a draft before its files are deleted. So a folder with a save's name is always complete, and
//! a killed job leaves only drafts behind.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use candle_core::Result;

use super::index::{INDEX_FILE, Index, file_path};
use crate::error::at;

/// A number that no other job picks, so that two jobs never write to one draft.
pub(super) fn token() -> u64 {
    RandomState::new().hash_one(())
}

#[derive(Debug)]
pub(super) struct Folder(pub PathBuf);

impl Folder {
    pub fn save(&self, number: u64) -> PathBuf {
        self.0.join(format!("save-{number}"))
    }

    pub fn draft(&self, number: u64, token: u64) -> PathBuf {
        draft_of(&self.save(number), token)
    }

    /// The numbers of the saves, oldest first.
    fn saves(&self) -> Result<Vec<u64>> {
        let mut numbers: Vec<_> =
            self.names()?.iter().filter_map(|name| save_number(name)).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn latest(&self) -> Result<Option<u64>> {
        Ok(self.saves()?.pop())
    }

    fn names(&self) -> Result<Vec<String>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.map_err(|error| at(&self.0, error))?,
        };
        let mut names = Vec::new();
        for entry in entries {
            let entry = entry.map_err(|error| at(&self.0, error))?;
            // A name that is not UTF-8 is neither a save's nor a draft's.
            if let Ok(name) = entry.file_name().into_string() {
                names.push(name);
            }
        }
        Ok(names)
    }

    pub fn read_index(&self, number: u64) -> Result<Vec<u8>> {
        let path = self.save(number).join(INDEX_FILE);
        fs::read(&path).map_err(|error| at(&path, error))
    }

    /// Turns `draft` into the save `number`. Every rank must have written its file there.
    pub fn commit(&self, draft: &Path, number: u64, index: &Index) -> Result<()> {
        for (rank, digest) in index.files.iter().enumerate() {
            digest.check_length(&file_path(draft, rank)).map_err(|error| {
                at(&self.0, format!("all ranks must share this folder, but rank 0 finds: {error}"))
            })?;
        }
        let write_index = || {
            let mut file = File::create(draft.join(INDEX_FILE))?;
            file.write_all(&serde_json::to_vec(index)?)?;
            file.sync_all()?;
            sync_folder(draft)
        };
        write_index().map_err(|error| at(draft, error))?;
        rename(draft, &self.save(number))
    }

    /// Deletes all but the `keep` latest saves. It also deletes drafts whose number is not above
    /// the latest save's number, since those drafts can never become saves.
    pub fn prune(&self, keep: usize) -> Result<()> {
        let saves = self.saves()?;
        for &number in saves.iter().rev().skip(keep) {
            rename(&self.save(number), &self.draft(number, token()))?;
        }
        for name in self.names()? {
            if let Some(number) = draft_number(&name)
                && let Some(&latest) = saves.last()
                && number <= latest
            {
                let path = self.0.join(name);
                fs::remove_dir_all(&path).map_err(|error| at(&path, error))?;
            }
        }
        Ok(())
    }
}

/// The number of the save called `name`. It must be exactly a name that [`Folder::save`] gives, so
/// that a user's copy such as `save-007` is left alone.
fn save_number(name: &str) -> Option<u64> {
    let digits = name.strip_prefix("save-")?;
    let number: u64 = digits.parse().ok()?;
    let is_exact = number > 0 && number.to_string() == digits;
    if is_exact { Some(number) } else { None }
}

fn draft_number(name: &str) -> Option<u64> {
    save_number(final_name(name)?)
}

/// If `name` is a draft's name, returns the name that the draft would get when complete.
fn final_name(name: &str) -> Option<&str> {
    let (name, token) = name.strip_suffix(".partial")?.rsplit_once('.')?;
    let is_token = token.len() == 16 && token.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_token { Some(name) } else { None }
}

fn draft_of(path: &Path, token: u64) -> PathBuf {
    path.with_added_extension(format!("{token:016x}.partial"))
}

/// Replaces the file at `path` atomically: `write` fills a draft, which is then renamed to `path`.
/// Drafts of `path` that killed jobs have left behind are deleted.
pub(super) fn replace_file(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let path = std::path::absolute(path).map_err(|error| at(path, error))?;
    let (Some(parent), Some(own_name)) = (path.parent(), path.file_name()) else {
        return Err(at(&path, "it is no file's name"));
    };
    let draft = draft_of(&path, token());
    let replaced = write(&draft).and_then(|()| rename(&draft, &path));
    // If the write or the rename has failed, this loop deletes the new draft too.
    // If the folder cannot be listed, old drafts stay, which only wastes space.
    for name in Folder(parent.to_owned()).names().unwrap_or_default() {
        if final_name(&name).is_some_and(|name| own_name == name) {
            // A draft that cannot be deleted only wastes space.
            _ = fs::remove_file(parent.join(name));
        }
    }
    replaced
}

/// Renames `from`, and returns once the new name is on the disk.
fn rename(from: &Path, to: &Path) -> Result<()> {
    let renamed = || {
        fs::rename(from, to)?;
        match std::path::absolute(to)?.parent() {
            Some(folder) => sync_folder(folder),
            None => Ok(()),
        }
    };
    renamed().map_err(|error| at(to, error))
}

fn sync_folder(path: &Path) -> io::Result<()> {
    // Windows cannot open a folder as a file.
    if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) }
}
