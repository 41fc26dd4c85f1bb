//! A job whose ranks are killed during its saves, and which `commctl run --max-restarts` starts again, ends with
//! the weights of one that ran through. This program is both the test and the job.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use candle_core::{DType, Device, Module, Result, Shape, Tensor};
use candle_nn::{ParamsAdamW, VarBuilder, VarMap, linear, loss::mse};
use comm_candle::{Checkpoints, Sampler, ShardedAdamW};
use rustix::process::{Signal, getpid, kill_process};

const KILLS: u32 = 9;
const STEPS: u64 = 20;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().collect();
    if let [_, word, folder, kills] = &arguments[..]
        && word == "train"
    {
        return train(folder.as_ref(), kills.parse()?);
    }
    let (whole, starts) = job(0)?;
    assert_eq!(starts, [0]);
    let (restarted, starts) = job(KILLS)?;
    assert_eq!(starts.len(), 1 + KILLS as usize);
    // Each attempt has one whole save before the one in which it is killed.
    assert!(starts.is_sorted_by(|earlier, later| earlier < later), "{starts:?}");
    assert!(restarted == whole);
    println!("a job that started from the steps {starts:?} has ended with the same weights");
    Ok(())
}

/// The exported file's bytes, and the step from which each attempt started.
fn job(kills: u32) -> Result<(Vec<u8>, Vec<u64>)> {
    let folder = tempfile::tempdir()?;
    let output = Command::new("timeout")
        .arg("120")
        .arg(env::var_os("COMMCTL").unwrap_or("commctl".into()))
        .args(["run", "-n", "3", "--max-restarts", &kills.to_string(), "--"])
        .args([env::current_exe()?.as_path(), "train".as_ref(), folder.path()])
        .arg(kills.to_string())
        .output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(fs::read_dir(folder.path())?.count(), 2, "only two saves should be left");
    let model = folder.path().join("model.safetensors");
    Checkpoints::new(folder.path()).export(&model)?;
    let starts =
        String::from_utf8(output.stdout)?.lines().map(|line| line.parse().unwrap()).collect();
    Ok((fs::read(model)?, starts))
}

fn values(seed: usize, shape: impl Into<Shape>) -> Result<Tensor> {
    let shape = shape.into();
    let value = |at: usize| ((at + 100 * seed) as f64).powi(2).sin() as f32;
    Tensor::from_iter((0..shape.elem_count()).map(value), &Device::Cpu)?.reshape(shape)
}

fn train(folder: &Path, kills: u32) -> Result<()> {
    let attempt: u32 = env::var("TORCHELASTIC_RESTART_COUNT").unwrap().parse()?;
    let comm = comm_candle::init()?;
    let variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, comm.device());
    let first = linear(4, 8, builder.pp("1"))?;
    let second = linear(8, 2, builder.pp("2"))?;
    for variable in variables.all_vars() {
        variable.set(&values(variable.elem_count(), variable.shape())?)?;
    }
    let data = values(0, (33, 4))?;
    let mut optimizer = ShardedAdamW::new(&comm, &variables, ParamsAdamW::default())?;
    let mut sampler = Sampler::new(&comm, 33, 7, 0)?;
    let mut checkpoints = Checkpoints::new(folder);
    if let Some(position) = checkpoints.load(&mut optimizer)? {
        sampler.resume(position)?;
    }
    if comm.rank() == 0 {
        println!("{}", optimizer.steps());
    }

    let mut last_save: Option<Duration> = None;
    while optimizer.steps() < STEPS {
        let batch = sampler.next_batch();
        let rows = Tensor::from_iter(batch.examples.iter().map(|&row| row as u32), &Device::Cpu)?;
        let x = data.index_select(&rows, 0)?;
        let prediction = second.forward(&first.forward(&x)?.tanh()?)?;
        optimizer.backward_step(&(mse(&prediction, &x.narrow(1, 0, 2)?)? * batch.weight)?)?;

        // Each attempt loses another rank, a little further into its second save.
        let is_victim = attempt < kills && attempt as usize % comm.size() == comm.rank();
        let killer = last_save.filter(|_| is_victim).map(|duration| {
            thread::spawn(move || {
                thread::sleep(duration * attempt / kills);
                kill_process(getpid(), Signal::KILL).unwrap();
            })
        });
        let start = Instant::now();
        checkpoints.save(&optimizer, &sampler.position())?;
        last_save = Some(start.elapsed());
        if let Some(killer) = killer {
            killer.join().unwrap();
        }
    }
    Ok(())
}
