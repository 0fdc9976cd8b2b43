//! Arrays from the command line, made to fit a model's inputs.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use hetr_graph::Function;
use hetr_io::convert::convert;
use hetr_io::{Archive, refuse};
use hetr_runtime::internal::at;
use hetr_train::internal::{ArrayFilesExt, ArraysExt};

use super::model::Model;
use crate::data::{ArrayFiles, Arrays};
use crate::{Error, Result};

/// The file of one array with its name, or a file of named arrays.
type Source<'a> = (Option<&'a str>, &'a Path);

/// Each `FILE` or `NAME=FILE`, and which arrays to read for those that are `wanted`. A lone array needs
/// no name if the model has one input.
fn locate<'a>(
    sources: &'a [String],
    model: &'a Model<'_>,
    wanted: &'a HashSet<&str>,
) -> Result<(Vec<Source<'a>>, impl Fn(&str) -> bool + Copy)> {
    let (mut files, mut present) = (Vec::new(), HashSet::new());
    for source in sources {
        let is_one_array = source.to_ascii_lowercase().ends_with(".npy");
        let named = source.split_once('=').filter(|_| !Path::new(source).exists());
        let (name, path) = match (named, &model.inputs[..]) {
            (Some((name, path)), _) => (Some(name), Path::new(path)),
            (None, [(name, _)]) if is_one_array => (Some(&**name), Path::new(source)),
            (None, _) if is_one_array => {
                return Err(model.expecting(format!("give {source} a name, as in NAME={source}")));
            }
            (None, _) => (None, Path::new(source)),
        };
        match name {
            Some(name) => _ = present.insert(name.to_owned()),
            None => present.extend(at(path, Archive::open)?.names()),
        }
        files.push((name, path));
    }
    // With an array missing, another may be a misspelling, so the error should list them all.
    let is_complete = wanted.iter().all(|name| present.contains(*name));
    Ok((files, move |name: &str| !is_complete || wanted.contains(name)))
}

/// Reads the `wanted` arrays of `sources`, with floats and integers at the width of their inputs.
pub fn read(sources: &[String], model: &Model<'_>, wanted: &[&str]) -> Result<Arrays> {
    let is_wanted = HashSet::from_iter(wanted.iter().copied());
    let (files, is_read) = locate(sources, model, &is_wanted)?;
    let dtypes = model.inputs.iter().map(|(name, input)| (name, input.dtype()));
    let (dtypes, mut all) = (HashMap::<_, _>::from_iter(dtypes), Arrays::new());
    for (name, path) in files {
        let arrays = match name {
            Some(name) => Arrays::new().with_file(name, path)?,
            None => Arrays::read_some(path, is_read)?,
        };
        wanted.iter().try_for_each(|name| arrays.check_readable(name))?;
        for (name, mut array) in arrays.into_arrays().filter(|(name, _)| is_read(name)) {
            if is_wanted.contains(&*name) {
                if all.array(&name).is_some() {
                    return Err(crate::InputError::Repeated(name).into());
                }
                let dtype = dtypes.get(&name).copied();
                if let Some(dtype) = dtype.filter(|dtype| dtype.kind() == array.dtype().kind()) {
                    array = at(path, |_| convert(&name, array, dtype).or_else(refuse))?;
                }
            }
            all.insert(&name, array);
        }
    }
    Ok(all)
}

/// The same as a data set, which stays in its files.
pub fn open(sources: &[String], model: &Model<'_>, wanted: &[&str]) -> Result<ArrayFiles> {
    let is_wanted = HashSet::from_iter(wanted.iter().copied());
    let (files, is_read) = locate(sources, model, &is_wanted)?;
    let mut all = ArrayFiles::new();
    for (name, path) in files {
        let arrays = match name {
            Some(name) if !is_read(name) => continue,
            Some(name) => ArrayFiles::new().with_file(name, path)?,
            None => ArrayFiles::open_some(path, is_read)?,
        };
        wanted.iter().try_for_each(|name| arrays.check_readable(name))?;
        let is_repeated =
            |name: &&str| is_wanted.contains(name) && all.names().any(|own| own == *name);
        if let Some(name) = arrays.names().find(is_repeated) {
            return Err(crate::InputError::Repeated(name.into()).into());
        }
        all.extend(arrays);
    }
    model.inputs.iter().try_for_each(|(name, input)| all.convert(name, input.dtype()))?;
    Ok(all)
}

impl Model<'_> {
    /// The arrays of `sources`, checked against the inputs that the outputs need.
    pub fn feed(&self, sources: &[String]) -> Result<Arrays> {
        let function = Function::of(&self.results().collect::<Vec<_>>())?;
        let arrays = read(sources, self, &Vec::from_iter(function.inputs()))?;
        let binding = function.binding(&arrays.feeds().collect::<Vec<_>>());
        binding.map_err(|error| self.expecting(format!("{error}\nIt was given {arrays:?}")))?;
        Ok(arrays)
    }

    pub fn expecting(&self, problem: String) -> Error {
        let lines = self.inputs.iter().map(|(name, input)| format!("\n  {name}: {input}"));
        let lines =
            if self.inputs.is_empty() { " no input".into() } else { lines.collect::<String>() };
        Error::Data(format!("{problem}\nThe model expects{lines}"))
    }
}
