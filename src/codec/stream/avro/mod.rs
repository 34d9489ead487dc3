//! Reads Avro's binary encoding: one bare record, one in Confluent's framing, or a container with its own schema.
//!
//! The decoder is ours because a message chooses its own counts, and in a container its own schema. Each
//! of those must be held to the limits on nesting and size before anything is allocated for it.

mod schema;

use std::borrow::Cow;

pub use schema::Schema;

use super::{Budget, Compression, Datum, Row, TakeRow, check_width, deeper};
use crate::model::{Reader, Short, Value};
use schema::AvroType;

const CONTAINER_MAGIC: &[u8] = b"Obj\x01";
/// The length of the marker that ends a container's header and each of its blocks.
const SYNC_LEN: usize = 16;
pub const MAX_SCHEMA_LEN: usize = 1 << 20;
/// The most bytes that a message's blocks may unpack to. The same limit applies separately to the names that
/// its values repeat.
const MAX_UNPACKED_LEN: usize = 64 << 20;
/// The most bytes that one block may unpack to, since a block is in memory whole. Writers make blocks a
/// thousand times smaller.
const MAX_UNPACKED_BLOCK_LEN: usize = 16 << 20;

/// The reason why a message cannot be read as Avro.
struct AvroError(String);

impl From<Short> for AvroError {
    fn from(_: Short) -> Self {
        "the data ends too early".into()
    }
}

impl<T: Into<String> + AsRef<str>> From<T> for AvroError {
    fn from(problem: T) -> Self {
        Self(problem.into())
    }
}

/// Passes each record of a message to `take`. A message that is no container needs `schema`.
pub(super) fn rows(payload: &[u8], schema: Option<&Schema>, take: TakeRow<'_>) -> Result<(), String> {
    let rows = match (payload.strip_prefix(CONTAINER_MAGIC), schema) {
        (Some(rest), _) => container(&mut Reader::new(rest), take),
        (None, Some(schema)) => AvroDecoder::new(schema).records(payload, 1, take),
        (None, None) => Err("the message is no container, and the stream has neither fields nor a SCHEMA_FILE; give it one of those, or a SCHEMA_REGISTRY".into()),
    };
    rows.map_err(|AvroError(problem)| format!("not Avro as expected: {problem}"))
}

/// Splits a message in Confluent's framing into its schema's id and its record.
pub fn split_framing(payload: &[u8]) -> Result<(u32, &[u8]), String> {
    match payload.split_first_chunk::<5>() {
        Some(([0, id @ ..], record)) => Ok((u32::from_be_bytes(*id), record)),
        _ => Err("not in Confluent's framing, which begins with a zero byte and the schema's id".into()),
    }
}

/// Passes the one record of a message in Confluent's framing to `take`.
pub(super) fn framed_row(payload: &[u8], schema: Option<&Schema>, take: TakeRow<'_>) -> Result<(), String> {
    let (id, record) = split_framing(payload)?;
    let schema = schema.ok_or_else(|| format!("the schema {id} is not known"))?;
    let row = AvroDecoder::new(schema).records(record, 1, take);
    row.map_err(|AvroError(problem)| format!("not Avro as expected for the schema {id}: {problem}"))
}

/// Reads a container from after its magic bytes: the header with the schema, and then the blocks.
fn container(input: &mut Reader<'_>, take: TakeRow<'_>) -> Result<(), AvroError> {
    let mut schema = None;
    let mut codec = &b"null"[..];
    blocks(input, |input| {
        match (bytes(input)?, bytes(input)?) {
            (b"avro.schema", json) => schema = Some(json).filter(|json| json.len() <= MAX_SCHEMA_LEN),
            (b"avro.codec", name) => codec = name,
            _ => {}
        }
        Ok(())
    })?;
    let schema = Schema::parse(schema.ok_or("the container has no schema of at most 1 MiB")?)?;
    let sync = input.take(SYNC_LEN)?;
    let mut decoder = AvroDecoder::new(&schema);
    let mut room = MAX_UNPACKED_LEN;
    while !input.rest().is_empty() {
        let count = length(input)?;
        let block = unpacked(bytes(input)?, codec, room.min(MAX_UNPACKED_BLOCK_LEN))?;
        if input.take(SYNC_LEN)? != sync {
            return Err("a block does not end with the container's marker".into());
        }
        room = room.saturating_sub(block.len());
        decoder.records(&block, count, take)?;
    }
    Ok(())
}

/// Decompresses a block, and fails if that gives more than `room` bytes.
fn unpacked<'a>(block: &'a [u8], codec: &[u8], room: usize) -> Result<Cow<'a, [u8]>, AvroError> {
    let too_large = || {
        let whole = MAX_UNPACKED_LEN >> 20;
        let block = MAX_UNPACKED_BLOCK_LEN >> 20;
        AvroError(format!(
            "the container unpacks to more than {whole} MiB, or a block to more than {block} MiB"
        ))
    };
    let out = match codec {
        b"null" => return Ok(block.into()),
        b"deflate" => Compression::Flate.unpack(block, room)?.ok_or_else(too_large)?,
        b"zstandard" => Compression::Zstd.unpack(block, room)?.ok_or_else(too_large)?,
        b"snappy" => {
            let (packed, checksum) = block.split_last_chunk().ok_or(Short)?;
            if snap::raw::decompress_len(packed).is_ok_and(|len| len > room) {
                return Err(too_large());
            }
            let out = snap::raw::Decoder::new().decompress_vec(packed).map_err(|cause| cause.to_string())?;
            if crc32fast::hash(&out) != u32::from_be_bytes(*checksum) {
                return Err("a block's checksum is wrong".into());
            }
            out
        }
        _ => return Err("the container's codec is none of null, deflate, snappy and zstandard".into()),
    };
    Ok(out.into())
}

/// Decodes the records of one message, within the message's limits.
struct AvroDecoder<'s> {
    schema: &'s Schema,
    budget: Budget,
    /// The bytes of all field names and enum symbols that the values have used so far.
    names_len: usize,
}

impl<'s> AvroDecoder<'s> {
    fn new(schema: &'s Schema) -> Self {
        Self { schema, budget: Budget::new(), names_len: 0 }
    }

    /// Passes `count` records to `take`. They must fill `bytes` exactly.
    fn records(&mut self, bytes: &[u8], count: usize, take: TakeRow<'_>) -> Result<(), AvroError> {
        let mut input = Reader::new(bytes);
        for _ in 0..count {
            take(Row::of(self.datum(&mut input, &self.schema.root, 0)?))?;
        }
        match input.rest().len() {
            0 => Ok(()),
            left => Err(format!("{left} bytes are left over, so the record has another schema").into()),
        }
    }

    /// Counts a name from the schema against the limit, and returns it.
    fn name(&mut self, name: &'s str) -> Result<Cow<'s, str>, AvroError> {
        self.names_len += name.len();
        if self.names_len > MAX_UNPACKED_LEN {
            return Err("the names of the record's fields are too long".into());
        }
        Ok(name.into())
    }

    /// Reads one value of the type `kind`.
    fn datum(
        &mut self,
        input: &mut Reader<'_>,
        kind: &'s AvroType,
        depth: usize,
    ) -> Result<Datum<'s>, AvroError> {
        // A reference or a union only leads to a value, which is counted then.
        let is_value = !matches!(kind, AvroType::Named(_) | AvroType::Union(_));
        self.budget.spend(usize::from(is_value))?;
        let sized = |input: &mut Reader<'_>, len: Option<usize>| match len {
            Some(len) => Ok(input.take(len)?.to_vec()),
            None => bytes(input).map(<[u8]>::to_vec),
        };
        let no_such = "a number names no choice of its enum or union";
        Ok(Datum::Scalar(match kind {
            AvroType::Null => return Ok(Datum::Null),
            AvroType::Named(place) => {
                return self.datum(input, self.schema.named.get(*place).ok_or(Short)?, depth);
            }
            AvroType::Union(choices) => {
                let choice =
                    choices.get(length(input)?).filter(|choice| !matches!(choice, AvroType::Union(_)));
                return self.datum(input, choice.ok_or(no_such)?, depth);
            }
            AvroType::Record(fields) => {
                let depth = deeper(depth)?;
                let members =
                    fields.iter().map(|(name, kind)| Ok((self.name(name)?, self.datum(input, kind, depth)?)));
                return members.collect::<Result<_, _>>().map(|members| Datum::object(members, depth));
            }
            AvroType::Array(kind) => {
                let depth = deeper(depth)?;
                let mut items = Vec::new();
                blocks(input, |input| {
                    items.push(self.datum(input, kind, depth)?);
                    Ok(())
                })?;
                return Ok(Datum::list(items, depth));
            }
            AvroType::Map(kind) => {
                let depth = deeper(depth)?;
                let mut members = Vec::new();
                blocks(input, |input| {
                    let name = text(input)?;
                    members.push((name, self.datum(input, kind, depth)?));
                    Ok(check_width(members.len())?)
                })?;
                return Ok(Datum::object(members, depth));
            }
            AvroType::Boolean => match input.u8()? {
                truth @ (0 | 1) => Value::Boolean(truth == 1),
                _ => return Err("a boolean is neither 0 nor 1".into()),
            },
            AvroType::Long => Value::Int64(long(input)?),
            AvroType::Float => Value::Float(f32::from_bits(input.u32()?.swap_bytes())),
            AvroType::Double => Value::Double(f64::from_bits(input.u64()?.swap_bytes())),
            AvroType::Text => Value::Text(text(input)?),
            AvroType::Enum(symbols) => Value::Text(self.name(symbols.get(length(input)?).ok_or(no_such)?)?),
            AvroType::Bytes(len) => Value::Blob(sized(input, *len)?.into()),
            AvroType::Decimal { len, scale } => {
                decimal(&sized(input, *len)?, *scale).ok_or("a decimal is too large")?
            }
            AvroType::Date => return Ok(Datum::Instant(i128::from(long(input)?) * 86_400_000_000_000)),
            AvroType::Instant(unit) => return Ok(Datum::Instant(unit.nanos(long(input)?))),
            AvroType::LocalTime(unit) => return Ok(Datum::LocalTime(unit.nanos(long(input)?))),
        }))
    }
}

/// Reads the items of an array or a map.
fn blocks<'a>(
    input: &mut Reader<'a>,
    mut item: impl FnMut(&mut Reader<'a>) -> Result<(), AvroError>,
) -> Result<(), AvroError> {
    loop {
        let count = long(input)?;
        if count == 0 {
            return Ok(());
        }
        if count < 0 {
            // A negative count is followed by the block's size in bytes, which is not needed.
            long(input)?;
        }
        for _ in 0..count.unsigned_abs() {
            item(input)?;
        }
    }
}

/// Reads a zigzag-encoded integer of variable length.
fn long(input: &mut Reader<'_>) -> Result<i64, AvroError> {
    let mut zigzag = 0;
    for shift in (0..64).step_by(7) {
        let byte = input.u8()?;
        zigzag |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    Err("a number has more than 64 bits".into())
}

fn length(input: &mut Reader<'_>) -> Result<usize, AvroError> {
    long(input)?.try_into().map_err(|_| "a length is negative".into())
}

fn bytes<'a>(input: &mut Reader<'a>) -> Result<&'a [u8], AvroError> {
    let len = length(input)?;
    Ok(input.take(len)?)
}

fn text(input: &mut Reader<'_>) -> Result<Cow<'static, str>, AvroError> {
    Ok(str::from_utf8(bytes(input)?).map_err(|_| "a string is not UTF-8")?.to_owned().into())
}

/// Converts an Avro decimal to a number. Returns `None` if it is empty or too large.
fn decimal(twos_complement: &[u8], scale: i32) -> Option<Value<'static>> {
    let (first, rest) = twos_complement.split_first()?;
    let unscaled = rest
        .iter()
        .try_fold(i128::from(*first as i8), |sum, byte| Some(sum.checked_mul(256)? + i128::from(*byte)))?;
    Value::from_number(&if scale == 0 { unscaled.to_string() } else { format!("{unscaled}e-{scale}") })
}
