//! The reason to give for not using a backend that this program was built without.

/// Returns that reason as an error. On Linux it tells the user which `feature` to turn on.
#[allow(dead_code, reason = "a build with every backend has no use for it")]
pub(super) fn not_built<T>(feature: &str) -> Result<T, String> {
    if !crate::os::JOINS_PROCESSES {
        return Err("it needs Linux".to_owned());
    }
    Err(format!("this program was built without it; turn on the {feature} feature"))
}
