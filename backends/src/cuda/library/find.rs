//! Where a library is: on the system's library path, or else in one of NVIDIA's wheels.

use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;

/// The `lib` folders of the wheels that `python3` can import, as those of PyTorch are.
static WHEELS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    // The empty entry is the current folder, from which nothing is loaded unasked.
    let script = "import sys; print(*filter(None, sys.path), sep='\\n')";
    let output = Command::new("python3").args(["-c", script]).output();
    let output = output.map(|output| output.stdout).unwrap_or_default();
    let wheels_in = |site: &str| {
        let packages =
            PathBuf::from(site).join("nvidia").read_dir().into_iter().flatten().flatten();
        let mut folders = Vec::from_iter(packages.map(|package| package.path().join("lib")));
        folders.sort();
        folders
    };
    String::from_utf8_lossy(&output).lines().flat_map(wheels_in).collect()
});

/// Opens the first of `names` that there is. cudarc tries the same names in the same order, and gets
/// one from a wheel by its name once it is open.
pub fn find(
    title: &str,
    names: &[String],
    symbols: &[&str],
    advice: &str,
) -> Result<Library, String> {
    let in_wheels =
        names.iter().flat_map(|name| WHEELS.iter().map(move |folder| folder.join(name)));
    let in_wheels = in_wheels.filter(|path| path.exists()).map(|path| path.display().to_string());
    let mut tried = Vec::new();
    for name in names.iter().cloned().chain(in_wheels) {
        // SAFETY: a library of this name is NVIDIA's, whose initialisers are sound.
        match unsafe { Library::new(&name) } {
            Ok(library) => {
                open_builtins(Path::new(&name));
                return match symbols.iter().find(|symbol| !exports(&library, symbol)) {
                    Some(symbol) => Err(format!("{title} in {name} lacks {symbol}. {advice}")),
                    None => Ok(library),
                };
            }
            Err(error) => {
                let cause = error.source().map(ToString::to_string).unwrap_or_default();
                if cfg!(unix) && !cause.contains(&format!("{name}: cannot open")) {
                    tried.push(format!("{name} ({cause})"));
                } else if cfg!(windows) || !name.contains("64") && !name.contains("nvcuda") {
                    tried.push(name);
                }
            }
        }
    }
    let (path, tried) = (if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" }, tried.join(", "));
    Err(format!(
        "cannot find {title}; tried {tried} in {path}, the system's folders and the packages of \
         python3. {advice}"
    ))
}

/// NVRTC opens `libnvrtc-builtins` by name, and does not look in its own folder.
fn open_builtins(library: &Path) {
    let (Some(folder), Some(name)) = (library.parent(), library.file_name()) else { return };
    let wanted = name.to_string_lossy().replace(".so", "-builtins.so");
    for file in folder.read_dir().into_iter().flatten().flatten() {
        if file.file_name().to_string_lossy().starts_with(&wanted) {
            // SAFETY: it is NVIDIA's, like the library beside it.
            std::mem::forget(unsafe { Library::new(file.path()) });
        }
    }
}

pub fn exports(library: &Library, symbol: &str) -> bool {
    // SAFETY: the address is not used.
    unsafe { library.get::<*const ()>(symbol.as_bytes()) }.is_ok()
}
