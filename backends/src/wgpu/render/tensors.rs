//! How a shader reaches its tensors.
//!
//! WGSL has no pointers and no bytes, and a binding may be far smaller than a tensor. So each tensor
//! gets functions that find an element's page, bound as an array of the right *cell*. Where a tensor
//! starts in its first page is an argument, so equal layers share a pipeline.

use hetr_graph::DType;
use hetr_graph::program::{Repeat, Storage, View};
use indexmap::{IndexMap, IndexSet};

use super::scalar::{decoded, encoded, mask, ty};

/// What every driver allows, less the zero that `exact` needs.
pub const MAX_ARGUMENTS: usize = 31;

/// A pack is four neighbours.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Load,
    Store,
    LoadPack,
    StorePack,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Cell {
    /// Of so many words.
    Plain(usize),
    /// A word of which other threads may write other bytes.
    Atomic,
}

struct Tensor {
    /// The offset of its last element.
    last: usize,
    /// By [`Access`].
    uses: [bool; 4],
}

#[derive(Default)]
pub struct Tensors(IndexMap<(Storage, usize, DType), Tensor>);

/// Where something is in each round of the loops around it.
#[derive(Clone, Debug)]
pub struct Start {
    first: usize,
    /// What a round adds, from the outermost loop on.
    steps: Vec<usize>,
}

impl Start {
    /// The storage under any cursors, the byte that `offset` is in it, and how far that may move on.
    pub fn of(mut storage: Storage, offset: usize, loops: &[Repeat]) -> (Storage, Self, usize) {
        let (mut start, mut reach) = (Self { first: offset, steps: vec![0; loops.len()] }, 0);
        for (depth, repeat) in loops.iter().enumerate().rev() {
            let Some(cursor) = repeat.cursor(storage) else { continue };
            start.steps[depth] = if repeat.rounds > 1 { cursor.step() } else { 0 };
            start.first += cursor.slices.view.offset;
            reach += (repeat.rounds - 1) * start.steps[depth];
            storage = cursor.slices.view.storage;
        }
        (storage, start, reach)
    }

    pub fn fixed(first: usize) -> Self {
        Self { first, steps: Vec::new() }
    }

    pub fn at(&self, positions: &[usize]) -> usize {
        self.first + self.steps.iter().zip(positions).map(|(step, at)| step * at).sum::<usize>()
    }
}

/// A page of a storage.
pub type Page = (Storage, usize);

/// The declarations for the tensors of a shader.
pub struct Bound {
    pub text: String,
    /// Each binding, and whether it is written.
    pub bindings: Vec<(Page, bool)>,
    /// The greatest offset of an element, in any round.
    pub largest: usize,
}

impl Tensors {
    /// The name of the function that takes an offset of at most `last`, and any value to store.
    pub fn accessor(&mut self, access: Access, view: &View, last: usize) -> String {
        let entry = self.0.entry((view.storage, view.offset, view.dtype));
        let number = entry.index();
        let tensor = entry.or_insert(Tensor { last, uses: [false; 4] });
        (tensor.last, tensor.uses[access as usize]) = (tensor.last.max(last), true);
        format!("{}_{number}", ["load", "store", "load_pack", "store_pack"][access as usize])
    }

    /// Adds the starts of the tensors to `arguments`, as far as there is room.
    pub fn bind(&self, page_bytes: usize, loops: &[Repeat], arguments: &mut Vec<Start>) -> Bound {
        let (mut text, mut bindings, mut written) =
            (String::new(), IndexSet::new(), IndexSet::new());
        let mut largest = 0;
        // Those that move cannot be literals.
        let mut tensors = Vec::from_iter(self.0.iter().enumerate());
        tensors.sort_by_key(|(_, ((storage, ..), _))| !matches!(storage, Storage::Cursor(_)));
        for (number, (&(storage, offset, dtype), Tensor { last, uses })) in tensors {
            let (storage, mut start, reach) = Start::of(storage, offset, loops);
            let end = start.first + reach + last * dtype.size();
            largest = largest.max(reach / dtype.size() + last);
            let pages = start.first / page_bytes..end / page_bytes + 1;
            start.first %= page_bytes;
            [&mut start.first]
                .into_iter()
                .chain(&mut start.steps)
                .for_each(|bytes| *bytes /= dtype.size());
            let first = match arguments.len() < MAX_ARGUMENTS {
                true => format!("arguments.a{}", arguments.len()),
                false => format!("{}u", start.first),
            };
            arguments.extend((arguments.len() < MAX_ARGUMENTS).then_some(start));

            let [loads, stores, loads_packs, stores_packs] = *uses;
            if stores || stores_packs {
                written.extend(pages.clone().map(|page| (storage, page)));
            }
            // A compiler may take bindings to be apart, so what is written is reached in one way.
            let is_mixed = stores || stores_packs && loads;
            let has_packs = dtype.size() < 8 && !is_mixed;
            let single = match dtype.size() {
                1 | 2 if stores || stores_packs => Cell::Atomic,
                size => Cell::Plain(size.div_ceil(4)),
            };
            let accessors = Accessors { number, dtype, first };
            let mut reach = |cell: Cell, statement: &dyn Fn(&str) -> String| {
                let cells = page_bytes / if let Cell::Plain(words) = cell { 4 * words } else { 4 };
                let of_page = |page: usize| {
                    let (binding, _) = bindings.insert_full(((storage, page), cell));
                    let before = (page - pages.start) * cells;
                    let statement = statement(&format!("memory{binding}[cell - {before}u]"));
                    match page + 1 < pages.end {
                        true => format!("if cell < {}u {{ {statement} }} else ", before + cells),
                        false => format!("{{ {statement} }}"),
                    }
                };
                String::from_iter(pages.clone().map(of_page))
            };
            if loads || loads_packs && !has_packs {
                text += &accessors.load(single, &mut reach);
            }
            if stores || stores_packs && !has_packs {
                text += &accessors.store(single, &mut reach);
            }
            if loads_packs {
                text += &accessors.load_pack(has_packs, &mut reach);
            }
            if stores_packs {
                text += &accessors.store_pack(has_packs, &mut reach);
            }
        }
        for (number, (page, cell)) in bindings.iter().enumerate() {
            let mode = if written.contains(page) { "read_write" } else { "read" };
            text += &format!(
                "@group(0) @binding({number}) var<storage, {mode}> memory{number}: array<{}>;\n",
                cell.ty()
            );
        }
        Bound {
            text,
            largest,
            bindings: bindings.iter().map(|(page, _)| (*page, written.contains(page))).collect(),
        }
    }
}

impl Cell {
    fn ty(self) -> String {
        match self {
            Self::Plain(1) => "u32".into(),
            Self::Plain(words) => format!("vec{words}<u32>"),
            Self::Atomic => "atomic<u32>".into(),
        }
    }
}

/// Gives the code that applies a statement to the cell with the number `cell`.
type Reach<'a> = &'a mut dyn FnMut(Cell, &dyn Fn(&str) -> String) -> String;

/// Writes the functions of one tensor.
struct Accessors {
    number: usize,
    dtype: DType,
    /// Its first element, from the start of its first page.
    first: String,
}

impl Accessors {
    /// Defines the `cell` of an offset and, for a part of a word, its `shift`.
    fn locate(&self, elements_per_cell: usize) -> String {
        format!(
            "let at = {} + offset; let cell = at / {elements_per_cell}u; let shift = at % {elements_per_cell}u * {}u;",
            self.first,
            8 * self.dtype.size()
        )
    }

    fn load(&self, cell: Cell, reach: Reach) -> String {
        let Self { number, dtype, .. } = *self;
        let (own, read) = match cell {
            Cell::Atomic => {
                ("u32".into(), reach(cell, &|place| format!("bits = atomicLoad(&{place});")))
            }
            _ => (cell.ty(), reach(cell, &|place| format!("bits = {place};"))),
        };
        let value =
            decoded(dtype, if dtype.size() == 8 { "joined(bits)" } else { "bits >> shift" });
        let locate = self.locate(4usize.div_ceil(dtype.size()));
        format!(
            "fn load_{number}(offset: u32) -> {} {{ {locate} var bits: {own}; {read} return {value}; }}\n",
            ty(dtype)
        )
    }

    fn store(&self, cell: Cell, reach: Reach) -> String {
        let Self { number, dtype, .. } = *self;
        let bits = encoded(dtype, "x");
        let write = reach(cell, &|place| match cell {
            Cell::Atomic => format!(
                "atomicAnd(&{place}, ~({:#x}u << shift)); atomicOr(&{place}, {bits} << shift);",
                mask(dtype)
            ),
            Cell::Plain(1) => format!("{place} = {bits};"),
            Cell::Plain(_) => format!("{place} = halved({bits});"),
        });
        let locate = self.locate(4usize.div_ceil(dtype.size()));
        format!("fn store_{number}(offset: u32, x: {}) {{ {locate} {write} }}\n", ty(dtype))
    }

    /// The word of a pack that has element `e`, and where in it that starts.
    fn place(&self, e: usize) -> (String, usize) {
        let bit = 8 * self.dtype.size() * e;
        (
            if self.dtype.size() == 1 { "bits".into() } else { format!("bits[{}]", bit / 32) },
            bit % 32,
        )
    }

    fn load_pack(&self, is_whole: bool, reach: Reach) -> String {
        let (Self { number, dtype, .. }, cell) = (self, Cell::Plain(self.dtype.size()));
        let element = |e| match (is_whole, self.place(e)) {
            (true, (word, shift)) => decoded(*dtype, &format!("{word} >> {shift}u")),
            _ => format!("load_{number}(offset + {e}u)"),
        };
        let mut read = || {
            format!(
                "{} var bits: {}; {}",
                self.locate(4),
                cell.ty(),
                reach(cell, &|place| format!("bits = {place};"))
            )
        };
        let (read, all) =
            (if is_whole { read() } else { String::new() }, [0, 1, 2, 3].map(element).join(", "));
        format!(
            "fn load_pack_{number}(offset: u32) -> vec4<{}> {{ {read} return vec4({all}); }}\n",
            ty(*dtype)
        )
    }

    fn store_pack(&self, is_whole: bool, reach: Reach) -> String {
        let (Self { number, dtype, .. }, cell) = (self, Cell::Plain(self.dtype.size()));
        let element = |e| match (is_whole, self.place(e)) {
            (true, (word, shift)) => {
                format!("{word} |= {} << {shift}u;", encoded(*dtype, &format!("x[{e}]")))
            }
            _ => format!("store_{number}(offset + {e}u, x[{e}]);"),
        };
        let mut body = [0, 1, 2, 3].map(element).join(" ");
        if is_whole {
            let write = reach(cell, &|place| format!("{place} = bits;"));
            body = format!("{} var bits: {}; {body} {write}", self.locate(4), cell.ty());
        }
        format!("fn store_pack_{number}(offset: u32, x: vec4<{}>) {{ {body} }}\n", ty(*dtype))
    }
}
