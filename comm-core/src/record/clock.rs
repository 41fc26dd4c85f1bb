//! A clock that is cheap enough to read twice in a call that takes 100 ns.
//!
//! The clock is the CPU's time-stamp counter if the counter ticks at a steady rate, and otherwise
//! the system's monotonic clock. Ticks are converted to time only when a trace or the metrics are
//! read, at the average rate since the first tick.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// The moment of the first tick. `counter` is `None` if the CPU's counter is not used.
struct Origin {
    counter: Option<u64>,
    instant: Instant,
}

static ORIGIN: LazyLock<Origin> = LazyLock::new(|| {
    let counter = if counter_is_steady() { Some(counter()) } else { None };
    Origin { counter, instant: Instant::now() }
});

/// Returns true if the CPU reports an invariant time-stamp counter.
#[cfg(target_arch = "x86_64")]
fn counter_is_steady() -> bool {
    use std::arch::x86_64::__cpuid;
    const HIGHEST_LEAF: u32 = 0x8000_0000;
    const POWER_LEAF: u32 = 0x8000_0007;
    const INVARIANT_COUNTER: u32 = 1 << 8;
    __cpuid(HIGHEST_LEAF).eax >= POWER_LEAF && __cpuid(POWER_LEAF).edx & INVARIANT_COUNTER != 0
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn counter() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
fn counter_is_steady() -> bool {
    false
}

#[cfg(not(target_arch = "x86_64"))]
fn counter() -> u64 {
    0
}

/// A moment, or the span between two, in the clock's own unit.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tick(u64);

impl Tick {
    #[inline]
    pub fn now() -> Self {
        match ORIGIN.counter {
            Some(origin) => Self(counter().saturating_sub(origin)),
            None => Self(ORIGIN.instant.elapsed().as_nanos() as u64),
        }
    }

    pub fn count(self) -> u64 {
        self.0
    }

    /// A number that changes every 2^26 ticks, which is 15 to 70 ms on clocks of 1 to 4.5 GHz.
    #[inline]
    pub fn period(self) -> u64 {
        self.0 >> 26
    }

    #[inline]
    pub fn since(self, earlier: Self) -> Self {
        Self(self.0.saturating_sub(earlier.0))
    }

    #[inline]
    pub fn add(&mut self, span: Self) {
        self.0 = self.0.saturating_add(span.0);
    }
}

/// Converts ticks to time, at the rate measured when this value was made.
pub(crate) struct Scale {
    now: Tick,
    unix_now: Duration,
    seconds_per_tick: f64,
}

impl Scale {
    pub fn now() -> Self {
        let now = Tick::now();
        let seconds_per_tick = ORIGIN.instant.elapsed().as_secs_f64() / now.0.max(1) as f64;
        // A system clock that is set before 1970 counts as zero.
        let unix_now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { now, unix_now, seconds_per_tick }
    }

    pub fn duration(&self, span: Tick) -> Duration {
        // The conversion fails only if the span is too long for a `Duration`.
        Duration::try_from_secs_f64(span.0 as f64 * self.seconds_per_tick).unwrap_or_default()
    }

    /// Converts `moment` to nanoseconds since 1970, by counting back from the present.
    pub fn unix_nanos(&self, moment: Tick) -> u128 {
        let age = self.duration(self.now.since(moment));
        self.unix_now.saturating_sub(age).as_nanos()
    }
}
