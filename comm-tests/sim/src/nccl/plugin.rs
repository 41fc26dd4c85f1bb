//! The network plugin that `NCCL_NET_PLUGIN` names, for when it is loaded and when it is lost.

use std::sync::Mutex;

use super::VERSION;
use crate::control::add;

struct State {
    users: usize,
    is_forgotten: bool,
}

static STATE: Mutex<State> = Mutex::new(State { users: 0, is_forgotten: false });

/// One communicator's use of the plugin.
pub struct Plugin;

impl Plugin {
    /// `None` means that the communicator falls back to sockets, in silence.
    pub fn load() -> Option<Self> {
        let mut state = STATE.lock().unwrap();
        if state.is_forgotten || std::env::var_os("NCCL_NET_PLUGIN").is_none() {
            return None;
        }
        state.users += 1;
        add("on-plugin", 1);
        Some(Self)
    }
}

impl Drop for Plugin {
    /// `ncclNetPluginUnload` of these versions clears the plugin's name along with its state.
    fn drop(&mut self) {
        let mut state = STATE.lock().unwrap();
        state.users -= 1;
        state.is_forgotten = state.users == 0 && (22803..=22907).contains(&*VERSION);
    }
}
