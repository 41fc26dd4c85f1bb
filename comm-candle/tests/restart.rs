//! A data-parallel job that is killed, and restarted by `commctl run --max-restarts`, ends with the weights of
//! one that was not. This program is both the test and the job.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use candle_core::{DType, Device, Module, Result, Shape, Tensor, safetensors};
use candle_nn::{Optimizer, SGD, VarBuilder, VarMap, linear, loss::mse};
use comm_candle::DataParallel;
use rustix::process::{Signal, getpid, kill_process};

const STEPS: u32 = 20;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().collect();
    if let [_, word, folder, kills @ ..] = &arguments[..]
        && word == "train"
    {
        let attempt: usize = env::var("TORCHELASTIC_RESTART_COUNT").unwrap().parse()?;
        return train(folder.as_ref(), kills.get(attempt).map(String::as_str));
    }
    let (whole, log) = job(&[])?;
    assert_eq!(log, "from step 0\n");
    // Each is RANK:STEP.
    let (restarted, log) = job(&["1:7", "0:14"])?;
    assert_eq!(log, "from step 0\nfrom step 6\nfrom step 12\n");
    assert_eq!(restarted, whole);
    println!("a job that was killed twice has ended with the same weights");
    Ok(())
}

/// The last checkpoint's bytes, and what the job printed.
fn job(kills: &[&str]) -> Result<(Vec<u8>, String)> {
    let folder = tempfile::tempdir()?;
    let output = Command::new("timeout")
        .arg("120")
        .arg(env::var_os("COMMCTL").unwrap_or("commctl".into()))
        .args(["run", "-n", "3", "--max-restarts", "2", "--"])
        .args([env::current_exe()?.as_path(), "train".as_ref(), folder.path()])
        .args(kills)
        .output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok((fs::read(folder.path().join("checkpoint"))?, String::from_utf8(output.stdout)?))
}

fn values(seed: usize, shape: impl Into<Shape>) -> Result<Tensor> {
    let shape = shape.into();
    let value = |at: usize| ((at + 100 * seed) as f64).powi(2).sin() as f32;
    Tensor::from_iter((0..shape.elem_count()).map(value), &Device::Cpu)?.reshape(shape)
}

fn train(folder: &Path, kill: Option<&str>) -> Result<()> {
    let (comm, mut variables) = (comm_candle::init()?, VarMap::new());
    let builder = VarBuilder::from_varmap(&variables, DType::F32, comm.device());
    let (first, second) = (linear(4, 8, builder.pp("1"))?, linear(8, 2, builder.pp("2"))?);
    let named: HashMap<_, _> = variables.data().lock().unwrap().clone();

    // The other ranks keep candle's random weights, until they get rank 0's.
    let (checkpoint, mut step) = (folder.join("checkpoint"), None);
    if comm.rank() == 0 && checkpoint.exists() {
        variables.load(&checkpoint)?;
        step = safetensors::load(&checkpoint, &Device::Cpu)?.remove("step");
    } else if comm.rank() == 0 {
        named.values().try_for_each(|it| it.set(&values(it.elem_count(), it.shape())?))?;
        step = Some(Tensor::new(0u32, &Device::Cpu)?);
    }
    let start = comm.broadcast(step.as_ref(), 0)?.to_scalar::<u32>()?;
    if comm.rank() == 0 {
        println!("from step {start}");
    }
    let mut parallel = DataParallel::new(&comm, &variables)?;
    let mut optimizer = SGD::new(variables.all_vars(), 0.05)?;

    for step in start..STEPS {
        let x = values(step as usize * comm.size() + comm.rank(), (5, 4))?;
        let prediction = second.forward(&first.forward(&x)?.tanh()?)?;
        let mut grads = mse(&prediction, &x.narrow(1, 0, 2)?)?.backward()?;
        if kill == Some(&format!("{}:{step}", comm.rank())) {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        parallel.average(&mut grads)?;
        optimizer.step(&grads)?;

        if comm.rank() == 0 && ((step + 1) % 3 == 0 || step + 1 == STEPS) {
            let mut saved: HashMap<_, _> =
                named.iter().map(|(name, it)| (&**name, it.as_tensor().clone())).collect();
            saved.insert("step", Tensor::new(step + 1, &Device::Cpu)?);
            safetensors::save(&saved, folder.join("next"))?;
            fs::rename(folder.join("next"), &checkpoint)?;
        }
    }
    Ok(())
}
