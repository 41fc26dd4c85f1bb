//! Saves that resume on other numbers of ranks, and saves that must not load. `tests/restart.rs` kills real jobs.

use std::fs;
use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var, safetensors};
use candle_nn::VarMap;
use comm_candle::comm_api::ErrorKind;
use comm_candle::{Checkpoints, Comm, Position, Sampler, ShardedAdamW};
use tempfile::{TempDir, tempdir};

use crate::adamw::{gradients, params};
use crate::{assert_close, assert_fails, assert_last_refused, flat, is_last, on_ranks, values};

/// A model with each kind of variable. All ranks have the same gradients, so any number of them trains it alike.
struct Run {
    map: VarMap,
    model: Vec<Tensor>,
    optimizer: ShardedAdamW,
}

impl Run {
    fn new(comm: &Comm, seed: usize) -> Result<Self> {
        let kinds: [(&str, DType, &[usize]); 5] = [
            ("half", DType::BF16, &[7]),
            ("matrix", DType::F64, &[3, 5]),
            ("scalar", DType::F32, &[]),
            ("frozen", DType::F32, &[4]),
            ("counter", DType::U32, &[3]),
        ];
        let map = VarMap::new();
        let mut model = Vec::new();
        for (name, dtype, shape) in kinds {
            let start =
                values(10 * seed + model.len(), shape)?.affine(4.0, 4.0)?.to_dtype(dtype)?;
            let variable = Var::from_tensor(&start)?;
            model.push(variable.as_tensor().clone());
            map.data().lock().unwrap().insert(name.into(), variable);
        }
        let group_of = |name: &str| (name != "frozen").then_some(0);
        let optimizer = ShardedAdamW::with_groups(comm, &map, vec![params(0.01)], group_of)?;
        Ok(Self { map, model, optimizer })
    }

    fn train_to(&mut self, step: u64) -> Result<()> {
        while self.optimizer.steps() < step {
            let mut grads = GradStore::default();
            for variable in &self.model[..3] {
                // Small whole numbers have exact means.
                let gradient = values(self.optimizer.steps() as usize, variable.shape())?;
                grads.insert(variable, (gradient * 9.0)?.round()?.to_dtype(variable.dtype())?);
            }
            self.optimizer.accumulate(&grads)?;
            self.optimizer.step()?;
        }
        Ok(())
    }

    #[track_caller]
    fn assert_same(&self, other: &Self) {
        assert_eq!(self.optimizer.steps(), other.optimizer.steps());
        for (found, expected) in self.model.iter().zip(&other.model) {
            assert_close(found, expected);
        }
    }
}

/// A folder with the saves of steps 2 and 3, each with its step as the extra value.
fn saved_by(ranks: usize) -> TempDir {
    let folder = tempdir().unwrap();
    on_ranks(&[ranks], |comm| {
        let mut run = Run::new(comm, 0)?;
        let mut checkpoints = Checkpoints::new(folder.path());
        assert_eq!(checkpoints.load::<u64>(&mut run.optimizer)?, None);
        for step in 1..=3 {
            run.train_to(step)?;
            checkpoints.save(&run.optimizer, &step)?;
        }
        Ok(())
    });
    folder
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// `run` has loaded step 3 of a run with seed 0.
fn assert_goes_on_unbroken(comm: &Comm, mut run: Run) -> Result<()> {
    let mut unbroken = Run::new(comm, 0)?;
    for step in 3..10 {
        run.train_to(step)?;
        unbroken.train_to(step)?;
        run.assert_same(&unbroken);
    }
    Ok(())
}

#[test]
fn a_save_resumes_on_any_number_of_ranks() {
    for ranks in [1, 2, 3, 5] {
        let folder = saved_by(ranks);
        assert_eq!(names(folder.path()), ["save-2", "save-3"]);
        on_ranks(&[1, 2, 3, 5], |comm| {
            let mut run = Run::new(comm, 1)?;
            assert_eq!(Checkpoints::new(folder.path()).load(&mut run.optimizer)?, Some(3));
            assert_goes_on_unbroken(comm, run)
        });
    }
}

/// Two ranks wrote the sample. Never edit it: users have such saves.
#[test]
fn format_1_still_resumes() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1");
    on_ranks(&[1, 3], |comm| {
        let mut run = Run::new(comm, 1)?;
        let position: Position = Checkpoints::new(&folder).load(&mut run.optimizer)?.unwrap();
        let mut sampler = Sampler::new(comm, 10, 4, 7)?;
        sampler.next_batch();
        assert_eq!(position, sampler.position());
        assert_goes_on_unbroken(comm, run)
    });
}

#[test]
fn a_variable_of_several_chunks_is_saved_and_loaded() -> Result<()> {
    let folder = tempdir()?;
    let weights = Tensor::new(Vec::from_iter((0..600_001).map(|at| at as f32)), &Device::Cpu)?;
    let optimizer_of = |comm: &Comm, start: &Tensor| {
        let map = VarMap::new();
        let variable = Var::from_tensor(start)?;
        map.data().lock().unwrap().insert("w".into(), variable.clone());
        Result::Ok((ShardedAdamW::new(comm, &map, params(0.1))?, variable))
    };
    on_ranks(&[2], |comm| {
        Checkpoints::new(folder.path()).save(&optimizer_of(comm, &weights)?.0, &())
    });
    on_ranks(&[1, 3], |comm| {
        let (mut optimizer, variable) = optimizer_of(comm, &weights.zeros_like()?)?;
        Checkpoints::new(folder.path()).load::<()>(&mut optimizer)?;
        assert!(variable.to_vec1::<f32>()? == weights.to_vec1::<f32>()?);
        Ok(())
    });
    Ok(())
}

#[test]
fn an_export_is_an_ordinary_file() -> Result<()> {
    let folder = saved_by(3);
    let path = folder.path().join("model.safetensors");
    fs::write(folder.path().join("model.safetensors.0123456789abcdef.partial"), "of a killed job")?;
    Checkpoints::new(folder.path()).export(&path)?;
    assert_eq!(names(folder.path()), ["model.safetensors", "save-2", "save-3"]);
    let exported = safetensors::load(&path, &Device::Cpu)?;
    on_ranks(&[1], |comm| {
        let mut run = Run::new(comm, 0)?;
        run.train_to(3)?;
        assert_eq!(exported.len(), run.model.len());
        for (name, variable) in run.map.data().lock().unwrap().iter() {
            assert_close(&exported[name], variable);
        }
        Ok(())
    });
    Ok(())
}

#[test]
fn a_damaged_save_is_a_clear_error_on_every_rank_and_changes_nothing() {
    fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
    fn replace(path: &Path, from: &str, to: &str) {
        fs::write(path, fs::read_to_string(path).unwrap().replace(from, to)).unwrap();
    }
    const SHARE: &str = "rank-1.safetensors";
    const INDEX: &str = "index.json";
    type Damage = fn(&Path);
    let cases: [(&str, Damage, &str); 9] = [
        (SHARE, |path| fs::remove_file(path).unwrap(), "rank-1.safetensors: No such file"),
        (SHARE, |path| edit(path, |bytes| bytes.truncate(100)), "it has 100 bytes, but"),
        (SHARE, |path| edit(path, |bytes| *bytes.last_mut().unwrap() ^= 1), "checksum is wrong"),
        (
            SHARE,
            |path| _ = fs::copy(path.with_file_name("../save-2").join(SHARE), path).unwrap(),
            "from another save",
        ),
        (INDEX, |path| fs::remove_file(path).unwrap(), "index.json: No such file"),
        (INDEX, |path| edit(path, |bytes| bytes.truncate(100)), "no checkpoint's index"),
        (INDEX, |path| replace(path, "\"format\":1", "\"format\":2"), "it has format 2"),
        (INDEX, |path| replace(path, "[3,5]", "[4294967296,4294967296]"), "impossible shape"),
        (INDEX, |path| replace(path, "[3,5]", "[3,6]"), "matrix\" "),
    ];
    for (file, damage, expected) in cases {
        let folder = saved_by(2);
        damage(&folder.path().join("save-3").join(file));
        on_ranks(&[3], |comm| {
            let mut run = Run::new(comm, 1)?;
            let error =
                Checkpoints::new(folder.path()).load::<u64>(&mut run.optimizer).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
            run.train_to(1)?;
            let mut untouched = Run::new(comm, 1)?;
            untouched.train_to(1)?;
            run.assert_same(&untouched);
            Ok(())
        });
        let exported = Checkpoints::new(folder.path()).export(folder.path().join("model"));
        assert_fails(exported, ErrorKind::InvalidArgument, expected);
        assert_eq!(names(folder.path()), ["save-2", "save-3"]);
    }
}

#[test]
fn a_save_that_fails_leaves_the_others_as_they_were() -> Result<()> {
    let folder = saved_by(2);
    let elsewhere = tempdir()?;
    fs::create_dir(folder.path().join("save-01"))?;
    fs::create_dir(folder.path().join("save-4.0123456789abcdef.partial"))?;
    on_ranks(&[3], |comm| {
        let mut run = Run::new(comm, 1)?;
        let mut checkpoints = Checkpoints::new(folder.path());
        let failure = |result: Result<()>| result.unwrap_err().to_string();
        assert!(failure(checkpoints.save(&run.optimizer, &0)).contains("it is another run's"));
        let mistyped = checkpoints.load::<String>(&mut run.optimizer).map(drop);
        assert!(failure(mistyped).contains("another type"));
        checkpoints.load::<u64>(&mut run.optimizer)?;

        let extra = if is_last(comm) { f64::NAN } else { 0.0 };
        assert_last_refused(
            comm,
            checkpoints.save(&run.optimizer, &extra),
            "cannot be kept as JSON",
        );
        run.optimizer.accumulate(&gradients(&run.model[1], values(0, (3, 5))?))?;
        assert!(failure(checkpoints.save(&run.optimizer, &0)).contains("step or discard first"));
        run.optimizer.discard();

        let mut apart = Checkpoints::new(elsewhere.path().join(comm.rank().to_string()));
        assert!(failure(apart.save(&run.optimizer, &0)).contains("must share this folder"));
        let file = folder.path().join("save-3/index.json");
        let mut blocked = Checkpoints::new(if is_last(comm) { &file } else { elsewhere.path() });
        assert_last_refused(comm, blocked.save(&run.optimizer, &0), "Not a directory");

        checkpoints.save(&run.optimizer, &(0.1 + 0.2))?;
        let mut resumed = Run::new(comm, 2)?;
        assert_eq!(checkpoints.load(&mut resumed.optimizer)?, Some(0.1 + 0.2));
        assert_eq!(flat(&resumed.model[1]), flat(&run.model[1]));
        Ok(())
    });
    assert_eq!(names(folder.path()), ["save-01", "save-3", "save-4"]);
    assert_eq!(names(elsewhere.path()), ["0", "1", "2"]);
    Ok(())
}
