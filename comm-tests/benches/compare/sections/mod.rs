//! The comparison's tables, and which cases each of them needs.

mod between_machines;
pub mod leads;
mod messages;
mod one_machine;

use crate::figures::Figures;
use crate::placement::Placement::Near;
use crate::setup::{Case, Link, Setup, Ucx};
use crate::table::MIB;

pub const SIZES: [usize; 6] = [8, 4 << 10, 64 << 10, MIB, 16 * MIB, 64 * MIB];

pub const OPERATIONS: [&str; 5] =
    ["all_reduce", "reduce_scatter", "all_gather", "send_recv", "broadcast"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Section {
    OneMachine,
    Shared,
    AllReduce,
    FarCores,
    Halves,
    Crowded,
    Conveniences,
    Started,
    Scale,
    Messages,
    MessageCosts,
    Ucx,
    NewestUcx,
    Tcp,
    TwoMachines,
    AllReduceBetween,
    SlowLink,
    SlowAllReduce,
    Waking,
}

/// The case of an operation on f32, with as many ranks as `setup` usually has.
fn case(setup: Setup, operation: &'static str, bytes: usize) -> Case {
    let ranks = if matches!(setup, Setup::OursSpanning | Setup::OpenMpiSpanning) { 4 } else { 2 };
    Case { setup, ranks, operation, dtype: "f32", bytes }
}

impl Section {
    pub fn table(self, figures: &Figures) -> String {
        let leads = |setup| leads::table(figures, setup, Near);
        let table = match self {
            Self::OneMachine => leads(Setup::Ours),
            Self::Shared => leads(Setup::OursShared),
            Self::AllReduce => one_machine::all_reduce(figures),
            Self::FarCores => return one_machine::far_cores(figures),
            Self::Halves => one_machine::halves(figures),
            Self::Crowded => one_machine::crowded(figures),
            Self::Conveniences => one_machine::conveniences(figures),
            Self::Started => one_machine::started(figures),
            Self::Scale => one_machine::scale(figures),
            Self::Messages => messages::programs(figures),
            Self::MessageCosts => messages::costs(figures),
            Self::Ucx => leads(Setup::OursUcx(Ucx::Debian, Link::Fast)),
            Self::NewestUcx => leads(Setup::OursUcx(Ucx::Newest, Link::Fast)),
            Self::Tcp => leads(Setup::OursTcp),
            Self::TwoMachines => leads(Setup::OursSpanning),
            Self::AllReduceBetween => between_machines::all_reduce(figures, Link::Fast),
            Self::SlowLink => between_machines::slow_link(figures),
            Self::SlowAllReduce => between_machines::all_reduce(figures, Link::Slow),
            Self::Waking => between_machines::waking(figures),
        };
        table.0
    }
}
