//! A fused kernel may use more variables than a shader has bindings. Some then go through scratch.

use hetr_graph::program::{Fused, Instr, Storage, View};
use indexmap::IndexMap;

use super::Renderer;

/// A page can be bound as this many kinds of cell.
const MAX_CELLS: usize = 4;
/// Scratch may lie in two pages.
const SCRATCH_BINDINGS: usize = 2 * MAX_CELLS;

/// That of a view, without the axes along which it repeats.
fn distinct(shape: &[usize], view: &View) -> Vec<usize> {
    shape
        .iter()
        .zip(&view.strides)
        .map(|(&len, &stride)| if stride == 0 { 1 } else { len })
        .collect()
}

impl Renderer {
    /// Renders `kernel` by way of copies, and says so, if it might need too many bindings.
    pub(super) fn staged(&mut self, kernel: &Fused) -> bool {
        let mut kernel = kernel.clone();
        let Fused { shape, values, stores, .. } = &mut kernel;
        let loads = values.iter_mut().filter_map(|value| match &mut value.instr {
            Instr::Load(view) => Some((view, false)),
            _ => None,
        });
        let mut views =
            Vec::from_iter(loads.chain(stores.iter_mut().map(|store| (&mut store.view, true))));
        // The largest keep their bindings.
        views.sort_by_key(|(view, _)| std::cmp::Reverse(view.span(shape).len()));
        let (mut cells, mut moved) = (IndexMap::<_, usize>::new(), Vec::new());
        let room = self.target.max_bindings - SCRATCH_BINDINGS;
        for (view, is_stored) in views {
            let (bytes, page) = (view.span(shape), self.target.page_bytes);
            let pages = bytes.start / page..=bytes.end.saturating_sub(1).max(bytes.start) / page;
            // A cursor also needs one of the few arguments.
            let own = matches!(view.storage, Storage::Cursor(_)).then_some(view.offset);
            let is_scratch = view.storage == Storage::Arena && bytes.start >= self.room.taken.start;
            let keys = pages.filter(|_| !is_scratch).map(|page| (view.storage, page, own));
            let more = keys.clone().filter(|key| cells.get(key) != Some(&MAX_CELLS)).count();
            if more == 0 || bytes.len() > page / 2 || cells.values().sum::<usize>() + more <= room {
                keys.for_each(|key| {
                    let count = cells.entry(key).or_default();
                    *count = MAX_CELLS.min(*count + 1);
                });
                continue;
            }
            let shape = distinct(shape, view);
            let mut twin = self.room.take(view.dtype, &shape);
            twin.strides
                .iter_mut()
                .zip(&shape)
                .for_each(|(stride, &len)| *stride *= usize::from(len > 1));
            moved.push((shape, std::mem::replace(view, twin.clone()), twin, is_stored));
        }
        if moved.is_empty() {
            return false;
        }
        let (stored, loaded): (Vec<_>, Vec<_>) = moved.into_iter().partition(|own| own.3);
        loaded.iter().for_each(|(shape, view, twin, _)| self.copy(shape, view, twin));
        self.fused(&kernel);
        stored.iter().for_each(|(shape, view, twin, _)| self.copy(shape, twin, view));
        true
    }
}
