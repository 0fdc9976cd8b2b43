//! Data sets, their files, and their division into batches.
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use hetr::data::{Arrays, Loader};
//! use hetr::ndarray::array;
//!
//! let data = Arrays::new().with("x", &array![[1f32, 0.], [0., 1.], [1., 1.]]);
//! Loader::new(2).shuffle(7).for_each(&data, 0, 0, |rows, batch| {
//!     assert_eq!(batch.get::<f32>("x")?.shape(), [rows.len(), 2]);
//!     Ok(ControlFlow::Continue(()))
//! })?;
//! # Ok::<(), hetr::Error>(())
//! ```

mod arrays;
pub(crate) mod column;
mod files;
mod hold_out;
mod loader;

pub use arrays::Arrays;
pub use files::ArrayFiles;
pub use hold_out::hold_out;
pub use loader::Loader;

use hetr_runtime::Result;

/// Samples, numbered from 0, that can be fetched in any order.
///
/// Report a failure of your own with [`Error::data`](hetr_runtime::Error::data).
///
/// ```
/// use hetr::data::{Arrays, Dataset};
///
/// struct Squares(usize);
///
/// impl Dataset for Squares {
///     fn len(&self) -> usize {
///         self.0
///     }
///
///     fn batch(&self, rows: &[usize]) -> hetr::Result<Arrays> {
///         let squares: Vec<f32> = rows.iter().map(|&row| (row * row) as f32).collect();
///         Ok(Arrays::new().with("x", &squares))
///     }
/// }
///
/// let data = Squares(10);
/// data.check()?;
/// assert_eq!((data.len(), data.is_empty(), data.checksum("x")), (10, false, None));
/// assert_eq!(data.batch(&[3, 2])?, Arrays::new().with("x", &[9f32, 4.]));
/// # Ok::<(), hetr::Error>(())
/// ```
pub trait Dataset: Sync {
    /// The number of samples.
    fn len(&self) -> usize;

    /// These samples in this order, as one array for each input of the graph, under its name.
    /// A rank asks only for its own part of a batch, so a sample must not depend on its neighbours.
    fn batch(&self, rows: &[usize]) -> Result<Arrays>;

    /// Whether there are no samples.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reports what is wrong with the set as a whole. A [`Loader`] calls it before each epoch.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// A number that changes when the samples of the array `name` do, and is the same in every run
    /// otherwise. Training refuses a checkpoint that was made with another. Without one, it can
    /// compare only the number of samples.
    fn checksum(&self, _name: &str) -> Option<u64> {
        None
    }

    /// The same samples for a model that reads only these `names`, if the others could be in its way.
    #[doc(hidden)]
    fn read_by(&self, _names: &[String]) -> Result<Option<Box<dyn Dataset + '_>>> {
        Ok(None)
    }
}
