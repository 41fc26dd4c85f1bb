//! The command line of `commctl bench`.

use comm_api::{BackendKind, DType, Device};

use super::operation::Operation;
use super::shape::Shape;
use super::sweep::Sweep;

#[derive(clap::Args)]
pub struct Args {
    /// Start this many ranks [default: join the launcher's job]
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::run::rank_count())]
    pub(super) ranks: Option<u16>,
    /// The operations to time [default: all]
    #[arg(value_name = "OP", value_delimiter = ',', ignore_case = true)]
    pub(super) operations: Vec<Operation>,
    /// The same, separated by commas
    #[arg(long, value_delimiter = ',', ignore_case = true, hide_possible_values = true)]
    pub(super) op: Vec<Operation>,
    /// The whole tensor: "(1024,4096)", 1024,4096, 1024x4096 or one number [default: 8 B to 64 MiB]
    #[arg(long, conflicts_with = "Sweep")]
    pub(super) shape: Option<Shape>,
    #[command(flatten)]
    pub(super) sweep: Sweep,
    /// The type of the elements, such as f32, bf16 or int64
    #[arg(short, long, alias = "datatype", default_value = "f32")]
    pub(super) dtype: DType,
    /// Timed calls for each row [default: 5 to 1000, by size]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) iters: Option<u32>,
    /// Calls before the timed ones [default: a tenth as many]
    #[arg(short, long, alias = "warmup_iters", value_name = "ITERS")]
    pub(super) warmup_iters: Option<u32>,
    /// Where the buffers are: cpu, cuda (each rank's own GPU) or cuda:N
    #[arg(long, default_value = "cpu", value_parser = device)]
    pub(super) device: DeviceChoice,
    /// Use this backend or fail, as with COMM_BACKEND [default: the first that all ranks can use]
    #[arg(long, value_name = "NAME")]
    pub(super) backend: Option<BackendKind>,
    /// Print one JSON object instead of a table
    #[arg(long)]
    pub(super) json: bool,
}

/// Where the buffers are.
#[derive(Clone, Copy)]
pub(super) enum DeviceChoice {
    /// Each rank uses its own GPU.
    OwnGpu,
    Given(Device),
}

fn device(text: &str) -> comm_api::Result<DeviceChoice> {
    if text.trim().eq_ignore_ascii_case("cuda") {
        Ok(DeviceChoice::OwnGpu)
    } else {
        Ok(DeviceChoice::Given(text.parse()?))
    }
}
