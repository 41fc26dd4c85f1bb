//! The objection to a backend that this program was built without.

/// Returns the objection, which tells the user which `feature` to turn on.
#[allow(dead_code, reason = "a build with every backend has no use for it")]
pub(super) fn not_built<T>(feature: &str) -> Result<T, String> {
    Err(format!("this program was built without it; turn on the {feature} feature"))
}
