//! The arrays that a call is given.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use ndarray::{ArrayD, ArrayViewD, AsArray, Dimension, Slice};

use crate::fold::Digest;
use crate::{Array, DType, Element, InputError, SourceOpId, Type, runs};

/// All that a module depends on besides its graph.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Binding {
    /// The lengths of open axes, by name.
    pub(crate) lengths: BTreeMap<String, usize>,
    /// The values of the inputs that decide shapes.
    pub(crate) values: BTreeMap<SourceOpId, Arc<Array>>,
    /// The values that decide shapes, as far as prefixes have computed them.
    pub(crate) computed: BTreeMap<Digest, Arc<Array>>,
    /// What else those have done: values that they have handed on, and checks.
    pub(crate) done: BTreeSet<Digest>,
    /// How many have run.
    pub(crate) stages: usize,
    /// The shapes that were fed to inputs whose lengths only binding can check.
    pub(crate) shapes: BTreeMap<SourceOpId, Vec<usize>>,
}

impl Binding {
    /// For a function that has nothing open.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the value of some input is part of it.
    pub fn has_values(&self) -> bool {
        !self.values.is_empty()
    }
}

impl FromIterator<(String, usize)> for Binding {
    fn from_iter<I: IntoIterator<Item = (String, usize)>>(lengths: I) -> Self {
        Self { lengths: lengths.into_iter().collect(), ..Self::default() }
    }
}

/// An array for one input of one call. It borrows the array, and each device copies only the part
/// that it reads.
///
/// ```
/// use hetr::Feed;
/// use hetr::ndarray::Array1;
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let row = g.open_axis("row");
/// let total = g.on(hetr::Devices::cpu(0..2).parallel(row), || g.input::<i64>("x", row).sum(row));
/// let sum = hetr.computation([total])?;
/// assert_eq!(sum.run([Feed::new("x", &[1i64, 2, 3])])?.scalar::<i64>(total)?, 6);
///
/// // The numbers below 100, of which each device asks for its half.
/// let numbers = Feed::from_fn("x", &[100], |ranges| {
///     Ok::<_, std::io::Error>(Array1::from_iter(ranges[0].clone().map(|row| row as i64)))
/// });
/// assert_eq!(sum.run([numbers])?.scalar::<i64>(total)?, 4950);
/// # Ok::<(), hetr::Error>(())
/// ```
pub struct Feed<'a> {
    name: String,
    dtype: DType,
    source: Box<dyn Source + 'a>,
}

trait Source {
    fn shape(&self) -> &[usize];
    fn bytes(&self, region: &[Range<usize>]) -> Result<Cow<'_, [u8]>, String>;
}

impl<T: Element> Source for ArrayViewD<'_, T> {
    fn shape(&self) -> &[usize] {
        ArrayViewD::shape(self)
    }

    fn bytes(&self, region: &[Range<usize>]) -> Result<Cow<'_, [u8]>, String> {
        let part = self.slice_each_axis(|axis| Slice::from(region[axis.axis.index()].clone()));
        if let Some(dense) = part.to_slice() {
            return Ok(bytemuck::cast_slice(dense).into());
        }
        let mut bytes = Vec::with_capacity(part.len() * size_of::<T>());
        for row in part.rows() {
            match row.as_slice() {
                Some(dense) => bytes.extend_from_slice(bytemuck::cast_slice(dense)),
                None => row.iter().for_each(|x| bytes.extend_from_slice(bytemuck::bytes_of(x))),
            }
        }
        Ok(bytes.into())
    }
}

impl Source for &Array {
    fn shape(&self) -> &[usize] {
        Array::shape(self)
    }

    fn bytes(&self, region: &[Range<usize>]) -> Result<Cow<'_, [u8]>, String> {
        let runs = runs(Array::shape(self), self.dtype().size(), region);
        Ok(match &Vec::from_iter(runs.map(|(whole, _)| &Array::bytes(self)[whole]))[..] {
            &[only] => only.into(),
            runs => runs.concat().into(),
        })
    }
}

impl Source for &Feed<'_> {
    fn shape(&self) -> &[usize] {
        self.source.shape()
    }

    fn bytes(&self, region: &[Range<usize>]) -> Result<Cow<'_, [u8]>, String> {
        self.source.bytes(region)
    }
}

/// A function that returns any box of an array.
struct Provider<F> {
    shape: Vec<usize>,
    provide: F,
}

impl<T: Element, F: Fn(&[Range<usize>]) -> Result<ArrayD<T>, String>> Source for Provider<F> {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn bytes(&self, region: &[Range<usize>]) -> Result<Cow<'_, [u8]>, String> {
        if region.iter().any(Range::is_empty) {
            return Ok(Cow::default());
        }
        let part = (self.provide)(region)?;
        if !part.shape().iter().copied().eq(region.iter().map(Range::len)) {
            return Err(format!(
                "it was asked for {region:?}, and gave the shape {:?}",
                part.shape()
            ));
        }
        let whole = Vec::from_iter(region.iter().map(|range| 0..range.len()));
        Ok(Source::bytes(&part.view(), &whole)?.into_owned().into())
    }
}

impl<'a> Feed<'a> {
    /// Feeds an ndarray array or view, of any strides, to the input called `name`.
    pub fn new<T: Element, D: Dimension>(name: &str, array: impl AsArray<'a, T, D>) -> Self {
        Self { name: name.to_owned(), dtype: T::DTYPE, source: Box::new(array.into().into_dyn()) }
    }

    /// Feeds an array of this `shape` without holding it whole. `provide` is asked for each slice
    /// that a device of this process reads, as one range per axis, so a rank loads only its own part.
    pub fn from_fn<T: Element, D: Dimension, E: Display>(
        name: &str,
        shape: &[usize],
        provide: impl Fn(&[Range<usize>]) -> Result<ndarray::Array<T, D>, E> + 'a,
    ) -> Self {
        let provide = move |region: &[Range<usize>]| {
            provide(region).map(|part| part.into_dyn()).map_err(|error| error.to_string())
        };
        Self {
            name: name.to_owned(),
            dtype: T::DTYPE,
            source: Box::new(Provider { shape: shape.into(), provide }),
        }
    }

    #[doc(hidden)]
    pub fn of_array(name: &str, array: &'a Array) -> Self {
        Self { name: name.to_owned(), dtype: array.dtype(), source: Box::new(array) }
    }

    #[doc(hidden)]
    pub fn borrowed(&self) -> Feed<'_> {
        Feed { name: self.name.clone(), dtype: self.dtype, source: Box::new(self) }
    }

    #[doc(hidden)]
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn shape(&self) -> &[usize] {
        self.source.shape()
    }

    /// The elements of `region` in row-major order, copied only if they do not lie so.
    #[doc(hidden)]
    pub fn bytes(&self, region: &[Range<usize>]) -> Result<Cow<'_, [u8]>, InputError> {
        self.source
            .bytes(region)
            .map_err(|cause| InputError::Provider { name: self.name.clone(), cause })
    }

    /// A copy of `region`, which has type `ty`.
    pub(crate) fn to_array(&self, region: &[Range<usize>], ty: &Type) -> Result<Array, InputError> {
        let mut array = Array::zeros(ty.dtype, ty.shape());
        array.write_region(&array.whole(), &self.bytes(region)?);
        Ok(array)
    }
}
