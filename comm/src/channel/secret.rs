//! What the processes of a job share, and all others lack.

use std::io::Read;
use std::{env, fmt, fs};

use ring::rand::{SystemRandom, generate};

use super::Error;

/// Whoever poses as a listener gets one proof, and can try guesses against it at leisure.
const MIN_BYTES: usize = 16;
const MAX_FILE_BYTES: u64 = 1 << 16;

/// What the members of a job or a federation share. It never prints.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The variable that hands a secret to a process. A command line would show it to other users.
    pub const VARIABLE: &str = "HETR_JOB_SECRET";

    /// 128 random bits, in hexadecimal.
    pub fn random() -> Self {
        Self(hex::encode(random::<16>()))
    }

    /// A user's secret. White space around it, as a file leaves it, does not count.
    pub fn new(text: &str) -> Result<Self, Error> {
        match text.trim_start_matches('\u{feff}').trim() {
            text if text.len() >= MIN_BYTES => Ok(Self(text.into())),
            _ => Err(Error::Setting(format!(
                "a secret needs at least {MIN_BYTES} characters; `openssl rand -hex 16` makes one"
            ))),
        }
    }

    /// The one in [`Self::VARIABLE`].
    pub fn from_environment() -> Result<Self, Error> {
        let unset = || Error::Setting(format!("{} is not set", Self::VARIABLE));
        Self::from_variable(Self::VARIABLE)?.ok_or_else(unset)
    }

    /// The one in the variable `name`, or else in the file that `name` with `_FILE` names.
    pub fn from_variable(name: &str) -> Result<Option<Self>, Error> {
        let value = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
        let (text, source) = match (value(name), value(&format!("{name}_FILE"))) {
            (Some(text), _) => (Ok(text.to_string_lossy().into_owned()), name.to_owned()),
            (None, Some(path)) => {
                let file = fs::File::open(&path).map(|file| file.take(MAX_FILE_BYTES));
                (file.and_then(std::io::read_to_string), format!("{name}_FILE={}", path.display()))
            }
            (None, None) => return Ok(None),
        };
        let secret = text.map_err(Error::from).and_then(|text| Self::new(&text));
        secret.map(Some).map_err(|error| Error::Setting(format!("{source}: {error}")))
    }

    /// The text, to be handed to another process.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Bytes that no one can guess.
pub fn random<const N: usize>() -> [u8; N] {
    generate(&SystemRandom::new()).expect("the system has a source of randomness").expose()
}
