//! MessagePack with named fields, so that a later release can add some.

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

pub use rmp_serde::decode::Error as DecodeError;

const MAX_NESTING: usize = 32;

pub fn encode_into<T: Serialize + ?Sized>(buffer: &mut Vec<u8>, value: &T) {
    rmp_serde::encode::write_named(buffer, value).expect("our types serialize to memory");
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Bytes {
    let mut buffer = Vec::with_capacity(256);
    encode_into(&mut buffer, value);
    buffer.into()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(bytes);
    deserializer.set_max_depth(MAX_NESTING);
    T::deserialize(&mut deserializer)
}
