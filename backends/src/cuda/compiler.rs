//! CUDA C++ to machine code, by NVRTC.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

use super::cache::Cache;
use super::library::nvrtc::*;
use super::library::{check_version, is_emulator};
use crate::Error;
use crate::codegen::on_all_cores;

/// A product is never contracted into the sum that reads it. Otherwise `x - max(x)` need not be
/// zero at the maximum, which overflows a softmax of large numbers. Warnings about what a module
/// leaves unused would bury an error. NVRTC would take a generic lambda for host code.
const OPTIONS: [&str; 5] = [
    "--std=c++17",
    "--fmad=false",
    "--disable-warnings",
    "--modify-stack-limit=false",
    "--device-as-default-execution-space",
];

/// NVRTC, set up for one architecture.
pub struct Compiler {
    /// That of the code, which may be older than the GPU.
    pub architecture: u32,
    target: String,
    /// All that decides the machine code besides the source.
    identity: String,
}

fn checked(call: &'static str, result: nvrtcResult) -> Result<(), Error> {
    match result {
        nvrtcResult::NVRTC_SUCCESS => Ok(()),
        other => Err(Error::Cuda { call, problem: format!("{other:?}") }),
    }
}

/// Loads NVRTC, and gives its version.
pub fn version() -> Result<[usize; 2], Error> {
    load()?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the pointers are to locals.
    checked("nvrtcVersion", unsafe { nvrtcVersion(&mut major, &mut minor) })?;
    Ok([major as usize, minor as usize])
}

impl Compiler {
    pub fn new(architecture: u32, driver_major: i32) -> Result<Self, Error> {
        let maker = if is_emulator(load()?) { "emulator" } else { "NVRTC" };
        let ([major, minor], mut count) = (version()?, 0);
        // SAFETY: the pointers are to locals, and the list is as long as NVRTC says.
        let known = unsafe {
            checked("nvrtcGetNumSupportedArchs", nvrtcGetNumSupportedArchs(&mut count))?;
            let mut known = vec![0; count as usize];
            checked("nvrtcGetSupportedArchs", nvrtcGetSupportedArchs(known.as_mut_ptr()))?;
            known
        };
        check_version("NVRTC", major as i32, driver_major)?;
        let (architecture, target) = match known
            .iter()
            .map(|&known| known as u32)
            .filter(|&known| known <= architecture)
            .max()
        {
            Some(best) if best == architecture => (best, format!("sm_{best}")),
            // The GPU is newer than the toolkit, so the driver finishes the job from PTX.
            Some(best) => (best, format!("compute_{best}")),
            None => {
                return Err(Error::Unavailable(format!(
                    "NVRTC {major}.{minor} no longer supports this GPU, which is \
                     sm_{architecture}. Put an older CUDA toolkit first on the library path"
                )));
            }
        };
        let identity = format!("// {maker} {major}.{minor} {target} {}\n", OPTIONS.join(" "));
        Ok(Self { architecture, target, identity })
    }

    /// The image of each source, from the cache or compiled on all cores.
    pub fn images(&self, sources: &[&str], cache: &Cache) -> Result<Vec<Vec<u8>>, Error> {
        self.for_each(sources, cache, |source| self.compile(source))
    }

    /// What the assembler says of each source: the registers and the spills of its functions.
    #[cfg(test)]
    pub fn reports(&self, sources: &[&str], cache: &Cache) -> Result<Vec<Vec<u8>>, Error> {
        self.for_each(sources, cache, |source| Ok(self.build(source, &["--ptxas-options=-v"])?.1))
    }

    fn for_each(
        &self,
        sources: &[&str],
        cache: &Cache,
        make: impl Fn(&str) -> Result<Vec<u8>, Error> + Sync,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let image =
            |source: &&str| cache.get_or_make(&(self.identity.clone() + source), || make(source));
        on_all_cores(sources, image).into_iter().collect()
    }

    pub fn compile(&self, source: &str) -> Result<Vec<u8>, Error> {
        self.build(source, &[]).map(|(image, _)| image)
    }

    /// The image and the log.
    fn build(&self, source: &str, more_options: &[&str]) -> Result<(Vec<u8>, Vec<u8>), Error> {
        let (source, mut program) = (format!("{source}\0"), null_mut());
        let target = format!("--gpu-architecture={}", self.target);
        let options = [&OPTIONS[..], &[&target], more_options]
            .concat()
            .into_iter()
            .map(|option| format!("{option}\0"));
        let options: Vec<_> = options.collect();
        let options: Vec<*const c_char> =
            options.iter().map(|option| option.as_ptr().cast()).collect();
        // SAFETY: all strings end in a zero, and the program is used only until it is destroyed.
        unsafe {
            let (text, name) = (source.as_ptr().cast(), c"hetr.cu".as_ptr());
            let created = nvrtcCreateProgram(&mut program, text, name, 0, null(), null());
            checked("nvrtcCreateProgram", created)?;
            let result = nvrtcCompileProgram(program, options.len() as i32, options.as_ptr());
            let log =
                output(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog).unwrap_or_default();
            let image = match result {
                nvrtcResult::NVRTC_SUCCESS if self.target.starts_with("sm") => {
                    output(program, nvrtcGetCUBINSize, nvrtcGetCUBIN)
                }
                nvrtcResult::NVRTC_SUCCESS => output(program, nvrtcGetPTXSize, nvrtcGetPTX),
                failure => {
                    let log = String::from_utf8_lossy(&log[..log.len().min(2000)]);
                    let problem = format!("{failure:?}: {}", log.trim_matches(['\0', '\n']));
                    Err(Error::Cuda { call: "nvrtcCompileProgram", problem })
                }
            };
            nvrtcDestroyProgram(&mut program);
            image.map(|image| (image, log))
        }
    }
}

/// # Safety
///
/// `program` is alive, and `get` writes as many bytes as `size` says.
unsafe fn output(
    program: nvrtcProgram,
    size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
    get: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
) -> Result<Vec<u8>, Error> {
    let mut len = 0;
    // SAFETY: the caller's promise.
    unsafe {
        checked("reading NVRTC's output", size(program, &mut len))?;
        let mut bytes = vec![0u8; len];
        checked("reading NVRTC's output", get(program, bytes.as_mut_ptr().cast())).map(|()| bytes)
    }
}
