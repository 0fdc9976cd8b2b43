//! The arrays that calls take and fill.

use std::borrow::Cow;

use hetr_graph::Array;
use hetr_runtime::internal::Batch;
use hetr_runtime::{Error, Number, Result};
use ndarray::{ArrayBase, ArrayD, ArrayView, ArrayViewMut, Axis, Data, DataMut, Dimension};

use super::tensor_type::TensorType;

/// Some rows of a tensor whose other rows are zero.
///
/// ```
/// use hetr::kvstore::RowSparse;
/// use hetr::ndarray::array;
///
/// let sparse = RowSparse::new(3, [0, 2], array![[1f32, 2.], [3., 4.]])?;
/// assert_eq!((sparse.rows(), sparse.values().shape()), (&[0, 2][..], &[2, 2][..]));
/// assert_eq!(sparse.to_dense(), array![[1., 2.], [0., 0.], [3., 4.]].into_dyn());
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct RowSparse<T> {
    height: usize,
    rows: Vec<usize>,
    values: ArrayD<T>,
}

impl<T: Number> RowSparse<T> {
    /// A tensor of `height` rows, of which `rows[i]` is `values[i]`. They may come in any order,
    /// and repeated ones add up.
    pub fn new<D: Dimension>(
        height: usize,
        rows: impl IntoIterator<Item = usize>,
        values: ndarray::Array<T, D>,
    ) -> Result<Self> {
        let (rows, values) = (Vec::from_iter(rows), values.into_dyn());
        let problem = match rows.iter().find(|&&row| row >= height) {
            Some(row) => format!("a tensor of {height} rows has no row {row}"),
            None if values.shape().first() == Some(&rows.len()) => {
                return Ok(Self { height, rows, values });
            }
            None => format!("{} rows cannot have the shape {:?}", rows.len(), values.shape()),
        };
        Err(Error::Setting(problem))
    }

    /// Which rows it has.
    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    /// Those rows, in that order.
    pub fn values(&self) -> &ArrayD<T> {
        &self.values
    }

    /// The whole tensor.
    pub fn to_dense(&self) -> ArrayD<T>
    where
        T: std::ops::Add<Output = T>,
    {
        let mut dense = ArrayD::from_elem(self.ty().shape, T::zeroed());
        for (&row, values) in self.rows.iter().zip(self.values.outer_iter()) {
            dense.index_axis_mut(Axis(0), row).zip_mut_with(&values, |sum, &x| *sum = *sum + x);
        }
        dense
    }

    fn ty(&self) -> TensorType {
        TensorType { dtype: T::DTYPE, shape: self.values.shape().into() }.with_height(self.height)
    }
}

/// A tensor of any dtype on its way to a store.
pub struct Value<'a> {
    /// Of the whole tensor.
    pub(super) ty: TensorType,
    /// Those that `bytes` hold, if not all.
    pub(super) rows: Option<Vec<usize>>,
    pub(super) bytes: Cow<'a, [u8]>,
}

impl<'a> Value<'a> {
    fn dense<T: Number, D: Dimension>(view: ArrayView<'a, T, D>) -> Self {
        let copy = || Vec::from_iter(view.iter().flat_map(bytemuck::bytes_of).copied()).into();
        let bytes = view.to_slice().map_or_else(copy, |all| bytemuck::cast_slice(all).into());
        Self { ty: TensorType { dtype: T::DTYPE, shape: view.shape().into() }, rows: None, bytes }
    }

    pub(super) fn of(array: &'a Array) -> Self {
        Self { ty: TensorType::of(array), rows: None, bytes: array.bytes().into() }
    }
}

/// What is pushed: an `&Array` or a view of any strides, a [`&RowSparse`](RowSparse), or an array
/// or `Vec` of these. A list has an item for each key of a list, or else for each device.
///
/// ```
/// use hetr::kvstore::{KvStore, Values};
/// use hetr::ndarray::array;
///
/// fn init_layer<'a>(store: &mut KvStore, values: impl Values<'a>) -> hetr::Result<()> {
///     store.init(["weight", "bias"], values)
/// }
///
/// init_layer(&mut KvStore::create("local")?, [&array![1f32, 2.], &array![0f32]])?;
/// # Ok::<(), hetr::Error>(())
/// ```
pub trait Values<'a> {
    #[doc(hidden)]
    fn batch(self) -> Batch<Vec<Value<'a>>>;
}

fn one<T>(item: T) -> Batch<Vec<T>> {
    Batch { items: vec![vec![item]], is_list: false }
}

fn list<T>(members: impl Iterator<Item = Batch<Vec<T>>>) -> Batch<Vec<T>> {
    let items = members.map(|member| member.items.into_iter().flatten().collect());
    Batch { items: items.collect(), is_list: true }
}

impl<'a> Values<'a> for Value<'a> {
    fn batch(self) -> Batch<Vec<Value<'a>>> {
        one(self)
    }
}

impl<'a, T: Number, D: Dimension> Values<'a> for ArrayView<'a, T, D> {
    fn batch(self) -> Batch<Vec<Value<'a>>> {
        one(Value::dense(self))
    }
}

impl<'a, T: Number, S: Data<Elem = T>, D: Dimension> Values<'a> for &'a ArrayBase<S, D, T> {
    fn batch(self) -> Batch<Vec<Value<'a>>> {
        one(Value::dense(self.view()))
    }
}

impl<'a, T: Number> Values<'a> for &'a RowSparse<T> {
    fn batch(self) -> Batch<Vec<Value<'a>>> {
        let bytes = Value::dense(self.values.view()).bytes;
        one(Value { ty: self.ty(), rows: Some(self.rows.clone()), bytes })
    }
}

impl<'a, V: Values<'a>> Values<'a> for Vec<V> {
    fn batch(self) -> Batch<Vec<Value<'a>>> {
        list(self.into_iter().map(V::batch))
    }
}

impl<'a, V: Values<'a>, const N: usize> Values<'a> for [V; N] {
    fn batch(self) -> Batch<Vec<Value<'a>>> {
        list(self.into_iter().map(V::batch))
    }
}

/// A tensor of any dtype that a pull fills.
pub trait Sink {
    fn ty(&self) -> TensorType;

    /// Its memory, if that is row-major.
    fn dense(&mut self) -> Option<&mut [u8]>;

    fn fill(&mut self, bytes: &[u8]);
}

pub type Output<'a> = Box<dyn Sink + 'a>;

impl<T: Number, D: Dimension> Sink for ArrayViewMut<'_, T, D> {
    fn ty(&self) -> TensorType {
        TensorType { dtype: T::DTYPE, shape: self.shape().into() }
    }

    fn dense(&mut self) -> Option<&mut [u8]> {
        self.as_slice_mut().map(bytemuck::cast_slice_mut)
    }

    fn fill(&mut self, bytes: &[u8]) {
        match self.dense() {
            Some(dense) => dense.copy_from_slice(bytes),
            None => (self.iter_mut().zip(bytes.chunks_exact(size_of::<T>())))
                .for_each(|(element, bytes)| *element = bytemuck::pod_read_unaligned(bytes)),
        }
    }
}

impl Sink for &mut Array {
    fn ty(&self) -> TensorType {
        TensorType::of(self)
    }

    fn dense(&mut self) -> Option<&mut [u8]> {
        Some(self.bytes_mut())
    }

    fn fill(&mut self, bytes: &[u8]) {
        self.bytes_mut().copy_from_slice(bytes);
    }
}

/// What a pull fills: an `&mut Array` or a mutable view of any strides, or an array or `Vec` of
/// these. A list has an item for each key of a list, or else for each device.
///
/// ```
/// use hetr::kvstore::{KvStore, Outputs};
/// use hetr::ndarray::array;
///
/// fn weights<'a>(store: &mut KvStore, outputs: impl Outputs<'a>) -> hetr::Result<()> {
///     store.pull("w", outputs)
/// }
///
/// let mut store = KvStore::create("local")?;
/// store.init("w", &array![7f32])?;
/// let (mut first, mut second) = (array![0f32], array![0f32]);
/// weights(&mut store, [&mut first, &mut second])?; // One for each device.
/// assert_eq!((first[0], second[0]), (7.0, 7.0));
/// # Ok::<(), hetr::Error>(())
/// ```
pub trait Outputs<'a> {
    #[doc(hidden)]
    fn batch(self) -> Batch<Vec<Output<'a>>>;
}

impl<'a, T: Number, D: Dimension + 'a> Outputs<'a> for ArrayViewMut<'a, T, D> {
    fn batch(self) -> Batch<Vec<Output<'a>>> {
        one(Box::new(self))
    }
}

impl<'a, T: Number, S: DataMut<Elem = T>, D: Dimension> Outputs<'a> for &'a mut ArrayBase<S, D, T> {
    fn batch(self) -> Batch<Vec<Output<'a>>> {
        one(Box::new(self.view_mut()))
    }
}

#[doc(hidden)]
impl<'a> Outputs<'a> for &'a mut Array {
    fn batch(self) -> Batch<Vec<Output<'a>>> {
        one(Box::new(self))
    }
}

impl<'a, O: Outputs<'a>> Outputs<'a> for Vec<O> {
    fn batch(self) -> Batch<Vec<Output<'a>>> {
        list(self.into_iter().map(O::batch))
    }
}

impl<'a, O: Outputs<'a>, const N: usize> Outputs<'a> for [O; N] {
    fn batch(self) -> Batch<Vec<Output<'a>>> {
        list(self.into_iter().map(O::batch))
    }
}
