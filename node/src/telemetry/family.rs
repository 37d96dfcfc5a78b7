//! A metric with its current values, and Prometheus's text format.

use std::fmt::Write;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

pub type Labels = Vec<(&'static str, String)>;

pub struct Family {
    pub name: String,
    pub help: &'static str,
    pub kind: Kind,
    pub samples: Vec<Sample>,
}

pub struct Sample {
    /// One of [`Kind::suffixes`].
    pub suffix: &'static str,
    pub labels: Labels,
    pub value: f64,
}

impl Kind {
    /// What the names of a family's series end in.
    pub fn suffixes(self) -> &'static [&'static str] {
        if self == Self::Histogram { &["_bucket", "_sum", "_count"] } else { &[""] }
    }
}

pub fn to_text(families: &[Family]) -> String {
    let mut text = String::new();
    for Family { name, help, kind, samples } in families {
        let kind = ["counter", "gauge", "histogram"][*kind as usize];
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for Sample { suffix, labels, value } in samples {
            let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            let labels: Vec<_> = labels.iter().map(|(label, value)| format!("{label}=\"{}\"", escape(value))).collect();
            let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
            let _ = writeln!(text, "{name}{suffix}{labels} {value}");
        }
    }
    text
}
