//! Prometheus's text format.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};

pub type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
pub struct Page {
    pub text: String,
    /// The family that samples are being added to. It is empty while they are left out.
    family: String,
    /// On the detailed page, the only families that are written.
    only: Option<BTreeSet<String>>,
}

impl Page {
    /// From now on only these families are written, and under the names that they have on the detailed page.
    pub fn keep_only(&mut self, names: BTreeSet<String>) {
        self.only = Some(names);
    }

    /// Whether the present family is left out.
    pub fn is_muted(&self) -> bool {
        self.family.is_empty()
    }

    /// Starts a family. `kind` is `gauge`, `counter`, `histogram` or `summary`.
    pub fn family(&mut self, name: &str, kind: &str, help: &str) -> &mut Self {
        self.family = match &self.only {
            Some(names) if !names.contains(name) => String::new(),
            Some(_) if !name.starts_with("rabbitmq_cluster_") => name.replacen('_', "_detailed_", 1),
            _ => name.into(),
        };
        if !self.is_muted() {
            // Writing to a string cannot fail.
            let _ = writeln!(self.text, "# HELP {0} {help}\n# TYPE {0} {kind}", self.family);
        }
        self
    }

    fn line<'a>(
        &mut self,
        suffix: &str,
        labels: impl IntoIterator<Item = &'a (&'a str, &'a str)>,
        value: impl Display,
    ) {
        if self.is_muted() {
            return;
        }
        self.text.extend([&self.family, suffix]);
        let mut separator = '{';
        for (name, value) in labels {
            self.text.push(std::mem::replace(&mut separator, ','));
            self.text.extend([name, "=\""]);
            value.chars().for_each(|letter| match letter {
                '\n' => self.text.push_str("\\n"),
                '"' | '\\' => self.text.extend(['\\', letter]),
                _ => self.text.push(letter),
            });
            self.text.push('"');
        }
        let _ = writeln!(self.text, "{} {value}", if separator == ',' { "}" } else { "" });
    }

    pub fn sample(&mut self, labels: Labels<'_>, value: impl Display) {
        self.line("", labels, value);
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, "gauge", help).sample(&[], value);
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.family(name, "counter", help).sample(&[], value);
    }

    /// `buckets` are upper bounds, each with the count up to it.
    pub fn histogram(&mut self, labels: Labels<'_>, buckets: impl Iterator<Item = (f64, u64)>, sum: f64, count: u64) {
        for (bound, count) in buckets.map(|(bound, count)| (bound.to_string(), count)).chain([("+Inf".into(), count)]) {
            self.line("_bucket", labels.iter().chain(&[("le", &*bound)]), count);
        }
        self.totals(labels, sum, count);
    }

    pub fn summary(&mut self, labels: Labels<'_>, quantiles: &[(&str, f64)], sum: f64, count: u64) {
        for (quantile, value) in quantiles {
            self.line("", labels.iter().chain(&[("quantile", *quantile)]), value);
        }
        self.totals(labels, sum, count);
    }

    fn totals(&mut self, labels: Labels<'_>, sum: f64, count: u64) {
        self.line("_sum", labels, sum);
        self.line("_count", labels, count);
    }
}
