//! Vector clocks: which stream work is certain to be over before some other work begins.

/// The `tick`th job of a stream.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub stream: usize,
    pub tick: u64,
}

/// For each stream, how many of its jobs are known to have finished.
#[derive(Clone, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    pub fn covers(&self, moment: Moment) -> bool {
        self.0.get(moment.stream).copied().unwrap_or(0) >= moment.tick
    }

    pub fn include(&mut self, moment: Moment) {
        if self.0.len() <= moment.stream {
            self.0.resize(moment.stream + 1, 0);
        }
        self.0[moment.stream] = self.0[moment.stream].max(moment.tick);
    }

    pub fn merge(&mut self, other: &Clock) {
        for (stream, &tick) in other.0.iter().enumerate() {
            self.include(Moment { stream, tick });
        }
    }
}
