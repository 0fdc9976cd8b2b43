//! A store's calls for arrays whose dtype is known only at run time.

use hetr_graph::Array;
use hetr_runtime::Result;

use super::part::Updater;
use super::values::Value;
use super::{Key, KvStore, Server};

/// `array` as what is pushed.
pub fn value(array: &Array) -> Value<'_> {
    Value::of(array)
}

/// Pushes the devices' values of each key, if there are any, and pulls the keys in the same trip.
pub fn pushpull(store: &mut KvStore, keys: &[Key], values: &[Vec<Array>]) -> Result<Vec<Array>> {
    let room = |key| {
        let ty = &store.entry(key)?.ty;
        Ok(Array::zeros(ty.dtype, ty.shape.clone()))
    };
    let mut pulled = keys.iter().map(room).collect::<Result<Vec<_>>>()?;
    let outputs = Vec::from_iter(&mut pulled);
    match Vec::from_iter(values.iter().map(|all| Vec::from_iter(all.iter().map(value)))) {
        values if values.is_empty() => store.pull(keys, outputs)?,
        values => store.pushpull(keys, values, outputs)?,
    }
    Ok(pulled)
}

/// A function of a key, a sum and the stored value. After an error the key is of no more use.
pub trait Update: FnMut(&Key, &Array, &mut Array) -> Result<(), String> + Send + 'static {}

impl<F: FnMut(&Key, &Array, &mut Array) -> Result<(), String> + Send + 'static> Update for F {}

/// [`KvStore::set_updater`].
pub fn set_updater(store: &mut KvStore, update: impl Update) -> Result<()> {
    store.install(Updater::untyped(update))
}

/// [`Server::updater`].
pub fn with_updater(mut server: Server, update: impl Update) -> Server {
    server.updater = Some(Updater::untyped(update));
    server
}
