//! How a fused kernel's index space is cut into tiles that fit the first-level cache.
//!
//! A tile has rows and columns, and vectors run along a row. The cut follows from shape and strides
//! alone, so the order of a reduction does too.

use hetr_graph::program::{Fused, FusionKind};

/// The elements of a tile, unless one row of [`FusionKind::Rows`] has more.
const TILE_ELEMENTS: usize = 1024;
/// A tile in which some operand is transposed has several cache lines along both axes.
const TRANSPOSED_ELEMENTS: usize = 2048;
const TRANSPOSED_COLUMNS: usize = 32;
/// Along an axis shorter than this, vectors would be mostly empty.
const MIN_COLUMNS: usize = 4;

/// One or several merged axes of the index space.
#[derive(Clone)]
pub struct Axis {
    pub len: usize,
    pub reduced: bool,
    /// One for each access: a load, an index or a store.
    strides: Vec<usize>,
}

/// How one access moves within a tile. A stride is zero if it cannot matter.
pub struct Pattern {
    pub row_stride: usize,
    pub column_stride: usize,
    /// Where each of the equal runs of a row starts. There are several only if the row is made of
    /// axes that this access cannot merge.
    pub runs: Vec<usize>,
}

/// An axis of the grid of tiles.
struct GridAxis {
    tiles: usize,
    reduced: bool,
    /// What one tile adds to the origin of each access.
    steps: Vec<usize>,
    role: Role,
}

enum Role {
    Outer,
    Rows,
    Columns,
}

/// The size of a tile.
#[derive(Clone, Copy)]
pub struct Extent {
    pub rows: usize,
    pub columns: usize,
}

pub struct Tiling {
    pub rows: Axis,
    pub columns: Axis,
    /// Only the last tile along an axis is smaller than this.
    pub full: Extent,
    /// One for each access.
    pub patterns: Vec<Pattern>,
    /// The slowest first, and so that tiles that reduce together are neighbours.
    grid: Vec<GridAxis>,
}

impl Tiling {
    /// `accesses` holds strides along each axis of the kernel, whose index space is not empty.
    pub fn new(kernel: &Fused, accesses: &[Vec<usize>]) -> Self {
        let mut axes = merged_axes(kernel, accesses);
        let unit = Axis { len: 1, reduced: false, strides: vec![0; accesses.len()] };

        let whole_rows = matches!(kernel.kind, FusionKind::Rows { .. });
        let column_axes: Vec<_> = if whole_rows {
            axes.extract_if(.., |axis| axis.reduced).collect()
        } else {
            let preference = |axis: &Axis| (axis.len.min(MIN_COLUMNS), axis.contiguous_accesses());
            take_best(&mut axes, preference).into_iter().collect()
        };
        let len = column_axes.iter().map(|axis| axis.len).product();
        let columns = Axis { len, ..column_axes.last().unwrap_or(&unit).clone() };

        // A reduction wants one axis of the tile kept and the other reduced.
        let transposes = |axis: &Axis| {
            axis.strides.iter().zip(&columns.strides).any(|(&row, &column)| row == 1 && column > 1)
        };
        let preference = |axis: &Axis| (axis.reduced != columns.reduced, transposes(axis));
        // Without a reduced axis, only a tile of one row can be folded like any other.
        let reduces_nothing = matches!(kernel.kind, FusionKind::Reduce { .. })
            && !axes.iter().chain([&columns]).any(|axis| axis.reduced);
        let rows = if reduces_nothing { None } else { take_best(&mut axes, preference) };
        let rows = rows.unwrap_or(unit);

        let (elements, most_columns) = if whole_rows {
            (TILE_ELEMENTS, columns.len)
        } else if transposes(&rows) {
            let fitting = TRANSPOSED_ELEMENTS / rows.len / TRANSPOSED_COLUMNS;
            (TRANSPOSED_ELEMENTS, fitting.max(1) * TRANSPOSED_COLUMNS)
        } else {
            (TILE_ELEMENTS, TILE_ELEMENTS)
        };
        let tile_columns = most_columns.min(columns.len);
        let full =
            Extent { rows: (elements / tile_columns).clamp(1, rows.len), columns: tile_columns };

        let patterns = (0..accesses.len())
            .map(|access| Pattern {
                row_stride: if full.rows > 1 { rows.strides[access] } else { 0 },
                column_stride: columns.strides[access],
                runs: runs(&column_axes, access),
            })
            .collect();
        let mut grid: Vec<_> = axes.iter().map(|axis| axis.cut(1, Role::Outer)).collect();
        grid.extend([rows.cut(full.rows, Role::Rows), columns.cut(full.columns, Role::Columns)]);
        grid.retain(|axis| axis.tiles > 1);
        grid.sort_by_key(|axis| axis.reduced);
        Self { rows, columns, full, patterns, grid }
    }

    pub fn tiles(&self) -> usize {
        self.grid.iter().map(|axis| axis.tiles).product()
    }

    /// The number of consecutive tiles that reduce to the same results.
    pub fn reduced_tiles(&self) -> usize {
        self.grid.iter().filter(|axis| axis.reduced).map(|axis| axis.tiles).product()
    }

    /// Whether, for `access`, a tile is one piece of memory and the next tile follows it.
    pub fn is_stream(&self, access: usize) -> bool {
        let elements = self.full.rows * self.full.columns;
        self.patterns[access].column_stride == 1
            && self.grid.last().is_some_and(|axis| axis.steps[access] == elements)
    }

    /// Finds a tile: sets `origins` to the elements by which each access has moved to reach it.
    pub fn locate(&self, mut tile: usize, origins: &mut [u64]) -> Extent {
        let mut extent = self.full;
        origins.fill(0);
        for axis in self.grid.iter().rev() {
            let position = tile % axis.tiles;
            tile /= axis.tiles;
            for (origin, step) in origins.iter_mut().zip(&axis.steps) {
                *origin += (position * step) as u64;
            }
            let cut = |size: &mut usize, len: usize| *size = (*size).min(len - position * *size);
            match axis.role {
                Role::Outer => {}
                Role::Rows => cut(&mut extent.rows, self.rows.len),
                Role::Columns => cut(&mut extent.columns, self.columns.len),
            }
        }
        extent
    }
}

impl Axis {
    fn contiguous_accesses(&self) -> usize {
        self.strides.iter().filter(|&&stride| stride == 1).count()
    }

    /// Whether, for `access`, a step along this axis is a step past the end of `inner`.
    fn continues(&self, inner: &Self, access: usize) -> bool {
        self.strides[access] == inner.strides[access] * inner.len
    }

    fn cut(&self, tile: usize, role: Role) -> GridAxis {
        let steps = self.strides.iter().map(|stride| stride * tile).collect();
        GridAxis { tiles: self.len.div_ceil(tile), reduced: self.reduced, steps, role }
    }
}

/// The axes longer than one, merged wherever every access allows.
fn merged_axes(kernel: &Fused, accesses: &[Vec<usize>]) -> Vec<Axis> {
    let mut axes: Vec<_> = (kernel.shape.iter().enumerate())
        .filter(|&(_, &len)| len > 1)
        .map(|(axis, &len)| {
            let reduced = match &kernel.kind {
                FusionKind::Map => false,
                FusionKind::Rows { first } => axis >= *first,
                FusionKind::Reduce { axes } => axes.contains(&axis),
            };
            Axis { len, reduced, strides: accesses.iter().map(|strides| strides[axis]).collect() }
        })
        .collect();
    loop {
        let mut pairs = (0..axes.len()).flat_map(|a| (0..axes.len()).map(move |b| (a, b)));
        let mergeable = pairs.find(|&(outer, inner)| {
            outer != inner
                && axes[outer].reduced == axes[inner].reduced
                && (0..accesses.len()).all(|access| axes[outer].continues(&axes[inner], access))
        });
        let Some((outer, inner)) = mergeable else { return axes };
        axes[inner].len *= axes[outer].len;
        axes.remove(outer);
    }
}

/// Removes the most preferred axis, the innermost among equals.
fn take_best<K: Ord>(axes: &mut Vec<Axis>, preference: impl Fn(&Axis) -> K) -> Option<Axis> {
    let best = (0..axes.len()).max_by_key(|&axis| preference(&axes[axis]))?;
    Some(axes.remove(best))
}

/// See [`Pattern::runs`].
fn runs(mut axes: &[Axis], access: usize) -> Vec<usize> {
    while let [outer @ .., inner] = axes {
        axes = outer;
        if !outer.last().is_some_and(|outer| outer.continues(inner, access)) {
            break;
        }
    }
    axes.iter().fold(vec![0], |starts, axis| {
        let along = |start| (0..axis.len).map(move |i| start + i * axis.strides[access]);
        starts.into_iter().flat_map(along).collect()
    })
}
