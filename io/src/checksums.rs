//! What makes a safetensors file a checkpoint: a format, a version and checksums in its metadata.

use std::collections::BTreeMap;
use std::io;

use crate::refuse;
use crate::safetensors::Header;

pub type Metadata = BTreeMap<String, String>;

const FORMAT: &str = "hetr-checkpoint";
const VERSION: u64 = 1;
const HEADER_CRC: &str = "header_crc32";

fn crc_key(tensor: &str) -> String {
    format!("crc32.{tensor}")
}

/// Of one width, so that a header has its final length before the tensors are written.
fn hex(crc: u32) -> String {
    format!("{crc:08x}")
}

/// Gives `header` this metadata, and the checksums of its tensors in their order.
pub fn seal(header: &mut Header, mut metadata: Metadata, crcs: impl Iterator<Item = u32>) {
    metadata.insert("format".into(), FORMAT.into());
    metadata.insert("version".into(), VERSION.to_string());
    metadata.extend(header.entries.keys().map(|name| crc_key(name)).zip(crcs.map(hex)));
    metadata.insert(HEADER_CRC.into(), header_crc(header, &metadata));
    header.metadata = Some(metadata);
}

/// The metadata of a sound checkpoint, or `None` for a plain safetensors file.
pub fn check(header: &Header) -> io::Result<Option<Metadata>> {
    // Either mark will do, so that damage to one does not turn the checks off.
    let is_marked = |metadata: &&Metadata| {
        metadata.get("format").is_some_and(|it| it == FORMAT) || metadata.contains_key(HEADER_CRC)
    };
    let Some(metadata) = header.metadata.as_ref().filter(is_marked) else { return Ok(None) };
    if let Some(Ok(version)) = metadata.get("version").map(|version| version.parse::<u64>())
        && version > VERSION
    {
        return refuse(format!(
            "it is a checkpoint of version {version}, and this hetr reads only version {VERSION}"
        ));
    }
    if metadata.get(HEADER_CRC) != Some(&header_crc(header, metadata)) {
        return refuse("it is damaged: its header does not match its checksum");
    }
    Ok(Some(metadata.clone()))
}

pub fn check_tensor(metadata: &Metadata, name: &str, crc: u32) -> io::Result<()> {
    match metadata.get(&crc_key(name)) == Some(&hex(crc)) {
        true => Ok(()),
        false => refuse(format!("it is damaged: {name:?} does not match its checksum")),
    }
}

/// Of what the header means rather than of its text, so that any library may rewrite the file.
fn header_crc(header: &Header, metadata: &Metadata) -> String {
    let mut text = String::new();
    for (key, value) in metadata.iter().filter(|(key, _)| *key != HEADER_CRC) {
        text += &format!("{key}\0{value}\0");
    }
    for (name, entry) in BTreeMap::from_iter(&header.entries) {
        let lens: String = entry.shape.iter().map(|len| format!("{len},")).collect();
        text += &format!("{name}\0{}\0{lens}\0", entry.code);
    }
    hex(crc32fast::hash(text.as_bytes()))
}
