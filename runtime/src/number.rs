//! The elements that collectives and stores take.

use crate::Element;

/// An [`Element`] that can be summed, which is any but `bool`.
pub trait Number: Element + bytemuck::Pod {}

impl<T: Element + bytemuck::Pod> Number for T {}
