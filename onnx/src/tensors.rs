//! The tensors of a model by name, for the ops that rearrange theirs once as the file is read.

use std::collections::HashMap;

use crate::data::Data;

#[derive(Default)]
pub struct Tensors {
    /// Those that the present graph can read.
    pub visible: HashMap<String, Data>,
    /// Those that ops have made. They become initializers of the main graph.
    pub added: Vec<(String, Data)>,
    counts: HashMap<String, usize>,
}

impl Tensors {
    /// Returns its name, which is like `name`.
    pub fn add(&mut self, name: &str, data: Data) -> String {
        let count = self.counts.entry(name.into()).or_default();
        *count += 1;
        // Exporters do not put spaces into names.
        let name =
            if *count == 1 { format!("{name} table") } else { format!("{name} table {count}") };
        self.added.push((name.clone(), data));
        name
    }
}
