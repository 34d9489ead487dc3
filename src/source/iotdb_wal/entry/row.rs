//! Decodes inserts of single rows.

use std::borrow::Cow;
use std::iter::once;

use super::table::{self, Category};
use super::{EntryError, FieldReader, fields};
use crate::model::{Batches, DataType, Layout, path, put_names};

/// The type tag of a null that a type code follows.
const TYPED_NULL: u8 = 0xfd;
/// The type tag of a null that nothing follows.
const NULL: u8 = 0xfe;

/// One column of a row.
struct RowCell<'a> {
    name: Cow<'a, str>,
    value: Option<(DataType, &'a [u8])>,
    category: Category,
}

/// How many lists of measurements are remembered. Each costs a comparison for a row that has none of them.
const MAX_KNOWN_LISTS: usize = 16;
/// A longer list of measurements is not remembered.
const MAX_LIST_LEN: usize = 64 << 10;

/// The measurements of a row, as the log has them and as a batch has them.
#[derive(Default)]
struct KnownList {
    /// The count and the schemas.
    logged: Vec<u8>,
    encoded: Vec<u8>,
    width: usize,
}

/// The lists of measurements that the last rows had. Devices repeat them with each row, and comparing a list costs
/// less than decoding it.
#[derive(Default)]
pub struct KnownLists {
    lists: Vec<KnownList>,
    /// How many lists have been added. The next one replaces the oldest.
    added: usize,
}

impl KnownLists {
    /// Returns the list that `bytes` start with.
    fn find(&self, bytes: &[u8]) -> Option<&KnownList> {
        self.lists.iter().find(|list| bytes.starts_with(&list.logged))
    }

    fn add(&mut self, logged: &[u8], cells: &[RowCell<'_>]) {
        if logged.len() > MAX_LIST_LEN {
            return;
        }
        if self.lists.len() < MAX_KNOWN_LISTS {
            self.lists.push(KnownList::default());
        }
        if let Some(list) = self.lists.get_mut(self.added % MAX_KNOWN_LISTS) {
            logged.clone_into(&mut list.logged);
            list.encoded.clear();
            put_names(&mut list.encoded, cells.iter().map(|cell| &cell.name));
            list.width = cells.len();
        }
        self.added += 1;
    }
}

/// Reads the rest of a row whose measurements are `known`, if all its values have a fixed width. Their tags and
/// bytes are then the columns of a batch as they stand. Returns those, and the row's layout.
fn read_known<'a>(fields: &mut FieldReader<'a>, known: &KnownList) -> Option<(&'a [u8], Layout<'static>)> {
    let mut reader = FieldReader::new(fields.rest().get(known.logged.len()..)?);
    let start = *reader;
    for _ in 0..known.width {
        let data_type = fields::data_type_of(reader.u8().ok()?)?;
        reader.take(data_type.width()?).ok()?;
    }
    let columns = reader.since(start);
    let layout = Layout::of_tree(reader.bool().ok()?);
    *fields = reader;
    Some((columns, layout))
}

/// Reads `count` rows, each into its own batch. Only table-model rows have a `database`.
pub(super) fn read(
    fields: &mut FieldReader<'_>,
    count: usize,
    database: Option<&str>,
    known_lists: &mut KnownLists,
    out: &mut Batches,
) -> Result<(), EntryError> {
    let mut cells = Vec::new();
    for _ in 0..count {
        let time = fields.i64()?;
        let mut device = fields.name()?;
        let known = known_lists.find(fields.rest()).filter(|_| database.is_none());
        if let Some(known) = known
            && let Some((columns, layout)) = read_known(fields, known)
        {
            out.push_encoded_row(layout, &device, &known.encoded, time, columns);
            continue;
        }
        let list_start = **fields;
        cells.clear();
        for _ in 0..fields.count()? {
            cells.push(RowCell { name: fields.schema()?.name, value: None, category: Category::Field });
        }
        if known.is_none() && database.is_none() {
            known_lists.add(fields.since(list_start), &cells);
        }
        for cell in &mut cells {
            cell.value = tagged_value(fields)?;
        }
        let mut layout = Layout::of_tree(fields.bool()?);
        let table_tags;
        if let Some(database) = database {
            for cell in &mut cells {
                cell.category = Category::read(fields)?;
                cell.name = path::quote(&cell.name).into_owned().into();
            }
            let tags = cells.iter().filter(|cell| cell.category == Category::Tag);
            table_tags = table::tags(tags.clone().map(|tag| (&*tag.name, tag.value.is_none())));
            layout = Layout::Table(&table_tags);
            device = path::of_table(database, &device, tags.map(|tag| Some(tag.value?.1))).into();
        }
        write(layout, &device, time, &cells, out);
    }
    Ok(())
}

/// Reads a type tag and its value. The tag decides the type, whatever the schema says.
fn tagged_value<'a>(fields: &mut FieldReader<'a>) -> Result<Option<(DataType, &'a [u8])>, EntryError> {
    match fields.u8()? {
        NULL => Ok(None),
        TYPED_NULL => {
            // Skips the type code.
            fields.u8()?;
            Ok(None)
        }
        code => {
            let data_type = fields::data_type(code)?;
            Ok(Some((data_type, fields.value(data_type)?)))
        }
    }
}

/// Adds a batch with the row's fields that are not null.
fn write(layout: Layout<'_>, device: &str, time: i64, cells: &[RowCell<'_>], out: &mut Batches) {
    let forwarded = cells.iter().filter(|cell| cell.category == Category::Field);
    let points = forwarded.filter_map(|cell| Some((&cell.name, cell.value?)));
    let mut batch = out.begin_in(layout, device, points.clone().map(|(name, _)| name), once(time));
    for (_, (data_type, bytes)) in points {
        match data_type.width() {
            Some(_) => batch.fixed(data_type, once(false), bytes),
            None => batch.varying(data_type, once(Some(bytes))),
        }
    }
}
