//! The variables of a model that every rank holds whole.

use std::fmt;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};
use candle_nn::VarMap;

use crate::error::invalid;

/// A `VarMap`, and the variables that it had when training began.
pub(crate) struct Variables {
    map: VarMap,
    sorted: Vec<(String, Tensor)>,
}

impl Variables {
    pub fn of(map: &VarMap) -> Self {
        let variables = map.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
        let mut sorted: Vec<_> =
            variables.into_iter().map(|(name, variable)| (name, variable.into_inner())).collect();
        // The map's own order differs from process to process.
        sorted.sort_by(|(a, _), (b, _)| a.cmp(b));
        Self { map: map.clone(), sorted }
    }

    /// Each variable with its name, in the same order on all ranks.
    pub fn sorted(&self) -> &[(String, Tensor)] {
        &self.sorted
    }

    /// Fails if a variable has been added to the map, or replaced, since training began. Nothing
    /// would keep the ranks' copies of the new variable equal.
    pub fn check_unchanged(&self) -> Result<()> {
        let map = self.map.data().lock().unwrap_or_else(PoisonError::into_inner);
        let is_known = |name: &String, tensor: &Tensor| {
            let Ok(index) = self.sorted.binary_search_by(|(known, _)| known.cmp(name)) else {
                return false;
            };
            let (_, original) = &self.sorted[index];
            original.id() == tensor.id()
        };
        let added = map.iter().filter(|(name, variable)| !is_known(name, variable));
        match added.map(|(name, _)| name).min() {
            None => Ok(()),
            Some(name) => Err(invalid(format!(
                "{name:?} was put in the VarMap after `new`: build the whole model first, or call `new` again"
            ))),
        }
    }
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.sorted.iter().map(|(name, _)| name)).finish()
    }
}

/// Whether `grads` has a gradient for `variable`. Fails if it has one of another dtype, shape or
/// device.
pub(crate) fn has_gradient(grads: &GradStore, name: &str, variable: &Tensor) -> Result<bool> {
    let Some(gradient) = grads.get(variable) else { return Ok(false) };
    let same_layout = gradient.dtype() == variable.dtype() && gradient.dims() == variable.dims();
    if same_layout && gradient.device().same_device(variable.device()) {
        return Ok(true);
    }
    let describe = |it: &Tensor| format!("{:?} {:?} on {:?}", it.dtype(), it.dims(), it.device());
    let expected = describe(variable);
    Err(invalid(format!("{name:?} is {expected}, but its gradient is {}", describe(gradient))))
}
