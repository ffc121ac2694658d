//! Filtering, sorting and paging by a request's query parameters, which work the same way for every list.

use std::cmp::Ordering;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::request::ApiRequest;
use crate::amqp::text;
use crate::catalog::Pattern;
use crate::management::http::error::{Error, Reply, Result};
use crate::management::http::fields::Fields;

const PAGE_SIZE: usize = 100;
const PAGE_SIZE_MAX: usize = 500;

enum Filter {
    /// In lower case.
    Text(String),
    Expression(Pattern),
}

/// The rows of one request. They are filtered first, then arranged, then written.
pub struct Listing<'a, T> {
    pub rows: Vec<T>,
    request: &'a ApiRequest,
    total: usize,
    filtered: usize,
    /// The number and the size of the page, if one is asked for.
    page: Option<(usize, usize)>,
    is_arranged: bool,
}

/// Absent values come first.
fn compare(a: &Value, b: &Value) -> Ordering {
    let rank = |value: &Value| match value {
        Value::Null => 0,
        Value::Bool(_) => 1,
        Value::Number(_) => 2,
        Value::String(_) => 3,
        Value::Array(_) | Value::Object(_) => 4,
    };
    match (a, b) {
        (Value::Bool(a), Value::Bool(b)) => a.cmp(b),
        (Value::Number(a), Value::Number(b)) => a.as_f64().unwrap_or(0.0).total_cmp(&b.as_f64().unwrap_or(0.0)),
        (Value::String(a), Value::String(b)) => a.cmp(b),
        _ => rank(a).cmp(&rank(b)),
    }
}

/// The positions of `keys` in sorted order. Sorting the rows themselves would compile a sort for each type of row.
fn sorted_positions(keys: &[Value]) -> Vec<usize> {
    let mut positions: Vec<_> = (0..keys.len()).collect();
    positions.sort_by(|&a, &b| compare(&keys[a], &keys[b]));
    positions
}

/// RabbitMQ takes every other value as false, and its clients send all sorts.
fn is_on(request: &ApiRequest, switch: &str) -> bool {
    request.query.get(switch).is_some_and(|value| value == "true")
}

fn filter(request: &ApiRequest) -> Result<Option<Filter>> {
    let Some(name) = request.query.text("name")?.filter(|name| !name.is_empty()) else { return Ok(None) };
    Ok(Some(if is_on(request, "use_regex") {
        Filter::Expression(Pattern::new(&format!("(?i){name}")).map_err(Error::bad)?)
    } else {
        Filter::Text(name.to_lowercase())
    }))
}

/// The number and size of the page that is asked for, if one is.
fn page(request: &ApiRequest, rows: usize) -> Result<Option<(usize, usize)>> {
    let Some(page) = request.query.integer("page")? else { return Ok(None) };
    let size = request.query.integer("page_size")?.unwrap_or(PAGE_SIZE);
    if !(1..=PAGE_SIZE_MAX).contains(&size) {
        return Err(Error::bad(format!("'page_size' must be from 1 to {PAGE_SIZE_MAX}, got {size}")));
    }
    let last = rows.div_ceil(size).max(1);
    if !(1..=last).contains(&page) {
        return Err(Error::bad(format!("'page' must be from 1 to {last}, got {page}")));
    }
    Ok(Some((page, size)))
}

/// For each row of one node's part of a list, whether it may be on the page that is asked for. The other nodes' rows
/// can only move it back, so one that is past that page here is past it in the whole list.
///
/// The rows must be in the order that the whole list starts with.
pub fn may_be_on_page<T, const N: usize>(
    request: &ApiRequest,
    rows: &[T],
    names: impl Fn(&T) -> [&[u8]; N],
    write: impl Fn(&T, &mut Fields<'_>),
) -> Result<Vec<bool>> {
    let Some(page) = request.query.integer::<usize>("page")? else { return Ok(vec![true; rows.len()]) };
    let end = page.saturating_mul(request.query.integer("page_size")?.unwrap_or(PAGE_SIZE));
    let mut listing = Listing::unpaged(request, rows.iter().enumerate().collect(), |(_, row)| names(row))?;
    listing.arrange(&|(_, row), out| write(row, out));
    let mut marks = vec![false; rows.len()];
    listing.rows.iter().take(end).for_each(|(position, _)| marks[*position] = true);
    Ok(marks)
}

impl<'a, T> Listing<'a, T> {
    /// `names` gives what the `name` parameter is looked for in.
    pub fn new<const N: usize>(
        request: &'a ApiRequest,
        rows: Vec<T>,
        names: impl Fn(&T) -> [&[u8]; N],
    ) -> Result<Self> {
        let listing = Self::unpaged(request, rows, names)?;
        Ok(Self { page: page(request, listing.filtered)?, ..listing })
    }

    fn unpaged<const N: usize>(
        request: &'a ApiRequest,
        mut rows: Vec<T>,
        names: impl Fn(&T) -> [&[u8]; N],
    ) -> Result<Self> {
        let total = rows.len();
        if let Some(filter) = filter(request)? {
            let matches = |name: &&[u8]| match &filter {
                Filter::Text(part) => text(name).to_lowercase().contains(part),
                Filter::Expression(pattern) => pattern.matches(name),
            };
            rows.retain(|row| names(row).iter().any(matches));
        }
        Ok(Self { request, total, filtered: rows.len(), rows, page: None, is_arranged: false })
    }

    /// Cuts the page out now if the order needs no statistics, so that those of the other rows need not be fetched.
    pub fn arrange_if_by_name(&mut self, write: impl Fn(&T, &mut Fields<'_>)) {
        if matches!(self.request.sort_field(), None | Some("name" | "vhost")) {
            self.arrange(&write);
        }
    }

    /// The field that the rows have yet to be sorted by.
    fn sort_field(&self) -> Option<&'a str> {
        self.request.sort_field().filter(|_| !self.is_arranged)
    }

    fn arrange(&mut self, write: &dyn Fn(&T, &mut Fields<'_>)) {
        let keys_at = |path| self.rows.iter().map(|row| sort_key(path, &|out| write(row, out))).collect::<Vec<_>>();
        let keys = self.sort_field().map(keys_at);
        self.arrange_by(keys);
    }

    /// `keys` has one for each row, if they are to be sorted.
    fn arrange_by(&mut self, keys: Option<Vec<Value>>) {
        if std::mem::replace(&mut self.is_arranged, true) {
            return;
        }
        if let Some(order) = keys.as_deref().map(sorted_positions) {
            let mut unsorted: Vec<_> = self.rows.drain(..).map(Some).collect();
            self.rows.extend(order.into_iter().map(|at| unsorted[at].take().expect("each position comes once")));
        }
        if is_on(self.request, "sort_reverse") {
            self.rows.reverse();
        }
        if let Some((number, size)) = self.page {
            self.rows.truncate(number * size);
            self.rows.drain(..(number - 1) * size);
        }
    }

    fn begin_body(&self) -> Body<'a> {
        let mut text = Vec::new();
        if let Some((number, size)) = self.page {
            let counts = json!({
                "page": number,
                "page_size": size,
                "page_count": self.filtered.div_ceil(size),
                "item_count": self.rows.len(),
                "filtered_count": self.filtered,
                "total_count": self.total,
            });
            text.extend(format!(r#"{},"items":"#, counts.to_string().trim_end_matches('}')).bytes());
        }
        text.push(b'[');
        Body { text, columns: self.request.columns(), is_paged: self.page.is_some() }
    }

    pub fn reply(mut self, write: impl Fn(&T, &mut Fields<'_>)) -> Reply {
        self.arrange(&write);
        let mut body = self.begin_body();
        self.rows.iter().try_for_each(|row| body.add_row(&|out| write(row, out)))?;
        body.finish()
    }

    /// The same for a list that may be long, so that other requests are served meanwhile. `write` must therefore take any
    /// lock anew for each row.
    pub async fn reply_in_slices(mut self, write: impl Fn(&T, &mut Fields<'_>)) -> Reply {
        let (mut slices, mut keys) = (self.request.node.reactors.priority.slices(), None);
        if let Some(path) = self.sort_field() {
            let keys = keys.insert(Vec::with_capacity(self.rows.len()));
            for row in &self.rows {
                keys.push(sort_key(path, &|out| write(row, out)));
                slices.step().await;
            }
        }
        self.arrange_by(keys);
        let mut body = self.begin_body();
        for row in self.rows {
            body.add_row(&|out| write(&row, out))?;
            slices.step().await;
        }
        body.finish()
    }
}

/// The value at a dotted path of the row that `write` writes.
fn sort_key(path: &str, write: &dyn Fn(&mut Fields<'_>)) -> Value {
    let fields = Fields::only(&[path], write);
    path.split('.').fold(fields, |mut value, name| value.get_mut(name).map(Value::take).unwrap_or_default())
}

/// An answer that is written row by row, since a long list is many times larger as a tree than as text.
struct Body<'a> {
    text: Vec<u8>,
    columns: Vec<&'a str>,
    is_paged: bool,
}

impl Body<'_> {
    fn add_row(&mut self, write: &dyn Fn(&mut Fields<'_>)) -> Result<()> {
        if self.text.last() != Some(&b'[') {
            self.text.push(b',');
        }
        serde_json::to_writer(&mut self.text, &Fields::only(&self.columns, write)).map_err(Error::internal)
    }

    fn finish(mut self) -> Reply {
        self.text.push(b']');
        self.text.extend(self.is_paged.then_some(b'}'));
        Ok(([(CONTENT_TYPE, "application/json")], self.text).into_response())
    }
}
