//! Named notes in a folder, by which ranks and their test keep in step without the library.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Pid;

/// Longer than anything takes on a busy machine, and far shorter than the default deadline.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// The mark of a rank that has panicked, after which none is waited for.
pub const PANICKED: &str = "panicked";

/// Polls until `look` finds something.
pub fn eventually<T>(look: impl FnMut() -> Option<T>) -> Option<T> {
    comm_tests::harness::within(PATIENCE, look)
}

#[derive(Clone)]
pub struct Marks(pub PathBuf);

impl Marks {
    pub fn write(&self, name: impl Display, text: impl Display) {
        let draft = self.0.join(format!("{name}.draft"));
        fs::write(&draft, text.to_string()).unwrap();
        fs::rename(draft, self.0.join(name.to_string())).unwrap();
    }

    pub fn set(&self, name: impl Display) {
        self.write(name, "");
    }

    pub fn read(&self, name: impl Display) -> Option<String> {
        fs::read_to_string(self.0.join(name.to_string())).ok()
    }

    #[track_caller]
    pub fn wait(&self, name: impl Display) -> String {
        let look = || self.read(&name).map(Some).or_else(|| self.read(PANICKED).map(|_| None));
        eventually(look).flatten().unwrap_or_else(|| panic!("no mark `{name}` came"))
    }

    /// The process of a rank, once it has started.
    pub fn pid(&self, rank: usize) -> Pid {
        Pid::from_raw(self.wait(format!("pid.{rank}")).parse().unwrap()).unwrap()
    }
}
