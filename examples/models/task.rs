//! What the large models give.

use hetr::Tensor;
use hetr::data::Arrays;

/// A loss, and one batch to lower it on.
pub struct Task<'g> {
    pub loss: Tensor<'g>,
    pub batch: Arrays,
}
