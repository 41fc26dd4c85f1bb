//! A model's files, in a folder or from the Hugging Face Hub.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde::{Deserialize, de::DeserializeOwned};
use ureq::tls::{RootCerts, TlsConfig};

/// How long the server may be silent.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Model {
    name: String,
    folder: PathBuf,
    /// Where missing files come from, unless the user gave a folder.
    url: Option<String>,
}

impl Model {
    pub fn find(name: &str) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self { name: name.into(), folder: name.into(), url: None });
        }
        ensure!(
            name.split('/').count() <= 2 && name.split('/').all(is_plain_name),
            "the model {name:?} is neither a folder nor a Hugging Face name, such as OWNER/MODEL"
        );
        let home = || env::home_dir().map(|home| home.join(".cache"));
        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(home);
        let folder = cache.context("set XDG_CACHE_HOME to a folder for downloads")?;
        let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let url = Some(format!("{}/{name}/resolve/main", hub.trim_end_matches('/')));
        Ok(Self { name: name.into(), folder: folder.join("comm/models").join(name), url })
    }

    pub fn file(&self, file: &str) -> Result<PathBuf> {
        let place = if self.url.is_some() { "is not on the Hub, or " } else { "" };
        self.optional(file)?
            .with_context(|| format!("the model {} {place}has no {file}", self.name))
    }

    pub fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.folder.join(file);
        if let Some(url) = self.url.as_ref().filter(|_| !path.exists() && !absent(&path).exists()) {
            download(&format!("{url}/{file}"), &path)
                .with_context(|| format!("cannot download {file} of {}", self.name))?;
        }
        Ok(path.exists().then_some(path))
    }

    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }
        let Some(index) = self.optional("model.safetensors.index.json")? else {
            return Ok(vec![self.file("model.safetensors")?]);
        };
        let files: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
        let fetch = |file: String| {
            ensure!(is_plain_name(&file), "{} lists the file {file:?}", index.display());
            self.file(&file)
        };
        files.into_iter().map(fetch).collect()
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| path.display().to_string())
}

fn is_plain_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}

/// Marks a file that the Hub's model lacks, so that no later rank or run asks again.
fn absent(path: &Path) -> PathBuf {
    path.with_added_extension("absent")
}

fn download(url: &str, path: &Path) -> Result<()> {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let patience = Some(PATIENCE);
    let config = ureq::Agent::config_builder().tls_config(tls);
    let agent =
        config.timeout_connect(patience).timeout_recv_response(patience).build().new_agent();
    let mut request = agent.get(url);
    if let Ok(token) = env::var("HF_TOKEN") {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    let body = match request.call() {
        Ok(response) => response.into_body(),
        // A model that has no configuration does not exist, and may do so later.
        Err(ureq::Error::StatusCode(404)) if path.ends_with("config.json") => return Ok(()),
        Err(ureq::Error::StatusCode(404)) => return Ok(fs::write(absent(path), "")?),
        Err(ureq::Error::StatusCode(status @ (401 | 403))) => {
            bail!("there is no such model, or it needs HF_TOKEN (HTTP {status})")
        }
        Err(error) => return Err(error.into()),
    };

    // Machines that share the folder take turns, and a file gets its name only once it is whole.
    path.parent().map(fs::create_dir_all).transpose()?;
    let lock = File::create(path.with_added_extension("lock"))?;
    lock.lock()?;
    if path.exists() {
        return Ok(());
    }
    let (partial, length) = (path.with_added_extension("part"), body.content_length());
    let size = length.map(|bytes| format!(" ({})", HumanBytes(bytes))).unwrap_or_default();
    eprintln!("downloading {}{size}", path.display());
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.set_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?);
    let (mut from, mut to) = (bar.wrap_read(body.into_reader()), File::create(&partial)?);
    let (done, result) = mpsc::channel();
    thread::spawn(move || done.send(io::copy(&mut from, &mut to)));
    // ureq can limit only the whole body's time, and a large model may take hours.
    loop {
        let before = bar.position();
        match result.recv_timeout(PATIENCE) {
            Ok(copied) => break copied.map(drop)?,
            Err(_) => ensure!(bar.position() > before, "nothing has come for {PATIENCE:?}"),
        }
    }
    bar.finish_and_clear();
    Ok(fs::rename(partial, path)?)
}
