//! The state of an optimizer that runs in a store. Checkpoints hold it as variables, under the
//! names that the same optimizer gives them in a graph. No computation reads these.

use std::collections::BTreeMap;

use hetr_graph::Array;
use hetr_runtime::internal::TransformerExt;
use hetr_runtime::{Result, Tensor, Transformer};

use super::Exchanged;

/// That of one parameter, by names such as `adam.m`.
pub type State = BTreeMap<String, Array>;

/// The name in a [`State`] of the f32 value of a 16-bit parameter.
pub const MASTER: &str = "master";

impl<'g> Exchanged<'g, '_> {
    /// Adds those variables to the graph, and returns them.
    pub fn declare_remote_state(&mut self) -> Vec<Tensor<'g>> {
        let Some(optimizer) = self.exchange.remote_optimizer() else { return Vec::new() };
        let declare = |(&w, &wide): (&Tensor<'g>, &Tensor<'g>)| {
            let (g, scope) = (w.graph(), format!("{}.{}", optimizer.name(), w.name()));
            let variables = || {
                let state = |name: &str, like: Tensor<'g>| like.graph().state(name, like);
                let pairs = optimizer.step(&w.name(), [wide, wide], state);
                let named = |&[variable, _]: &[Tensor<'g>; 2]| {
                    let name = variable.name();
                    let own = name.rsplit('.').next().unwrap_or_default();
                    (format!("{}.{own}", optimizer.name()), variable)
                };
                let master =
                    (w.dtype() != wide.dtype()).then(|| (MASTER.into(), state(MASTER, wide)));
                pairs[1..].iter().map(named).chain(master).collect()
            };
            g.following(w, || g.scope(&scope, variables))
        };
        self.remote = self.parameters.iter().zip(&self.inputs).map(declare).collect();
        self.remote.iter().flatten().map(|&(_, variable)| variable).collect()
    }

    /// Brings them up to date.
    pub fn fetch_remote_state(&mut self, hetr: &Transformer) -> Result<()> {
        for (parameter, variables) in self.remote.iter().enumerate() {
            if variables.is_empty() {
                continue;
            }
            let with_master = variables.iter().any(|(name, _)| name == MASTER);
            let mut state = self.exchange.remote_state(parameter, with_master)?;
            for (name, variable) in variables {
                if let Some(value) = state.remove(name) {
                    hetr.session()?.set(&variable.name(), value)?;
                }
            }
        }
        Ok(())
    }

    /// Their values, for each parameter.
    pub fn remote_state(&self, hetr: &Transformer) -> Result<Vec<State>> {
        let read =
            |(name, variable): &(String, Tensor<'_>)| Ok((name.clone(), hetr.array(*variable)?));
        self.remote.iter().map(|variables| variables.iter().map(read).collect()).collect()
    }
}
