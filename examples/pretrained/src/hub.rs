//! Downloads a model's files into Hugging Face's own cache, which `transformers` reads and fills too.
//!
//! The `hf-hub` crate does not serve. Its version 0.5 does not trust the system's certificates, and 1.0 would
//! nearly double the crates that an example builds.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, process, thread};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::Value;
use ureq::Body;
use ureq::tls::{RootCerts, TlsConfig};

/// How long the server may be silent.
const PATIENCE: Duration = Duration::from_secs(300);

/// One commit of a model on the Hub.
pub struct Repository {
    name: String,
    commit: String,
    /// The model's folder in the cache.
    folder: PathBuf,
}

impl Repository {
    /// Takes the commit that the cache has for the main branch, and asks the Hub only if it has none.
    pub fn find(name: &str) -> Result<Self> {
        let cache =
            variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let cache = cache.context("set HF_HOME to a folder for downloads")?;
        let folder = cache.join(format!("models--{}", name.replace('/', "--")));
        let main = folder.join("refs/main");
        let cached = fs::read_to_string(&main).ok();
        let commit = match &cached {
            Some(commit) => commit.trim().to_owned(),
            None => latest_commit(name)?,
        };
        let is_commit = commit.len() == 40 && commit.bytes().all(|it| it.is_ascii_hexdigit());
        ensure!(is_commit, "{commit:?}, for {}, is no commit", main.display());
        if cached.is_none() {
            let partial = folder.join(format!("main.{}.incomplete", process::id()));
            create_parent(&main)?;
            fs::write(&partial, &commit)?;
            fs::rename(partial, main)?;
        }
        Ok(Self { name: name.to_owned(), commit, folder })
    }

    /// Returns `None` if the model has no such file.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        let Self { name, commit, folder } = self;
        let path = folder.join("snapshots").join(commit).join(file);
        let absent = folder.join(".no_exist").join(commit).join(file);
        let fetch = || {
            let Some(body) = request(&format!("{name}/resolve/{commit}/{file}"))? else {
                create_parent(&absent)?;
                return Ok(fs::write(&absent, "")?);
            };
            download(body, &folder.join("blobs").join(format!("{commit}.{file}.incomplete")), &path)
        };
        if !path.exists() && !absent.exists() {
            fetch().with_context(|| format!("cannot download {file} of {name}"))?;
        }
        Ok(path.exists().then_some(path))
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Option<PathBuf> {
    if let Some(home) = variable("HF_HOME") {
        return Some(home.into());
    }
    let cache = variable("XDG_CACHE_HOME").map(PathBuf::from);
    Some(cache.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("huggingface"))
}

fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).with_context(|| parent.display().to_string())
}

fn latest_commit(name: &str) -> Result<String> {
    let body = request(&format!("api/models/{name}/revision/main"))
        .with_context(|| format!("cannot look up the model {name}"))?;
    let mut body = body.with_context(|| format!("the model {name} is not on the Hub"))?;
    let info: Value = serde_json::from_slice(&body.read_to_vec()?).unwrap_or_default();
    Ok(info["sha"].as_str().context("the Hub's answer names no commit")?.to_owned())
}

/// Returns `None` if the Hub has nothing at `path`.
fn request(path: &str) -> Result<Option<Body>> {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let config = ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_connect(Some(PATIENCE))
        .timeout_recv_response(Some(PATIENCE));
    let hub = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let mut request =
        config.build().new_agent().get(format!("{}/{path}", hub.trim_end_matches('/')));
    if let Some(token) = variable("HF_TOKEN") {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    match request.call() {
        Ok(response) => Ok(Some(response.into_body())),
        Err(ureq::Error::StatusCode(404)) => Ok(None),
        Err(ureq::Error::StatusCode(status @ (401 | 403))) => {
            bail!("there is no such model, or it needs HF_TOKEN (HTTP {status})")
        }
        Err(error) => Err(error.into()),
    }
}

/// Machines that share the cache take turns, and a file gets its name only once it is whole.
fn download(body: Body, partial: &Path, path: &Path) -> Result<()> {
    create_parent(partial)?;
    create_parent(path)?;
    let lock = File::create(partial.with_extension("lock"))?;
    lock.lock()?;
    if path.exists() {
        return Ok(());
    }
    let length = body.content_length();
    let size = length.map(|bytes| format!(" ({})", HumanBytes(bytes))).unwrap_or_default();
    eprintln!("downloading {}{size}", path.display());
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.set_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?);
    let mut from = bar.wrap_read(body.into_reader());
    let mut to = File::create(partial)?;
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
