//! Messages as lists of fields, so that those which hetr does not know pass through as they are.

use prost::bytes::Bytes;
use prost::encoding::{
    DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field,
};

use super::Piece;
use crate::Result;

/// One field of a message that has been read.
#[derive(Clone)]
pub struct Field {
    pub tag: u32,
    /// With its key.
    whole: Bytes,
    /// Without its key and its length, if it is a message, a text or bytes. Otherwise it is empty.
    pub contents: Bytes,
}

pub fn fields(mut message: Bytes) -> Result<Vec<Field>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let mut rest = message.clone();
        let (tag, kind) = decode_key(&mut rest).map_err(damaged)?;
        let mut value = rest.clone();
        skip_field(kind, tag, &mut rest, DecodeContext::default()).map_err(damaged)?;
        let contents = match kind {
            WireType::LengthDelimited => {
                decode_varint(&mut value).map_err(damaged)?;
                value.slice(..value.len() - rest.len())
            }
            _ => Bytes::new(),
        };
        fields.push(Field { tag, whole: message.split_to(message.len() - rest.len()), contents });
    }
    Ok(fields)
}

pub fn damaged(error: prost::DecodeError) -> String {
    format!("it is damaged ({error})")
}

/// A message that is being written. It copies no tensor, and needs only the lengths of variables.
#[derive(Default)]
pub struct Output {
    pub pieces: Vec<Piece>,
    pub len: usize,
}

impl Output {
    pub fn push(&mut self, piece: Piece) {
        self.len += piece.len();
        self.pieces.push(piece);
    }

    pub fn copy(&mut self, field: &Field) {
        self.push(Piece::Bytes(field.whole.clone()));
    }

    fn start(&mut self, tag: u32, kind: WireType, number: u64) {
        let mut bytes = Vec::new();
        encode_key(tag, kind, &mut bytes);
        encode_varint(number, &mut bytes);
        self.push(Piece::Bytes(bytes.into()));
    }

    pub fn int(&mut self, tag: u32, value: u64) {
        self.start(tag, WireType::Varint, value);
    }

    pub fn piece(&mut self, tag: u32, piece: Piece) {
        self.start(tag, WireType::LengthDelimited, piece.len() as u64);
        self.push(piece);
    }

    pub fn bytes(&mut self, tag: u32, bytes: impl Into<Vec<u8>>) {
        self.piece(tag, Piece::Bytes(bytes.into().into()));
    }

    pub fn message(&mut self, tag: u32, inner: Self) {
        self.start(tag, WireType::LengthDelimited, inner.len as u64);
        self.len += inner.len;
        self.pieces.extend(inner.pieces);
    }
}
