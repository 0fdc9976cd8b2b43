//! The messages of rounds. Each is a package whose first array holds its fields, in postcard.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use hetr_comm::clock::Instant;
use hetr_comm::codec::{Encoder, decode_add};
use hetr_graph::Array;
use hetr_runtime::{Codec, DType, Error, Result};
use hetr_train::data::Arrays;
use hetr_train::internal::ArraysExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Network;
use super::aggregate::is_finite;
use super::network::{Outgoing, Package};
use super::random::Random;

/// No model has an array of this name, which safetensors keeps for itself too.
pub const FIELDS: &str = "__metadata__";

pub trait Message: Serialize + DeserializeOwned {
    const CODE: u32;

    /// Queues it with `content`, without waiting. It may be dropped once it `expires`.
    fn post(
        &self,
        network: &Network,
        to: usize,
        content: Option<Arc<Arrays>>,
        expires: Option<Instant>,
    ) -> Result<()> {
        let fields =
            postcard::to_stdvec(self).map_err(|error| Error::Internal(error.to_string()))?;
        let contents =
            [Arc::new(Arrays::new().with(FIELDS, &fields[..]))].into_iter().chain(content);
        network.post(to, Outgoing::new(Self::CODE, contents.collect(), expires)?);
        Ok(())
    }

    /// The message in `package`, and its other arrays.
    fn open(package: Package) -> Result<(Self, Arrays), String> {
        if package.code != Self::CODE {
            return Err(format!("code {} is unexpected", package.code));
        }
        let (mut arrays, mut content) = (package.content.into_arrays(), Arrays::new());
        let (_, fields) =
            arrays.next().filter(|named| named.0 == FIELDS).ok_or("it has no fields")?;
        arrays.for_each(|(name, array)| content.insert(&name, array));
        let message = postcard::from_bytes(fields.bytes());
        Ok((message.map_err(|error| format!("its fields are damaged: {error}"))?, content))
    }
}

/// A process offers these clients.
#[derive(Serialize, Deserialize)]
pub struct Join(pub Range<usize>);

/// Training is over, or for this reason the server has no use for a process.
#[derive(Serialize, Deserialize)]
pub struct Exit(pub Option<String>);

/// These clients are to train the model that comes with it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub round: u64,
    pub clients: Vec<usize>,
    pub deadline: Duration,
    pub encoding: Encoding,
}

/// The answer to a task, which comes with an update unless `clients` is empty.
#[derive(Serialize, Deserialize)]
pub struct Upload {
    pub round: u64,
    pub clients: Vec<usize>,
    /// Those that a relay has given up on.
    pub missing: Vec<usize>,
    pub samples: u64,
}

impl Message for Upload {
    const CODE: u32 = 1;
}

impl Message for Task {
    const CODE: u32 = 2;
}

impl Message for Exit {
    const CODE: u32 = 4;
}

impl Message for Join {
    const CODE: u32 = 5;
}

impl Task {
    /// When it is too late, for one who has just got it.
    pub fn due(&self) -> Instant {
        Instant::after(self.deadline)
    }
}

/// How an update travels.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Encoding {
    pub codec: Codec,
    /// The arrays that stay with each client.
    pub local: Vec<String>,
}

/// The error feedback of one uploader, by array.
pub type Feedback = HashMap<String, Encoder>;

impl Encoding {
    /// Vectors go whole. They are small, and a variance must not turn negative on the way.
    fn compresses(&self, array: &Array) -> bool {
        self.codec != Codec::None && array.dtype() == DType::F32 && array.shape().len() > 1
    }

    pub fn is_local(&self, name: &str) -> bool {
        self.local.iter().any(|local| local == name)
    }

    /// More bytes than any honest upload for `clients` has.
    pub fn limit(&self, model: &Arrays, clients: usize) -> u64 {
        let bytes = model.iter().map(|(name, array)| {
            let encoded = self.compresses(array).then(|| self.codec.encoded_len(array.elements()));
            256 + name.len() + array.bytes().len().max(encoded.unwrap_or(0))
        });
        (1024 + 10 * clients + bytes.sum::<usize>()) as u64
    }

    /// What `uploader` sends, having trained `base` into `trained`. An array that the server will
    /// reject goes as it is, and spoils no feedback.
    pub fn pack(
        &self,
        base: &Arrays,
        trained: Arrays,
        uploader: usize,
        feedback: &mut Feedback,
    ) -> Arrays {
        let is_sound = self.codec != Codec::None && check(&trained, base).is_ok();
        let (mut content, mut seeds) =
            (Arrays::new(), Random::new(b"encoding", 0, uploader as u64));
        for (name, array) in trained.into_arrays().filter(|named| !self.is_local(&named.0)) {
            let Some(old) = base.array(&name).filter(|old| is_sound && self.compresses(old)) else {
                content.insert(&name, array);
                continue;
            };
            let change = floats(&array).iter().zip(floats(old)).map(|(new, old)| new - old);
            let fresh = Encoder::new(self.codec, seeds.bits());
            let kept = feedback.remove(&name).filter(|encoder| encoder.codec() == self.codec);
            let mut encoder = kept.unwrap_or(fresh);
            let bytes = encoder.encode(&Vec::from_iter(change));
            content.insert(&name, Array::from_buffer(DType::U8, vec![bytes.len()], bytes));
            feedback.insert(name, encoder);
        }
        content
    }

    /// The model that an upload stands for, if it is a sound one.
    pub fn unpack(&self, base: &Arrays, content: Arrays) -> Result<Arrays, String> {
        let mut given: HashMap<_, _> = content.into_arrays().collect();
        let mut model = Arrays::new();
        for (name, old) in base.iter() {
            let sent = if self.is_local(name) { Some(old.clone()) } else { given.remove(name) };
            let mut array = sent.ok_or_else(|| format!("it lacks {name:?}"))?;
            if self.compresses(old) && array.dtype() == DType::U8 {
                let mut new = old.clone();
                let decoded = decode_add(
                    self.codec,
                    array.bytes(),
                    bytemuck::cast_slice_mut(new.bytes_mut()),
                );
                decoded.map_err(|error| format!("{name:?}: {error}"))?;
                array = new;
            }
            model.insert(name, array);
        }
        given.into_iter().for_each(|(name, array)| model.insert(&name, array));
        match self.local.iter().all(|name| model.array(name) == base.array(name)) {
            true => check(&model, base).map(|()| model),
            false => Err("it has an array that was to stay local".into()),
        }
    }
}

fn floats(array: &Array) -> &[f32] {
    bytemuck::cast_slice(array.bytes())
}

/// Checks that `model` is finite, and has the names, dtypes and shapes of `base`.
pub fn check(model: &Arrays, base: &Arrays) -> Result<(), String> {
    if let Some(name) = model.names().find(|name| base.array(name).is_none()) {
        return Err(format!("the model has no {name:?}"));
    }
    for (name, old) in base.iter() {
        let new = model.array(name).ok_or_else(|| format!("it lacks {name:?}"))?;
        let [found, wanted] =
            [new, old].map(|array| format!("{}{:?}", array.dtype(), array.shape()));
        if found != wanted {
            return Err(format!("{name:?} is {found}, not {wanted}"));
        } else if !is_finite(new) {
            return Err(format!("{name:?} has a NaN or an infinity"));
        }
    }
    Ok(())
}
