//! Takes the figures that the tables ask for.
//!
//! A shared machine's speed changes from one second to the next. So the setups' jobs all stay up,
//! and run a case straight after one another, in a round.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use crate::messages::Program;
use crate::placement::Placement;
use crate::setup::{Case, Programs, Setup};
use crate::standby::{Reading, Standby};

/// Cases that lack readings in a placement get up to this many times the launches.
const MAX_LAUNCH_FACTOR: usize = 2;

/// Cases up to this size take little time, and get three rounds in each launch.
const SHORT: usize = 1 << 20;

/// A first pass over the tables, with no figures yet, notes which they need.
pub struct Figures {
    rounds: Vec<HashMap<Case, Reading>>,
    /// Cases that must run in one round, and in one placement.
    wanted: RefCell<Vec<(Vec<Case>, Placement)>>,
    /// The round trip that a fifth of all probes beat.
    near: f64,
    quick: bool,
    pub has_gloo: bool,
    /// The plain MPIs that there are.
    pub mpis: Vec<Setup>,
}

fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}

/// Whether `case` runs or sleeps for so long that the cores seldom stay in one placement throughout.
/// All the readings of such a case count, in any placement.
fn outlasts_placement(case: &Case) -> bool {
    case.bytes >= 16 << 20 || case.operation.starts_with("wake_")
}

/// NaN for none.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

impl Figures {
    pub fn new(quick: bool, programs: &Programs) -> Self {
        let intel = programs.intel.as_ref().map(|_| Setup::IntelMpi);
        let mpis = [Setup::OpenMpi, Setup::Mpich].into_iter().chain(intel).collect();
        Self {
            rounds: Vec::new(),
            wanted: RefCell::default(),
            near: 0.0,
            quick,
            has_gloo: programs.python.is_some(),
            mpis,
        }
    }

    /// The median over the rounds to three significant digits, or NaN if the case never ran wholly in
    /// `placement`.
    pub fn get(&self, placement: Placement, case: Case) -> f64 {
        let figure = median(self.want(placement, &[case]).iter().map(|figures| figures[0]));
        format!("{figure:.2e}").parse().unwrap_or(f64::NAN)
    }

    /// The figure of `over` divided by that of `under`. The two are measured in the same rounds.
    pub fn ratio(&self, placement: Placement, over: Case, under: Case) -> f64 {
        self.want(placement, &[over, under]);
        self.get(placement, over) / self.get(placement, under)
    }

    /// The usual round trip in `placement`, or NaN if the cores were never so placed.
    pub fn round_trip(&self, placement: Placement) -> f64 {
        median(self.round_trips().filter(|&trip| Placement::of(trip, self.near) == placement))
    }

    fn round_trips(&self) -> impl Iterator<Item = f64> {
        let readings = self.rounds.iter().flat_map(HashMap::values);
        readings.flat_map(|reading| reading.round_trips.iter().copied())
    }

    fn want(&self, placement: Placement, cases: &[Case]) -> Vec<Vec<f64>> {
        let largest = |case: &Case| match Program::named(case.operation) {
            _ if !self.quick => usize::MAX,
            Some(Program::Solver) => 8,
            Some(Program::Pipeline) => usize::MAX,
            Some(_) => 200,
            None => 64 << 10,
        };
        let cut = |case: &Case| Case { bytes: case.bytes.min(largest(case)), ..*case };
        let cases: Vec<Case> = cases.iter().map(cut).collect();
        let found = self.taken_in(placement, &cases);
        self.wanted.borrow_mut().push((cases, placement));
        found
    }

    /// The figures of `cases`, from each round that ran them all in `placement`.
    fn taken_in(&self, placement: Placement, cases: &[Case]) -> Vec<Vec<f64>> {
        let figure_in = |round: &HashMap<Case, Reading>, case: &Case| {
            let reading = round.get(case)?;
            let fits = |&trip: &f64| Placement::of(trip, self.near) == placement;
            let counts = outlasts_placement(case) || reading.round_trips.iter().all(fits);
            counts.then_some(reading.figure)
        };
        let figures_in = |round| cases.iter().map(|case| figure_in(round, case)).collect();
        self.rounds.iter().filter_map(figures_in).collect()
    }

    pub fn measure(&mut self, programs: &Programs, launches: usize) {
        let wanted = self.wanted.take();
        for launch in 1..=if self.quick { 1 } else { MAX_LAUNCH_FACTOR * launches } {
            let has_been_far = !self.round_trip(Placement::Far).is_nan();
            let lacks = |(cases, placement): &(Vec<Case>, Placement)| {
                let enough = launches.div_ceil(2) * self.rounds_for(&cases[0]);
                (*placement == Placement::Near || has_been_far)
                    && self.taken_in(*placement, cases).len() < enough
            };
            let due = wanted.iter().filter(|wanted| launch <= launches || lacks(wanted));
            let rounds = into_rounds(due.flat_map(|(cases, _)| cases));
            if rounds.is_empty() {
                break;
            }
            eprintln!("launch {launch}: {} cases", rounds.iter().flatten().count());
            self.run_launch(programs, rounds, launch);
            self.near = quantile(self.round_trips(), 0.2);
        }
    }

    fn rounds_for(&self, case: &Case) -> usize {
        let is_long =
            matches!(Program::named(case.operation), Some(Program::Pending | Program::Exchange));
        let is_long = is_long || case.operation.starts_with("pending_");
        if case.bytes <= SHORT && !is_long && case.ranks == 2 && !self.quick { 3 } else { 1 }
    }

    fn run_launch(&mut self, programs: &Programs, rounds: Vec<Vec<Case>>, launch: usize) {
        let start = |case: &Case| programs.start(case.setup, case.ranks);
        for alike in rounds.chunk_by(|a, b| a[0].ranks == b[0].ranks) {
            let mut jobs = HashMap::new();
            for case in alike.iter().flatten().filter(|case| !case.measures_memory()) {
                jobs.entry(case.setup).or_insert_with(|| start(case));
            }
            let mut run = |case: &Case| {
                // Memory is measured in a process that has done nothing else.
                let mut fresh = case.measures_memory().then(|| start(case));
                let job = fresh.as_mut().or(jobs.get_mut(&case.setup));
                let reading = job.expect("a job").run(&case.spec(self.quick));
                fresh.into_iter().for_each(Standby::finish);
                (*case, reading)
            };
            let mut taken = Vec::new();
            for round in alike {
                for turn in launch..launch + self.rounds_for(&round[0]) {
                    taken.push(match turn % 2 {
                        0 => round.iter().rev().map(&mut run).collect(),
                        _ => round.iter().map(&mut run).collect(),
                    });
                }
            }
            self.rounds.extend(taken);
            jobs.into_values().for_each(Standby::finish);
        }
    }
}

/// Groups the cases that are compared with each other, keeping their order.
fn into_rounds<'a>(cases: impl Iterator<Item = &'a Case>) -> Vec<Vec<Case>> {
    let mut rounds = BTreeMap::<_, Vec<Case>>::new();
    for &case in cases {
        let is_limit = ["add", "copy"].contains(&case.operation);
        let operation = if is_limit { "all_reduce" } else { case.operation };
        let round = rounds.entry((case.ranks, case.bytes, operation)).or_default();
        if !round.contains(&case) {
            round.push(case);
        }
    }
    rounds.into_values().collect()
}
