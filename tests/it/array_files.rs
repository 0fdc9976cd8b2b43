//! NumPy, safetensors and IDX files. `fixtures/arrays/make.py` wrote the fixtures.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use hetr::Element;
use hetr::data::{ArrayFiles, Arrays, Dataset};
use hetr::{bf16, f16};

use crate::common::*;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/fixtures/arrays").join(name)
}

fn bytes_of(name: &str) -> Vec<u8> {
    fs::read(fixture(name)).unwrap()
}

fn in_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) -> T {
    let mut file = tempfile::NamedTempFile::with_prefix("unnamed").unwrap();
    file.write_all(bytes).unwrap();
    read(file.path())
}

/// `read`, after checking that the file gives the same samples or an error too when it is streamed.
fn as_streamed(
    read: hetr::Result<Arrays>,
    opened: hetr::Result<ArrayFiles>,
) -> hetr::Result<Arrays> {
    let (Ok(arrays), Ok(files)) = (&read, &opened) else {
        assert!(read.is_err() && opened.is_err(), "{read:?}, but {opened:?}");
        return read;
    };
    assert!(arrays.names().eq(files.names()));
    for name in arrays.names() {
        let (array, file) = (arrays.clone().only([name]), files.clone().only([name]));
        let rows = Vec::from_iter((0..array.len()).rev().take(3));
        assert_eq!(file.batch(&rows), array.batch(&rows));
    }
    read
}

fn one(bytes: &[u8]) -> hetr::Result<Arrays> {
    in_file(bytes, |path| {
        as_streamed(Arrays::new().with_file("a", path), ArrayFiles::new().with_file("a", path))
    })
}

fn named(bytes: &[u8]) -> hetr::Result<Arrays> {
    in_file(bytes, |path| as_streamed(Arrays::read(path), ArrayFiles::open(path)))
}

fn just<T: Element>(shape: &[usize], values: impl IntoIterator<Item = T>) -> hetr::Result<Arrays> {
    Ok(Arrays::new().with("a", &array(shape, values)))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn npy(header: &str, elements: &[u8]) -> Vec<u8> {
    let len = (header.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &len[..], header.as_bytes(), elements].concat()
}

fn safetensors(header: &str, elements: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), elements].concat()
}

const IDX: [u8; 18] = [0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3, 1, 2, 3, 4, 5, 255];
const VALUES: [i64; 6] = [0, 1, 2, 3, 100, -1];

/// What the script calls `arrays`.
fn every_dtype() -> Arrays {
    fn of<T>(convert: fn(i64) -> T) -> hetr::ndarray::ArrayD<T> {
        array(&[2, 3], VALUES.map(convert))
    }
    Arrays::new()
        .with("bool", &of(|x| x != 0))
        .with("int8", &of(|x| x as i8))
        .with("int16", &of(|x| x as i16))
        .with("int32", &of(|x| x as i32))
        .with("int64", &of(|x| x))
        .with("uint8", &of(|x| x as u8))
        .with("uint16", &of(|x| x as u16))
        .with("uint32", &of(|x| x as u32))
        .with("uint64", &of(|x| x as u64))
        .with("float16", &of(|x| f16::from_f32(x as f32)))
        .with("float32", &of(|x| x as f32))
        .with("float64", &of(|x| x as f64))
        .with("scalar", &array(&[], [2.5f64]))
        .with("empty", &counting(&[0, 3]))
}

fn with_bf16() -> Arrays {
    every_dtype().with("bfloat16", &array(&[2, 3], VALUES.map(|x| bf16::from_f32(x as f32))))
}

#[test]
fn archives_from_python_read_in_every_dtype_and_layout() {
    for name in ["plain.npz", "compressed-fortran-big-endian.npz"] {
        let arrays = named(&bytes_of(name)).unwrap();
        assert_eq!(arrays, every_dtype(), "{name}");
        assert!(arrays.names().eq(every_dtype().names()));
    }
    assert_eq!(named(&bytes_of("plain.safetensors")), Ok(with_bf16()));
}

#[test]
fn npy_files_read_in_every_version_and_order() {
    for name in ["version-1.npy", "version-2.npy", "version-3.npy", "fortran.npy"] {
        assert_eq!(one(&bytes_of(name)), just(&[2, 3, 4], counting(&[24])), "{name}");
    }
    assert_eq!(one(&gzip(&bytes_of("fortran.npy"))), one(&bytes_of("version-1.npy")));
    assert_eq!(one(&bytes_of("loose-bools.npy")), just(&[4], [false, true, true, true]));
    for header in [
        "{u'descr': u'>u2', u'fortran_order': False, u'shape': (1L, 2L), }  \n",
        r#"{"shape":(1,2,),"fortran_order":False,"descr":">u2"}"#,
    ] {
        assert_eq!(one(&npy(header, &[1, 2, 0, 3])), just(&[1, 2], [258u16, 3]));
    }
}

#[test]
fn idx_files_read_in_every_element_type_gzipped_or_not() {
    assert_eq!(one(&IDX), just(&[2, 3], [1u8, 2, 3, 4, 5, 255]));
    assert_eq!(one(&gzip(&IDX)), one(&IDX));
    let single = |code: u8, element: &[u8]| one(&[&[0, 0, code, 1, 0, 0, 0, 1], element].concat());
    assert_eq!(single(0x09, &[0xfe]), just(&[1], [-2i8]));
    assert_eq!(single(0x0b, &[0xff, 0xfe]), just(&[1], [-2i16]));
    assert_eq!(single(0x0c, &[0, 0, 1, 2]), just(&[1], [258i32]));
    assert_eq!(single(0x0d, &[0x3f, 0xc0, 0, 0]), just(&[1], [1.5f32]));
    assert_eq!(single(0x0e, &[0x3f, 0xf8, 0, 0, 0, 0, 0, 0]), just(&[1], [1.5f64]));
    assert_fails_with(single(0x0a, &[0]), &["no element type 0x0a"]);

    // Longer than the file, so it arrives in pieces.
    let long = Vec::from_iter((0..0x21_0001).map(|i| (i % 251) as u8));
    let read = one(&gzip(&[&[0, 0, 8, 1, 0, 0x21, 0, 1], &long[..]].concat())).unwrap();
    assert!(read.get::<u8>("a").unwrap().as_slice() == Some(&long));
}

/// Arrays of over 4 MiB stay in their files.
#[test]
fn large_arrays_stream_from_every_kind_of_file() {
    const SHAPE: [usize; 3] = [700, 3, 256];
    let value = |row: usize, at: usize| (row * 1000 + at) as i64;
    let of_rows = |rows: &[usize]| {
        let values = rows.iter().flat_map(|&row| (0..768).map(move |at| value(row, at)));
        just(&[rows.len(), 3, 256], values).unwrap()
    };
    let (folder, whole) = (tempfile::tempdir().unwrap(), of_rows(&Vec::from_iter(0..SHAPE[0])));
    let path = |name: &str| folder.path().join(name);
    for name in ["a.npy", "a.npz", "a.safetensors"] {
        whole.write(path(name)).unwrap();
    }
    let columns = (0..256).flat_map(|last| (0..3).map(move |middle| middle * 256 + last));
    let fortran = columns.flat_map(|at| (0..700).map(move |row| value(row, at).to_be_bytes()));
    let header = "{'descr': '>i8', 'fortran_order': True, 'shape': (700, 3, 256)}";
    let fortran = npy(header, Vec::from_iter(fortran).as_flattened());
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    packed.write_all(&fortran).unwrap();
    fs::write(path("a.gz"), packed.finish().unwrap()).unwrap();

    let open = |name: &str| match name {
        "a.npy" | "a.gz" => ArrayFiles::new().with_file("a", path(name)).unwrap(),
        _ => ArrayFiles::open(path(name)).unwrap(),
    };
    let rows = [699, 0, 1, 2, 350, 350, 683];
    for name in ["a.npy", "a.npz", "a.safetensors", "a.gz"] {
        let files = open(name);
        assert_eq!(files.batch(&rows).unwrap(), of_rows(&rows), "{name}");
        assert_eq!(files.checksum("a"), whole.checksum("a"), "{name}");
        assert_fails_with(files.batch(&[700]), &["row 700 is out of range for 700 samples"]);
    }

    let files = open("a.npy");
    fs::write(path("a.npy"), "something else").unwrap();
    assert_fails_with(files.batch(&[0]), &["a.npy", "changed while it was in use"]);
    let mut damaged = fs::read(path("a.npz")).unwrap();
    damaged[4_250_000] ^= 1;
    fs::write(path("a.npz"), damaged).unwrap();
    assert_fails_with(open("a.npz").batch(&[0]), &["a.npz", "checksum"]);
}

#[test]
fn other_dtypes_are_refused_by_name() {
    assert_fails_with(one(&bytes_of("object.npy")), &["unnamed", "\"|O\"", "Python objects"]);
    assert_fails_with(one(&bytes_of("string.npy")), &["\"<U3\"", "strings"]);
    assert_fails_with(one(&bytes_of("complex.npy")), &["\"<c16\"", "complex"]);
    assert_fails_with(one(&bytes_of("structured.npy")), &["structured"]);
    let get = |file, name| named(&bytes_of(file)).unwrap().get::<f32>(name).map(drop);
    assert_fails_with(get("with-strings.npz", "names"), &["array \"names\"", "strings"]);
    assert_fails_with(get("with-f8.safetensors", "scale"), &["\"scale\"", "F8_E4M3"]);
}

#[test]
fn other_files_are_refused_by_name() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n";
    for read in [one, named] {
        assert_fails_with(read(pointer), &["unnamed", "Git LFS pointer"]);
        assert_fails_with(read(b"\xef\xbb\xbf\r\n<!DOCTYPE html>\n<html>"), &["HTML"]);
        assert_fails_with(read(&bytes_of("list.pickle")), &["pickle"]);
        assert_fails_with(read(b""), &["it is empty"]);
        assert_fails_with(read(b"a,b\n1,2\x1b"), &[r#"starts with "a,b\n1,2\x1b""#]);
    }
    assert_fails_with(named(&bytes_of("torch.pt")), &["torch.save"]);
    assert_fails_with(named(&bytes_of("fortran.npy")), &["not a .npz", "it is a .npy file"]);
    assert_fails_with(one(&bytes_of("plain.npz")), &["not a .npy", "such as a .npz"]);
    assert_fails_with(Arrays::read("absent"), &["absent", "No such file"]);
    assert_fails_with(Arrays::read(fixture("")), &["directory"]);
}

#[test]
fn damage_is_named() {
    assert_fails_with(one(&IDX[..16]), &["u8[2, 3] needs 6 bytes", "cut short"]);
    assert_fails_with(one(&[&IDX[..], &[0]].concat()), &["needs 6 bytes, and the file has more"]);
    let mut zipped = gzip(&IDX);
    let checksum = zipped.len() - 8;
    zipped[checksum] ^= 1;
    assert_fails_with(one(&zipped), &["checksum"]);

    let mut archive = bytes_of("plain.npz");
    let value = archive.windows(8).position(|bytes| bytes == 2.5f64.to_le_bytes()).unwrap();
    archive[value] ^= 1;
    assert_fails_with(named(&archive), &["array \"scalar\"", "checksum"]);

    assert_fails_with(one(b"\x93NUMPY\x04\x00"), &["version is 4.0"]);
    assert_fails_with(one(&npy("{'descr': '<f4', 'shape': (-1,)}", &[])), &["valid \"shape\""]);
    let tensors = |a: &str, b: &str| {
        let entry = |offsets| format!(r#"{{"dtype":"U8","shape":[2],"data_offsets":{offsets}}}"#);
        named(&safetensors(&format!(r#"{{"a":{},"b":{}}}"#, entry(a), entry(b)), &[0; 4]))
    };
    assert!(tensors("[2,4]", "[0,2]").is_ok());
    for (b, name) in [("[0,2]", "`b`"), ("[3,5]", "`b`"), ("[2,3]", "\"b\""), ("[2,0]", "\"b\"")] {
        assert_fails_with(tensors("[0,2]", b), &["header is damaged", name]);
    }
}

#[test]
fn huge_claims_take_no_memory() {
    let claim = |shape: &str| {
        npy(&format!("{{'descr': '<f8', 'fortran_order': False, 'shape': ({shape})}}"), &[0; 99])
    };
    assert_fails_with(one(&claim("100000000000,")), &["needs 800000000000 bytes", "cut short"]);
    assert_fails_with(one(&gzip(&claim("100000000000,"))), &["cut short"]);
    assert_fails_with(one(&claim("4294967296, 4294967296")), &["over the limit"]);
    assert_fails_with(one(&claim("0, 4294967296, 4294967296")), &["over the limit"]);
    assert_fails_with(one(&claim(&"1,".repeat(17))), &["17 axes"]);
    assert_fails_with(one(b"\x93NUMPY\x02\x00\xff\xff\xff\xff"), &["header", "over the limit"]);
    assert_fails_with(one(&[&[0, 0, 8, 3][..], &[255; 12]].concat()), &["over the limit"]);

    let header = r#"{"a":{"dtype":"U8","shape":[999999999999],"data_offsets":[0,999999999999]}}"#;
    assert_fails_with(named(&safetensors(header, &[0; 9])), &["cut short", "999999999999"]);
    let header_of = |len: u64| named(&[&len.to_le_bytes(), header.as_bytes()].concat());
    assert_fails_with(header_of(u64::MAX), &["header", "over the limit"]);
    assert_fails_with(header_of(99_999_999), &["cut short"]);
}

type Reader = fn(&[u8]) -> hetr::Result<Arrays>;

fn samples() -> [(Reader, Vec<u8>); 7] {
    [
        (one, IDX.into()),
        (one, gzip(&IDX)),
        (one, bytes_of("fortran.npy")),
        (one, bytes_of("version-3.npy")),
        (named, bytes_of("plain.npz")),
        (named, bytes_of("compressed-fortran-big-endian.npz")),
        (named, bytes_of("plain.safetensors")),
    ]
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    for (read, bytes) in samples() {
        for len in (9..bytes.len()).rev().step_by(1 + bytes.len() / 300) {
            assert_fails_with(read(&bytes[..len]), &["cut short"]);
        }
    }
}

/// `HETR_MUTATIONS=1000000` runs more.
#[test]
fn no_mutation_causes_a_panic() {
    let rounds = std::env::var("HETR_MUTATIONS").map_or(300, |count| count.parse().unwrap());
    let (mut random, mut outcomes) = (fastrand::Rng::with_seed(0), [0; 2]);
    for (read, bytes) in samples() {
        for _ in 0..rounds {
            let mut bytes = bytes.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                let end = bytes.len().min(at + random.usize(1..9));
                match random.u8(..6) {
                    0 => bytes[at] ^= 1 << random.u8(..8),
                    1 => bytes[at] = random.u8(..),
                    2 => bytes[at] = random.choice(*b"0123456789,()[]'\"-").unwrap(),
                    3 => bytes[at..end].fill(random.choice([0, 255, b'9']).unwrap()),
                    4 => bytes.insert(at, random.u8(..)),
                    _ => _ = bytes.remove(at),
                }
            }
            let outcome = read(&bytes);
            assert!(matches!(outcome, Ok(_) | Err(hetr::Error::File { .. })), "{outcome:?}");
            outcomes[usize::from(outcome.is_ok())] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > rounds / 10), "{outcomes:?}");
}

#[test]
fn what_is_written_reads_back() {
    let folder = tempfile::tempdir().unwrap();
    let odd_name = |arrays: Arrays| arrays.with("a/\"größe\" 1.npy", counting(&[2, 3]).t());
    for (name, arrays) in [
        ("a.npz", odd_name(every_dtype())),
        ("a.SAFETENSORS", odd_name(with_bf16())),
        ("none.npz", Arrays::new()),
        ("none.safetensors", Arrays::new()),
    ] {
        arrays.write(folder.path().join(name)).unwrap();
        let read = Arrays::read(folder.path().join(name)).unwrap();
        assert!(read == arrays && read.names().eq(arrays.names()), "{name}");
    }
    let path = folder.path().join("a.npy");
    just(&[2, 3, 4], counting(&[24])).unwrap().write(&path).unwrap();
    let without_spaces = |mut bytes: Vec<u8>| {
        bytes.retain(|byte| !b" ,".contains(byte));
        bytes
    };
    assert_eq!(without_spaces(fs::read(path).unwrap()), without_spaces(bytes_of("version-1.npy")));
}

#[test]
fn a_failed_write_leaves_the_file_and_a_good_one_keeps_links_and_permissions() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    every_dtype().write(path("a.npz")).unwrap();
    assert_fails_with(with_bf16().write(path("a.npz")), &["a.npz", "\"bfloat16\"", "no bf16"]);
    assert_fails_with(every_dtype().write(path("a.npy")), &["holds one array"]);
    assert_fails_with(every_dtype().write(path("a.pt")), &["must end in"]);
    assert_fails_with(every_dtype().write(path("absent/a.npz")), &["No such file"]);
    let reserved = Arrays::new().with("__metadata__", &counting(&[1]));
    assert_fails_with(reserved.write(path("a.safetensors")), &["__metadata__"]);
    assert_eq!(Arrays::read(path("a.npz")), Ok(every_dtype()));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

    fs::set_permissions(path("a.npz"), fs::Permissions::from_mode(0o640)).unwrap();
    symlink("a.npz", path("link.npz")).unwrap();
    reserved.write(path("link.npz")).unwrap();
    assert_eq!(Arrays::read(path("a.npz")), Ok(reserved));
    assert_eq!(fs::metadata(path("a.npz")).unwrap().permissions().mode() & 0o777, 0o640);
}
