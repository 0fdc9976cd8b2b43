//! From the feeds of a call to its binding.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Binding, Dim, Feed, Function, InputError, SourceOpId};

impl Function {
    /// Checks `feeds` against the inputs, and reads the open lengths from them. Inputs of the graph
    /// that this function does not read may be fed too.
    pub fn binding(&self, feeds: &[Feed<'_>]) -> Result<Binding, InputError> {
        let model = &self.model;
        let name = |id: SourceOpId| model.entry(id).external_name().unwrap_or_default();
        let mut by_name = BTreeMap::new();
        for feed in feeds {
            if !model.externals.get(feed.name()).is_some_and(|&id| model.entry(id).is_input()) {
                let known = self.inputs.iter().map(|&id| name(id).to_owned()).collect();
                return Err(InputError::Unknown { name: feed.name().into(), known });
            } else if by_name.insert(feed.name(), feed).is_some() {
                return Err(InputError::Repeated(feed.name().into()));
            }
        }
        let feed_of = |id: SourceOpId| by_name.get(name(id)).copied();

        if let Some(&id) = self.inputs.iter().find(|&&id| feed_of(id).is_none()) {
            return Err(InputError::Missing {
                name: name(id).into(),
                expected: model.describe(id),
            });
        }

        // The inputs that are read come first, so that only they can be blamed for a mismatch.
        let mut binding = Binding::new();
        let unread = feeds.iter().map(|feed| &model.externals[feed.name()]);
        for (&id, feed) in
            self.inputs.iter().chain(unread).filter_map(|id| Some((id, feed_of(*id)?)))
        {
            let axes = &model.entry(id).axes;
            for (&axis, &len) in
                axes.iter().zip(feed.shape()).filter(|_| axes.len() == feed.shape().len())
            {
                let name = model.open_name(axis).filter(|name| self.open_axes.contains(name));
                if let Some(name) = name.filter(|name| !binding.lengths.contains_key(*name)) {
                    binding.lengths.insert(name.clone(), len);
                }
            }
        }
        let lengths = model.resolve(&binding);
        for (&id, feed) in self.inputs.iter().filter_map(|id| Some((id, feed_of(*id)?))) {
            let ty = model.entry(id).ty(&lengths);
            let (dtype, shape) = (feed.dtype(), feed.shape());
            let fits = |(dim, &len): (&Dim, _)| dim.is_open() || dim.len == len;
            if dtype != ty.dtype || shape.len() != ty.rank() || !ty.dims.iter().zip(shape).all(fits)
            {
                let (name, expected) = (name(id).into(), ty.describe(&model.axis_names));
                return Err(InputError::Mismatch { name, expected, dtype, shape: shape.into() });
            }
            if model.deciding.contains(&id) {
                let whole: Vec<_> = shape.iter().map(|&len| 0..len).collect();
                let value = feed.to_array(&whole, &ty.with_shape(shape.iter().copied()))?;
                binding.values.insert(id, Arc::new(value));
            }
            binding.shapes.extend(ty.has_open_axis().then(|| (id, shape.to_vec())));
        }
        Ok(binding)
    }
}
