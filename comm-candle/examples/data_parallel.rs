//! Fits a line on any number of ranks: `commctl run -n 3 -- data_parallel`.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, linear, loss::mse};

fn main() -> Result<()> {
    let comm = comm_candle::init()?; // comm.device() is this rank's GPU, or the CPU
    let variables = VarMap::new();
    let model = linear(1, 1, VarBuilder::from_varmap(&variables, DType::F32, comm.device()))?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.1)?;
    let own_batch = || Tensor::randn(0f32, 1.0, (32, 1), comm.device());

    let mut parallel = comm_candle::DataParallel::new(&comm, &variables)?; // rank 0's weights
    for _ in 0..300 {
        let x = own_batch()?;
        let mut grads = mse(&model.forward(&x)?, &(&x * 3.0)?)?.backward()?;
        parallel.average(&mut grads)?;
        optimizer.step(&grads)?;
    }

    comm.synchronize()?;
    let slope = model.weight().flatten_all()?.to_vec1::<f32>()?[0];
    println!("rank {} has found a slope of {slope:.3}", comm.rank());
    assert!((slope - 3.0).abs() < 0.05);
    Ok(())
}
