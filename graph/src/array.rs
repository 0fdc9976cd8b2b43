//! Dense tensors in host memory, whose dtype is known only at run time.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use ndarray::{ArrayViewD, AsArray, Dimension};

use crate::{DType, Element, Scalar, Type, with_element};

/// A box of indices: one range per axis.
pub type Region = Vec<Range<usize>>;

/// A row-major tensor. Two arrays are equal when their bits are.
#[derive(Debug)]
pub struct Array {
    dtype: DType,
    shape: Vec<usize>,
    /// The elements are those from `start` on, which is aligned for every dtype.
    buffer: Vec<u8>,
    start: usize,
}

const ALIGNMENT: usize = align_of::<u64>();

impl Clone for Array {
    fn clone(&self) -> Self {
        Self::from_buffer(self.dtype, self.shape.clone(), self.bytes().to_vec())
    }
}

impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.bytes()) == (other.dtype, &other.shape, other.bytes())
    }
}

impl Eq for Array {}

impl Hash for Array {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // A prefix tells most arrays apart without reading a large one whole.
        (self.dtype, &self.shape, &self.bytes()[..self.bytes().len().min(128)]).hash(state);
    }
}

impl Array {
    /// Takes over `buffer`, which holds exactly the elements. Allocators align it in practice, and
    /// otherwise it is shifted.
    pub fn from_buffer(dtype: DType, shape: Vec<usize>, mut buffer: Vec<u8>) -> Self {
        let gap = |buffer: &[u8]| buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        if gap(&buffer) > 0 {
            buffer.reserve(ALIGNMENT);
        }
        let (len, start) = (buffer.len(), gap(&buffer));
        if start > 0 {
            buffer.resize(start + len, 0);
            buffer.copy_within(..len, start);
        }
        Self { dtype, shape, buffer, start }
    }

    /// Its memory, to be used for something else.
    pub fn into_buffer(self) -> Vec<u8> {
        self.buffer
    }

    /// All zero, or false.
    pub fn zeros(dtype: DType, shape: Vec<usize>) -> Self {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        Self::from_buffer(dtype, shape, vec![0; bytes])
    }

    /// All zero, unless the shape is beyond the limits or there is not enough memory.
    pub fn try_zeros(dtype: DType, shape: Vec<usize>) -> Option<Self> {
        Type::check_shape(shape.iter().copied()).ok()?;
        let bytes = shape.iter().product::<usize>() * dtype.size();
        Some(Self::from_buffer(dtype, shape, bytemuck::allocation::try_zeroed_vec(bytes).ok()?))
    }

    /// A copy of `bytes`, if they are as many as the shape needs and there is room.
    pub fn from_bytes(dtype: DType, shape: Vec<usize>, bytes: &[u8]) -> Option<Self> {
        let copy = |own: &mut [u8]| (own.len() == bytes.len()).then(|| own.copy_from_slice(bytes));
        Self::filled(dtype, shape, copy)
    }

    /// The bytes that `fill` writes, if there is room and it succeeds.
    pub fn filled(
        dtype: DType,
        shape: Vec<usize>,
        fill: impl FnOnce(&mut [u8]) -> Option<()>,
    ) -> Option<Self> {
        let mut array = Self::try_zeros(dtype, shape)?;
        fill(array.bytes_mut())?;
        if dtype == DType::Bool {
            array.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Some(array)
    }

    /// The elements converted to `dtype`.
    pub fn cast(&self, dtype: DType) -> Self {
        let mut array = Self::zeros(dtype, self.shape.clone());
        for (bytes, value) in array.bytes_mut().chunks_exact_mut(dtype.size()).zip(self.scalars()) {
            with_element!(dtype, T => bytes.copy_from_slice(bytemuck::bytes_of(&T::from_scalar(value))));
        }
        array
    }

    /// The same elements under another shape, if it has as many.
    pub fn reshaped(self, shape: Vec<usize>) -> Option<Self> {
        Type::check_shape(shape.iter().copied()).ok()?;
        (shape.iter().product::<usize>() == self.elements()).then_some(Self { shape, ..self })
    }

    /// A single element, cast to `dtype`.
    pub fn scalar(dtype: DType, value: Scalar) -> Self {
        Self::from_fn(dtype, Vec::new(), |_| value)
    }

    /// Calls `element` with each index in row-major order, and casts what it returns.
    pub fn from_fn(
        dtype: DType,
        shape: Vec<usize>,
        mut element: impl FnMut(&[usize]) -> Scalar,
    ) -> Self {
        let mut array = Self::zeros(dtype, shape.clone());
        let mut chunks = array.bytes_mut().chunks_exact_mut(dtype.size());
        for_each_index(&shape, |index| {
            let bytes = chunks.next().expect("one element per index");
            with_element!(dtype, T => {
                bytes.copy_from_slice(bytemuck::bytes_of(&T::from_scalar(element(index))));
            });
        });
        array
    }

    /// A copy of an ndarray view of any strides.
    pub fn from_view<'a, T: Element, D: Dimension>(view: impl AsArray<'a, T, D>) -> Self {
        let view = view.into();
        let mut array = Self::zeros(T::DTYPE, view.shape().to_vec());
        for (bytes, element) in array.bytes_mut().chunks_exact_mut(size_of::<T>()).zip(view) {
            bytes.copy_from_slice(bytemuck::bytes_of(element));
        }
        array
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The lengths.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements in the host's byte order.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// The same, to be written. A bool must stay 0 or 1.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.start..]
    }

    /// The array as ndarray sees it, if `T` is its dtype.
    pub fn view<T: Element>(&self) -> Option<ArrayViewD<'_, T>> {
        let elements = (T::DTYPE == self.dtype).then(|| self.bytes())?;
        let elements = bytemuck::checked::try_cast_slice(elements).ok()?;
        ArrayViewD::from_shape(self.shape.as_slice(), elements).ok()
    }

    /// The element at `index`.
    pub fn get(&self, index: &[usize]) -> Scalar {
        self.flat(self.position(index.iter().copied()))
    }

    /// The elements in row-major order.
    pub fn scalars(&self) -> impl Iterator<Item = Scalar> + '_ {
        (0..self.elements()).map(|position| self.flat(position))
    }

    fn flat(&self, position: usize) -> Scalar {
        let bytes = &self.bytes()[position * self.dtype.size()..];
        with_element!(self.dtype, T => {
            bytemuck::checked::from_bytes::<T>(&bytes[..size_of::<T>()]).to_scalar()
        })
    }

    fn position(&self, index: impl Iterator<Item = usize>) -> usize {
        index.zip(&self.shape).fold(0, |position, (i, len)| position * len + i)
    }

    /// The region of all its elements.
    pub fn whole(&self) -> Region {
        self.shape.iter().map(|&len| 0..len).collect()
    }

    /// A copy of the elements in `region`.
    pub fn region(&self, region: &[Range<usize>]) -> Self {
        let mut part = Self::zeros(self.dtype, region.iter().map(Range::len).collect());
        let (from, to) = (self.bytes(), part.bytes_mut());
        runs(&self.shape, self.dtype.size(), region)
            .for_each(|(whole, dense)| to[dense].copy_from_slice(&from[whole]));
        part
    }

    /// Overwrites `region` with its elements in row-major order.
    pub fn write_region(&mut self, region: &[Range<usize>], from: &[u8]) {
        let to = &mut self.buffer[self.start..];
        runs(&self.shape, self.dtype.size(), region)
            .for_each(|(whole, dense)| to[whole].copy_from_slice(&from[dense]));
    }
}

/// The contiguous runs of `region` in a row-major tensor of this `shape` and element `size`, in
/// order: each as bytes of the whole tensor, and of a dense copy of the region.
pub fn runs(
    shape: &[usize],
    size: usize,
    region: &[Range<usize>],
) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let last_cut = region.iter().zip(shape).rposition(|(part, &len)| part.len() != len);
    let (outer, whole) = last_cut.map_or((0, 0), |axis| (axis, axis + 1));
    let inner = shape[whole..].iter().product::<usize>() * size;
    let part = last_cut.map_or(0..1, |axis| region[axis].clone());
    let (run, row) = (part.len() * inner, shape[outer..].iter().product::<usize>() * size);
    let count = region[..outer].iter().map(Range::len).product::<usize>();
    (0..if run == 0 { 0 } else { count }).map(move |number| {
        let (mut rest, mut start, mut stride) = (number, part.start * inner, row);
        for (range, len) in region[..outer].iter().zip(shape).rev() {
            start += (range.start + rest % range.len()) * stride;
            (rest, stride) = (rest / range.len(), stride * len);
        }
        (start..start + run, number * run..(number + 1) * run)
    })
}

/// Calls `visit` with every index of `shape`, in row-major order.
pub fn for_each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product::<usize>() {
        visit(&index);
        for (i, &len) in index.iter_mut().zip(shape).rev() {
            *i += 1;
            if *i < len {
                break;
            }
            *i = 0;
        }
    }
}
