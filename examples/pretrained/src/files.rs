//! A model's files, in a folder or from the Hugging Face Hub.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::hub::Repository;

pub struct Model {
    name: String,
    /// Where the files come from, unless `name` is a folder.
    repository: Option<Repository>,
}

impl Model {
    pub fn find(name: &str) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self { name: name.into(), repository: None });
        }
        ensure!(
            name.split('/').count() <= 2 && name.split('/').all(is_plain_name),
            "the model {name:?} is neither a folder nor a Hugging Face name, such as OWNER/MODEL"
        );
        Ok(Self { name: name.into(), repository: Some(Repository::find(name)?) })
    }

    pub fn file(&self, file: &str) -> Result<PathBuf> {
        self.optional(file)?.with_context(|| format!("the model {} has no {file}", self.name))
    }

    pub fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.repository {
            Some(repository) => repository.get(file),
            None => Ok(Some(Path::new(&self.name).join(file)).filter(|path| path.exists())),
        }
    }

    /// The contents of a JSON file, or null if the model has no such file.
    pub fn optional_json(&self, file: &str) -> Result<Value> {
        self.optional(file)?.map_or(Ok(Value::Null), |path| read_json(&path))
    }

    /// The single file if there is one, since an index beside it may be left from an earlier save.
    pub(crate) fn weight_files(&self) -> Result<Vec<PathBuf>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }
        if let Some(single) = self.optional("model.safetensors")? {
            return Ok(vec![single]);
        }
        let index = self.optional("model.safetensors.index.json")?;
        let index =
            index.with_context(|| format!("the model {} has no model.safetensors", self.name))?;
        let files: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
        let fetch = |file: String| {
            ensure!(is_plain_name(&file), "{} lists the file {file:?}", index.display());
            self.file(&file)
        };
        files.into_iter().map(fetch).collect()
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || {
        let text = fs::read_to_string(path)?;
        anyhow::Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
    };
    read().with_context(|| path.display().to_string())
}

fn is_plain_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}
