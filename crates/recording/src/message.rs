//! Rare entries and checkpoints, as MessagePack with field names, so that fields can be added.
//!
//! rmp-serde's decoder is ready for any value in any place, and a copy of it for each of our types was a fifth of
//! the time that installing takes. This one reads only what each type asks for.

use rmp::{Marker, decode};
use serde::de::value::{Error, StrDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Visitor};
use serde::{Serialize, forward_to_deserialize_any};

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(message).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    T::deserialize(&mut Decoder(bytes)).ok()
}

type Result<T> = std::result::Result<T, Error>;

#[cold]
fn malformed<E>(_: E) -> Error {
    de::Error::custom("malformed")
}

/// The bytes that are left.
struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    fn peek(&self) -> Result<Marker> {
        decode::read_marker(&mut &*self.0).map_err(malformed)
    }

    fn bytes(&mut self, length: u32) -> Result<&'a [u8]> {
        self.0.split_off(..length as usize).ok_or(()).map_err(malformed)
    }

    #[inline(never)]
    fn unsigned(&mut self) -> Result<u64> {
        decode::read_int(&mut self.0).map_err(malformed)
    }

    #[inline(never)]
    fn signed(&mut self) -> Result<i64> {
        decode::read_int(&mut self.0).map_err(malformed)
    }

    #[inline(never)]
    fn text(&mut self) -> Result<&'a str> {
        let length = decode::read_str_len(&mut self.0).map_err(malformed)?;
        str::from_utf8(self.bytes(length)?).map_err(malformed)
    }

    #[inline(never)]
    fn array(&mut self) -> Result<Items<'_, 'a>> {
        Ok(Items { left: decode::read_array_len(&mut self.0).map_err(malformed)?, decoder: self })
    }

    #[inline(never)]
    fn map(&mut self) -> Result<Items<'_, 'a>> {
        Ok(Items { left: decode::read_map_len(&mut self.0).map_err(malformed)?, decoder: self })
    }

    /// Passes over one value, such as that of a field from a later release. However deep it is, this does not recurse.
    #[inline(never)]
    fn skip(&mut self) -> Result<()> {
        let mut left = 1u64;
        while left > 0 {
            left -= 1;
            match self.peek()? {
                Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => {
                    left += u64::from(self.array()?.left)
                }
                Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => left += 2 * u64::from(self.map()?.left),
                Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32 => _ = self.text()?,
                Marker::Bin8 | Marker::Bin16 | Marker::Bin32 => {
                    let length = decode::read_bin_len(&mut self.0).map_err(malformed)?;
                    self.bytes(length)?;
                }
                Marker::Null | Marker::True | Marker::False => _ = self.bytes(1)?,
                Marker::F32 => _ = self.bytes(5)?,
                Marker::F64 | Marker::U64 => _ = self.bytes(9)?,
                _ => _ = self.signed()?,
            }
        }
        Ok(())
    }
}

/// Defines methods that read one kind of value, and hand it to the visitor.
macro_rules! scalars {
    ($read:expr => $visit:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
            let read: fn(&mut Decoder<'a>) -> Result<_> = $read;
            visitor.$visit(read(self)?)
        }
    )*};
}

impl<'a> Deserializer<'a> for &mut Decoder<'a> {
    type Error = Error;

    scalars!(Decoder::unsigned => visit_u64: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    scalars!(Decoder::signed => visit_i64: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    scalars!(Decoder::text => visit_str: deserialize_char deserialize_str deserialize_string deserialize_identifier);
    scalars!(|this| decode::read_bool(&mut this.0).map_err(malformed) => visit_bool: deserialize_bool);
    scalars!(|this| decode::read_f32(&mut this.0).map_err(malformed) => visit_f32: deserialize_f32);
    scalars!(|this| decode::read_f64(&mut this.0).map_err(malformed) => visit_f64: deserialize_f64);

    forward_to_deserialize_any! { <V: Visitor<'a>> bytes byte_buf unit unit_struct }

    fn deserialize_any<V: Visitor<'a>>(self, _: V) -> Result<V::Value> {
        Err(de::Error::custom("a recorded type must say what it expects"))
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.skip()?;
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if self.peek()? != Marker::Null {
            return visitor.visit_some(self);
        }
        self.bytes(1)?;
        visitor.visit_none()
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(self.array()?)
    }

    fn deserialize_tuple<V: Visitor<'a>>(self, length: usize, visitor: V) -> Result<V::Value> {
        let items = self.array()?;
        if items.left as usize == length { visitor.visit_seq(items) } else { Err(malformed(())) }
    }

    fn deserialize_tuple_struct<V: Visitor<'a>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(self.map()?)
    }

    fn deserialize_struct<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        visitor.visit_enum(self)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// What is left of an array or a map.
struct Items<'d, 'a> {
    decoder: &'d mut Decoder<'a>,
    left: u32,
}

impl<'a> de::SeqAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'a>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.decoder).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left as usize)
    }
}

impl<'a> de::MapAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    fn next_key_seed<T: DeserializeSeed<'a>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    #[inline(never)]
    fn next_value_seed<T: DeserializeSeed<'a>>(&mut self, seed: T) -> Result<T::Value> {
        seed.deserialize(&mut *self.decoder)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left as usize)
    }
}

/// A variant is its name alone, or a map from its name to its contents.
impl<'d, 'a> de::EnumAccess<'a> for &'d mut Decoder<'a> {
    type Error = Error;
    type Variant = Contents<'d, 'a>;

    fn variant_seed<T: DeserializeSeed<'a>>(self, seed: T) -> Result<(T::Value, Self::Variant)> {
        let has_contents = self.peek()? == Marker::FixMap(1);
        self.bytes(has_contents.into())?;
        let variant = seed.deserialize(StrDeserializer::<Error>::new(self.text()?))?;
        Ok((variant, Contents(has_contents.then_some(self))))
    }
}

struct Contents<'d, 'a>(Option<&'d mut Decoder<'a>>);

impl<'d, 'a> Contents<'d, 'a> {
    fn expected(self) -> Result<&'d mut Decoder<'a>> {
        self.0.ok_or(()).map_err(malformed)
    }
}

impl<'a> de::VariantAccess<'a> for Contents<'_, 'a> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        self.0.map_or(Ok(()), Decoder::skip)
    }

    fn newtype_variant_seed<T: DeserializeSeed<'a>>(self, seed: T) -> Result<T::Value> {
        seed.deserialize(self.expected()?)
    }

    fn tuple_variant<V: Visitor<'a>>(self, length: usize, visitor: V) -> Result<V::Value> {
        self.expected()?.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'a>>(self, _: &[&str], visitor: V) -> Result<V::Value> {
        self.expected()?.deserialize_map(visitor)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Shape {
        Unit,
        Newtype(Option<u64>),
        Tuple(i32, f64, f32, char),
        Struct { flag: bool, map: BTreeMap<(u8, String), [i64; 2]> },
    }

    fn shapes() -> Vec<Shape> {
        let map = [((200, "é".repeat(200)), [i64::MIN, 70_000])].into();
        let (unit, tuple) = (Shape::Unit, Shape::Tuple(-40, 0.1, 0.5, '張'));
        vec![
            unit,
            Shape::Newtype(None),
            Shape::Newtype(Some(u64::MAX)),
            tuple,
            Shape::Struct { flag: true, map },
        ]
    }

    #[test]
    fn every_shape_comes_back_and_no_part_of_it_passes() {
        let bytes = encode(&shapes());
        assert_eq!(decode(&bytes), Some(shapes()));
        assert!((0..bytes.len()).all(|length| decode::<Vec<Shape>>(&bytes[..length]).is_none()));
    }

    #[test]
    fn fields_of_a_later_release_are_skipped() {
        #[derive(Serialize)]
        struct Later {
            new: Vec<Shape>,
            old: u8,
        }
        #[derive(Deserialize)]
        struct Earlier {
            old: u8,
        }
        assert_eq!(decode::<Earlier>(&encode(&Later { new: shapes(), old: 7 })).unwrap().old, 7);
        let deep = [&b"\x82\xa3new"[..], &[0x91; 1_000_000], b"\xc0\xa3old\x07"].concat();
        assert_eq!(decode::<Earlier>(&deep).unwrap().old, 7);
    }
}
