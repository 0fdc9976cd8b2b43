//! Names of devices.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident $name:literal,)*) => {
        /// A kind of hardware.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum DeviceKind {
            $($(#[$doc])* $kind,)*
        }

        /// Each kind of device, with its name.
        pub const DEVICE_KINDS: &[(DeviceKind, &str)] = &[$((DeviceKind::$kind, $name)),*];
    };
}

kinds! {
    /// A share of the host's cores.
    Cpu "cpu",
    /// An NVIDIA GPU, numbered as CUDA numbers those that it may see.
    Gpu "gpu",
    /// A GPU of any maker, through Vulkan, Metal or DirectX 12. Discrete ones come first.
    Wgpu "wgpu",
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(DEVICE_KINDS[*self as usize].1)
    }
}

/// One device, written `cpu:0`, or `gpu:0@node2` if it is pinned to a host.
///
/// ```
/// use hetr::{Device, DeviceError, DeviceKind};
///
/// let device = Device::gpu(1).on("node2")?;
/// assert_eq!(device, "gpu:1@node2".parse()?);
/// assert_eq!((device.kind(), device.id(), device.host()), (DeviceKind::Gpu, 1, Some("node2")));
/// assert_eq!(Device::cpu(0).transformer(), "cpu0");
/// assert_eq!(Device::wgpu(0).to_string(), "wgpu:0");
/// assert!(matches!("tpu:0".parse::<Device>(), Err(DeviceError::Unknown(_))));
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Device {
    host: Option<Arc<str>>,
    kind: DeviceKind,
    id: u32,
}

impl Device {
    #[doc(hidden)]
    pub fn new(kind: DeviceKind, id: u32) -> Self {
        Self { host: None, kind, id }
    }

    /// `cpu:id`.
    pub fn cpu(id: u32) -> Self {
        Self::new(DeviceKind::Cpu, id)
    }

    /// `gpu:id`.
    pub fn gpu(id: u32) -> Self {
        Self::new(DeviceKind::Gpu, id)
    }

    /// `wgpu:id`.
    pub fn wgpu(id: u32) -> Self {
        Self::new(DeviceKind::Wgpu, id)
    }

    /// The device of the same kind and number on `host`, a name or an IPv4 address.
    pub fn on(self, host: &str) -> Result<Self, DeviceError> {
        check_host(host).map(|()| Self { host: Some(host.to_ascii_lowercase().into()), ..self })
    }

    /// The host that it is pinned to.
    pub fn host(&self) -> Option<&str> {
        self.host.as_deref()
    }

    /// The kind of hardware.
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// Whether it has processors and memory of its own. All others share those of their host.
    /// Outside its back end, nothing else about a kind matters.
    #[doc(hidden)]
    pub fn is_accelerator(&self) -> bool {
        self.kind != DeviceKind::Cpu
    }

    /// Whether the two give the same bits. The makers of `wgpu` devices may differ.
    pub(crate) fn rounds_like(&self, other: &Self) -> bool {
        self == other || self.kind == other.kind && self.kind != DeviceKind::Wgpu
    }

    /// The number among devices of its kind.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The name of the child transformer that drives the device, such as `cpu0`.
    pub fn transformer(&self) -> String {
        self.to_string().replacen(':', "", 1)
    }
}

impl Default for Device {
    fn default() -> Self {
        Self::cpu(0)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.kind, self.id)?;
        self.host.iter().try_for_each(|host| write!(f, "@{host}"))
    }
}

/// A device or a list of devices that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The text names no device.
    #[error(
        "unknown device {0:?}: devices are written {names}, perhaps with @HOST, and with commas between them",
        names = Vec::from_iter(DEVICE_KINDS.iter().map(|(_, name)| format!("{name}:N"))).join(" or ")
    )]
    Unknown(String),
    /// The text is no name of a host.
    #[error("{0:?} is no host name; one has letters, digits, dots, dashes and underscores")]
    Host(String),
    /// A group names one device twice.
    #[error("device {0} is listed twice")]
    Repeated(Device),
    /// A group has no member.
    #[error("the list of devices is empty")]
    Empty,
}

/// Refuses all but a plain name or IPv4 address, perhaps after `user@`. Such a name means the same to
/// any shell, and is no option to `ssh`.
#[doc(hidden)]
pub fn check_host(host: &str) -> Result<(), DeviceError> {
    let is_plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    match host.len() <= 255 && host.splitn(2, '@').all(is_plain) {
        true => Ok(()),
        false => Err(DeviceError::Host(host.into())),
    }
}

impl FromStr for Device {
    type Err = DeviceError;

    /// Reads `cpu:1`, the transformer's name `cpu1`, or `cpu` for `cpu:0`, in any case and with
    /// any `@host`.
    fn from_str(text: &str) -> Result<Self, DeviceError> {
        if let Some((device, host)) = text.split_once('@') {
            return device.parse::<Self>()?.on(host.trim());
        }
        let unknown = || DeviceError::Unknown(text.trim().to_owned());
        let name = text.trim().to_ascii_lowercase();
        let mut kinds = DEVICE_KINDS.iter();
        let found = kinds.find_map(|(kind, prefix)| Some((*kind, name.strip_prefix(prefix)?)));
        let (kind, id) = found.ok_or_else(unknown)?;
        let id = if id.is_empty() { "0" } else { id.strip_prefix(':').unwrap_or(id).trim() };
        Ok(Self::new(kind, id.parse().map_err(|_| unknown())?))
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        device.to_string()
    }
}

impl TryFrom<String> for Device {
    type Error = DeviceError;

    fn try_from(text: String) -> Result<Self, DeviceError> {
        text.parse()
    }
}
