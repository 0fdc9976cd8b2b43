//! Back ends turn the kernels of a [`Program`](hetr_graph::program::Program) into work on a device.
//!
//! Each is a folder that implements `Backend` and has a row in `DRIVERS`. The rest of hetr sees it
//! as a [`Client`] and its [`Capabilities`].
//!
//! This crate is internal to `hetr` and has no stable API.

mod backend;
mod check;
mod client;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod codegen;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
mod problem;
pub mod quota;
#[cfg(feature = "wgpu")]
mod wgpu;
mod window;

use backend::Driver;
pub use backend::{Access, Found, Host, HostStep, Loan, Peers, Settings};
pub use client::Client;
pub use cpu::peak::{Peak, measure as measure_peak};
pub use error::Error;
use hetr_graph::program::Capabilities;
use hetr_graph::{Device, DeviceKind};

const DRIVERS: &[Driver] = &[
    cpu::DRIVER,
    #[cfg(feature = "cuda")]
    cuda::DRIVER,
    #[cfg(feature = "wgpu")]
    wgpu::DRIVER,
];

fn driver(kind: DeviceKind) -> Result<&'static Driver, Error> {
    DRIVERS.iter().find(|driver| driver.kind == kind).ok_or(Error::Unsupported(kind))
}

/// What the back end for a kind of device can do.
pub fn capabilities(kind: DeviceKind) -> Result<Capabilities, Error> {
    Ok((driver(kind)?.capabilities)())
}

/// Opens a device. An accelerator has `peers` if the job has several of its kind.
pub fn open(
    device: &Device,
    settings: Settings,
    peers: Option<&mut dyn Peers>,
) -> Result<Box<dyn Client>, Error> {
    (driver(device.kind())?.open)(device, settings, peers)
}

/// The libraries that a back end loads. There is none unless the host has a device of this kind.
pub fn libraries(kind: DeviceKind) -> Vec<backend::Library> {
    driver(kind).map_or(Vec::new(), |driver| (driver.libraries)())
}

/// Describes each device of this kind that the host has, without taking any of its memory.
pub fn probe(kind: DeviceKind) -> Result<Vec<Found>, Error> {
    (driver(kind)?.probe)()
}

/// Where hetr keeps what it could make again.
pub fn cache_folder() -> Option<std::path::PathBuf> {
    let path =
        |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(std::path::PathBuf::from);
    let caches = path("XDG_CACHE_HOME").or(path("LOCALAPPDATA"));
    let caches = caches.or(path("HOME").map(|home| home.join(".cache")));
    path("HETR_CACHE").or(caches.map(|caches| caches.join("hetr")))
}
