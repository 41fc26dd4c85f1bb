//! Takes the figures that the tables ask for, in alternating rounds.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::contestant::{Case, Programs, Reading};
use crate::placement::Placement;

/// Cases that lack readings in a placement get up to this many times the rounds.
const PATIENCE: usize = 3;

/// Figures by case. A first pass over the tables, with none yet, notes which they need.
pub struct Figures {
    readings: HashMap<Case, Vec<Reading>>,
    wanted: RefCell<Vec<(Case, Placement)>>,
    /// The round trip that only one probe in fifty beats.
    nearest: f64,
    quick: bool,
    pub has_gloo: bool,
}

fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}

/// NaN for none.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

impl Figures {
    pub fn new(quick: bool, has_gloo: bool) -> Self {
        let (readings, wanted, nearest) = Default::default();
        Self { readings, wanted, nearest, quick, has_gloo }
    }

    pub fn get(&self, case: Case) -> f64 {
        self.get_in(Placement::Near, case)
    }

    /// NaN if the case never ran wholly in that placement.
    pub fn get_in(&self, placement: Placement, case: Case) -> f64 {
        let case = if self.quick { Case { bytes: case.bytes.min(64 << 10), ..case } } else { case };
        if !self.wanted.borrow().contains(&(case, placement)) {
            self.wanted.borrow_mut().push((case, placement));
        }
        median(self.taken_in(placement, case))
    }

    /// The usual round trip in `placement`, or NaN if the cores were never so placed.
    pub fn round_trip(&self, placement: Placement) -> f64 {
        median(self.round_trips().filter(|&trip| Placement::of(trip, self.nearest) == placement))
    }

    fn round_trips(&self) -> impl Iterator<Item = f64> {
        self.readings.values().flatten().flat_map(|reading| reading.round_trips.iter().copied())
    }

    fn taken_in(&self, placement: Placement, case: Case) -> impl Iterator<Item = f64> {
        let fits = move |&trip: &f64| Placement::of(trip, self.nearest) == placement;
        let readings = self.readings.get(&case).into_iter().flatten();
        readings.filter(move |reading| reading.round_trips.iter().all(fits)).map(|r| r.figure)
    }

    pub fn measure(&mut self, programs: &Programs, rounds: usize) {
        let wanted = self.wanted.take();
        for round in 1..=if self.quick { 1 } else { PATIENCE * rounds } {
            let has_been_far = !self.round_trip(Placement::Far).is_nan();
            let lacks = |&&(case, placement): &&(Case, Placement)| {
                (placement == Placement::Near || has_been_far)
                    && self.taken_in(placement, case).count() < rounds.div_ceil(2)
            };
            let due = wanted.iter().filter(|wanted| round <= rounds || lacks(wanted));
            let mut jobs = into_jobs(due.map(|&(case, _)| case));
            if jobs.is_empty() {
                break;
            } else if round % 2 == 0 {
                jobs.reverse();
            }
            eprintln!("round {round}: {} cases", jobs.iter().flatten().count());
            for job in jobs {
                for (case, reading) in job.iter().zip(programs.run(&job, self.quick)) {
                    self.readings.entry(*case).or_default().push(reading);
                }
            }
            self.nearest = quantile(self.round_trips(), 0.02);
        }
    }
}

/// Groups the cases that one job can run. Memory is measured in a process that has done nothing else.
fn into_jobs(cases: impl Iterator<Item = Case>) -> Vec<Vec<Case>> {
    let job_of = |case: &Case| {
        (case.contestant, case.ranks, (case.operation == "memory").then_some(case.bytes))
    };
    let mut jobs: Vec<Vec<Case>> = Vec::new();
    for case in cases {
        match jobs.iter_mut().find(|job| job_of(&job[0]) == job_of(&case)) {
            Some(job) if job.contains(&case) => {}
            Some(job) => job.push(case),
            None => jobs.push(vec![case]),
        }
    }
    jobs
}
