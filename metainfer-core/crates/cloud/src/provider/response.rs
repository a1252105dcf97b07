//! Lenient response parsing: numbers and booleans may be strings, and empty lists `null`.

use std::collections::HashSet;

pub(super) use metainfer_server::fields::{some_text, text};
use serde_json::Value;

use super::{Error, ErrorKind};

/// CompShare's maximum page size.
pub(super) const PAGE_SIZE: usize = 100;

pub(super) fn parse_number(value: &Value) -> Option<f64> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    (number.is_finite() && number >= 0.0).then_some(number)
}

/// No GPU is free of charge, so a price of 0 means unknown.
pub(super) fn parse_price(value: &Value) -> Option<f64> {
    parse_number(value).filter(|price| *price > 0.0)
}

pub(super) fn parse_count(value: &Value) -> Option<u32> {
    parse_number(value).filter(|number| number.fract() == 0.0).map(|number| number as u32)
}

pub(super) fn is_true(value: &Value) -> bool {
    value == true || value.as_str().is_some_and(|text| text.eq_ignore_ascii_case("true"))
}

pub(super) fn get_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The names of a paged list's fields.
#[derive(Clone, Copy)]
pub(super) struct Pagination {
    pub(super) rows: &'static str,
    pub(super) total: &'static str,
    pub(super) id: &'static str,
}

/// The rows of all pages.
pub(super) struct Listing {
    pub(super) rows: Vec<Value>,
    is_complete: bool,
}

impl Pagination {
    /// `fetch_page` receives the number of pages and of rows already read.
    pub(super) fn read_pages(
        self,
        mut fetch_page: impl FnMut(usize, usize) -> Result<Value, Error>,
    ) -> Result<Listing, Error> {
        let (mut rows, mut ids) = (Vec::new(), HashSet::new());
        let (mut page_count, mut offset, mut first_total, mut is_complete) = (0, 0, None, true);
        loop {
            let response = fetch_page(page_count, offset)?;
            let total = parse_count(&response[self.total]).map(|total| total as usize);
            // A response of another shape must not be mistaken for an empty account.
            let is_list =
                total.is_some() || response.get(self.rows).is_some_and(|field| field.is_array() || field.is_null());
            // If a row is added or removed between pages, the others shift and one may be missed.
            is_complete &= is_list && *first_total.get_or_insert(total) == total;
            let (batch, before) = (get_items(&response[self.rows]), rows.len());
            rows.extend(batch.iter().filter(|row| some_text(&row[self.id]).is_some_and(|id| ids.insert(id))).cloned());
            (page_count, offset) = (page_count + 1, offset + batch.len());
            if rows.len() == before || total.map_or(batch.len() < PAGE_SIZE, |total| offset >= total) {
                is_complete &= rows.len() == offset && offset >= total.unwrap_or(0);
                return Ok(Listing { rows, is_complete });
            }
        }
    }
}

impl Listing {
    /// For instances, where a missing row would be mistaken for a deleted machine.
    pub(super) fn require_complete(self, provider_name: &str) -> Result<Vec<Value>, Error> {
        if self.is_complete {
            return Ok(self.rows);
        }
        let message = format!("{provider_name}'s list of instances is incomplete, or changed while it was read");
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}
