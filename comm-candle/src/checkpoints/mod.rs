//! Saves a training run, and resumes it on any number of ranks.
//!
//! `index` defines the format, `shares` reads and writes the tensors, and `folder` makes saves
//! atomic. This file coordinates the ranks. Each stage of a save or a load ends with every rank
//! learning whether all ranks succeeded.

mod folder;
mod index;
mod shares;

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::Result;
use comm_api::Communicator;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::folder::Folder;
use self::index::{FORMAT, Index, Variable};
use self::shares::Files;
use crate::error::{at, invalid};
use crate::tensor_file::Digest;
use crate::{Comm, ShardedAdamW};

const SAVE: &str = "Checkpoints::save";
const LOAD: &str = "Checkpoints::load";

/// What rank 0 broadcasts in place of a save's number if there is no save. Saves count from 1.
const NO_SAVE: u64 = 0;

/// A folder with the saves of one training run. All the run's ranks must be able to reach the
/// folder. A save has the weights, the optimizer's state and step, and a value of the program's
/// own. Saves are atomic: a rank that is killed at any moment never leaves a partial save.
///
/// ```
/// # use candle_core::DType;
/// # use candle_nn::{ParamsAdamW, VarBuilder, VarMap};
/// # use comm_candle::{Checkpoints, Sampler, ShardedAdamW};
/// # let comm = comm_candle::init()?;
/// # let variables = VarMap::new();
/// # candle_nn::linear(2, 1, VarBuilder::from_varmap(&variables, DType::F32, comm.device()))?;
/// # let mut optimizer = ShardedAdamW::new(&comm, &variables, ParamsAdamW::default())?;
/// # let mut sampler = Sampler::new(&comm, 100, 8, 0)?;
/// # let scratch = tempfile::tempdir()?;
/// # let folder = scratch.path();
/// let mut checkpoints = Checkpoints::new(folder);
/// if let Some(position) = checkpoints.load(&mut optimizer)? {
///     sampler.resume(position)?;
/// }
/// // Train for a while.
/// checkpoints.save(&optimizer, &sampler.position())?;
/// if comm.rank() == 0 {
///     checkpoints.export(folder.join("model.safetensors"))?;
/// }
/// # candle_core::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct Checkpoints {
    folder: Folder,
    keep: usize,
    /// The number of the save that this run has last loaded or written.
    latest: Option<u64>,
}

impl Checkpoints {
    /// The first save makes `folder`, if it does not exist.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: Folder(folder.into()), keep: 2, latest: None }
    }

    /// How many saves to keep, at least 1. Older saves are deleted once a new save is complete. The
    /// default is 2.
    #[must_use]
    pub fn keep(self, saves: usize) -> Self {
        Self { keep: saves.max(1), ..self }
    }

    /// Saves `optimizer`'s variables and state, with each rank writing its own share. Rank 0's
    /// `extra`, a small value of the program's own, is saved too. Call this between steps. If the
    /// save fails on any rank, it fails on all ranks, and the earlier saves are kept.
    ///
    /// This fails if the folder's latest save is one that this run has neither loaded nor written,
    /// since that save belongs to another run.
    pub fn save<T>(&mut self, optimizer: &ShardedAdamW, extra: &T) -> Result<()>
    where
        T: Serialize + DeserializeOwned,
    {
        let comm = &optimizer.comm.labeled(SAVE);
        let extra = comm.together(SAVE, self.check_savable(optimizer, extra))?;
        let number = self.latest.map_or(1, |latest| latest.saturating_add(1));
        let mut token = folder::token();
        comm.raw().broadcast(&mut token, 0)?;

        let draft = self.folder.draft(number, token);
        if let Err(error) = self.write(optimizer, &draft, number, extra) {
            // Delete the draft, so that a full disk gets its space back. Only rank 0 may do this,
            // since another rank can fail while rank 0 is still committing the draft. Whatever is
            // left is deleted by the next save.
            if comm.rank() == 0 {
                _ = fs::remove_dir_all(&draft);
            }
            return Err(error);
        }
        self.latest = Some(number);
        on_rank_0(comm, SAVE, || self.folder.prune(self.keep))
    }

    /// Checks that a save can be made now, and returns `extra` as JSON.
    fn check_savable<T>(&self, optimizer: &ShardedAdamW, extra: &T) -> Result<Value>
    where
        T: Serialize + DeserializeOwned,
    {
        optimizer.check_intact()?;
        // Work that has failed on a GPU must not reach a file.
        optimizer.comm.synchronize()?;
        if optimizer.parameters.iter().any(|parameter| parameter.gradient().is_some()) {
            return Err(invalid("accumulated gradients are not saved: step or discard first"));
        }
        if optimizer.comm.rank() == 0
            && let Some(found) = self.folder.latest()?
            && self.latest.is_none_or(|own| found > own)
        {
            let cause = "it is another run's: load it first, or save to another folder";
            return Err(at(&self.folder.save(found), cause));
        }
        // Some values, such as NaN, do not survive JSON. It is better to find that out now than
        // when the run must resume.
        let unfit = |error| invalid(format!("the extra value cannot be kept as JSON: {error}"));
        let json = serde_json::to_value(extra).map_err(unfit)?;
        T::deserialize(&json).map_err(unfit)?;
        Ok(json)
    }

    /// Has each rank write its file in `draft`. Rank 0 then turns the draft into the save `number`.
    fn write(
        &self,
        optimizer: &ShardedAdamW,
        draft: &Path,
        number: u64,
        extra: Value,
    ) -> Result<()> {
        let comm = &optimizer.comm.labeled(SAVE);
        let written = fs::create_dir_all(draft)
            .map_err(|error| at(draft, error))
            .and_then(|()| shares::write(comm, draft, &optimizer.parameters));
        let own = comm.or_refuse(SAVE, written)?;
        let mut digests = vec![0u64; 2 * comm.size()];
        comm.raw().all_gather_base(&mut digests, &[own.bytes, own.crc32.into()])?;
        let (digests, _) = digests.as_chunks();
        let files = digests.iter().map(|&[bytes, crc32]| Digest { bytes, crc32: crc32 as u32 });

        let index = Index {
            format: FORMAT,
            step: optimizer.steps,
            extra,
            files: files.collect(),
            variables: optimizer.parameters.iter().map(Variable::of).collect(),
        };
        on_rank_0(comm, SAVE, || self.folder.commit(draft, number, &index))
    }

    /// Overwrites `optimizer`'s variables, state and step with the latest save's, and returns its
    /// extra value. If there is no save, it returns `None`. The groups' settings, such as the
    /// learning rate, stay the program's.
    ///
    /// If a file is missing, truncated, damaged or from another save, or if the model differs, the
    /// load fails on all ranks and changes nothing. It never falls back on an earlier save. To load
    /// an earlier save, move the latest save out of the folder.
    pub fn load<T: DeserializeOwned>(&mut self, optimizer: &mut ShardedAdamW) -> Result<Option<T>> {
        let comm = &optimizer.comm.labeled(LOAD);
        let mut number = NO_SAVE;
        let mut bytes = Vec::new();
        on_rank_0(comm, LOAD, || {
            if let Some(latest) = self.folder.latest()? {
                number = latest;
                bytes = self.folder.read_index(latest)?;
            }
            Ok(())
        })?;
        comm.raw().broadcast(&mut number, 0)?;
        if number == NO_SAVE {
            return Ok(None);
        }
        comm.raw().broadcast_vec(&mut bytes, 0)?;

        let save = self.folder.save(number);
        let index = Index::parse(&save, &bytes)?;
        index.check_fits(&save, &optimizer.parameters)?;
        let mut files = Files::new(&save, &index);
        // The ranks share out the checking, so that each file's checksum is computed once.
        let extra = files.check(comm.share(index.files.len())).and_then(|()| {
            T::deserialize(&index.extra)
                .map_err(|error| at(&save, format!("its extra value has another type: {error}")))
        });
        let extra = comm.together(LOAD, extra)?;

        // From here on the optimizer is overwritten, so a failure leaves it unusable.
        optimizer.is_torn = true;
        optimizer.discard();
        comm.together(LOAD, files.load(comm, &optimizer.parameters))?;
        // Each rank broadcasts its share into place. Unlike a gather, that needs no extra memory.
        for parameter in &optimizer.parameters {
            let shares = comm_api::parallel::shares(comm.raw(), parameter.variable.elem_count());
            for (rank, share) in shares.iter().enumerate().filter(|(_, share)| !share.is_empty()) {
                comm.broadcast_in_place(&parameter.weights(share)?, rank)?;
            }
        }
        optimizer.steps = index.step;
        optimizer.is_torn = false;
        self.latest = Some(number);
        Ok(Some(extra))
    }

    /// Writes the latest save's weights to `path` as one ordinary safetensors file, with the
    /// variables' names, shapes and dtypes. The file appears only once it is whole. Call it on one
    /// rank, or in a program with no model.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let number = self.folder.latest()?.ok_or_else(|| at(&self.folder.0, "it has no save"))?;
        let save = self.folder.save(number);
        let index = Index::parse(&save, &self.folder.read_index(number)?)?;
        let mut files = Files::new(&save, &index);
        files.check(0..index.files.len())?;

        folder::replace_file(path, |draft| files.export(draft))
    }
}

/// Runs `work` on rank 0 only. If it fails, every rank gets an error.
fn on_rank_0(comm: &Comm, call: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    comm.together(call, if comm.rank() == 0 { work() } else { Ok(()) })
}
