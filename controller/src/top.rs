//! `headrace top`: rates of nodes, drives and buckets, from the differences between two statuses.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::Args;
use console::{Term, truncate_str};
use headrace::{Client, DriveStatus, NodeReport, NodeStatus};

use crate::{
    Outcome,
    interrupt::interruptible,
    output::{self, Output},
    status,
    table::{or_dash, table},
    units,
};

const GRAPH_POINTS: usize = 16;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(Args)]
pub struct Top {
    /// The time between two screens
    #[arg(long, value_parser = units::parse_duration, default_value = "1s")]
    interval: Duration,
    /// Stop after this many screens [default: run until Ctrl-C]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

impl Top {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        ensure!(!output.json, "top has no JSON form; `headrace status --json` has the counters that it shows");
        interruptible(async {
            let (terminal, mut graphs) = (Term::stdout(), Graphs::default());
            let mut before = client.status().await?;
            for screen in 0..self.count.unwrap_or(u64::MAX) {
                tokio::time::sleep(self.interval).await;
                let now = client.status().await?;
                let tables = tables(&before, &now, &mut graphs);
                match terminal.size_checked().filter(|_| terminal.is_term()) {
                    Some((rows, columns)) => {
                        if screen == 0 {
                            terminal.clear_screen()?;
                        }
                        output::print(&in_place(&fit(&tables, rows.into(), columns.into())))?;
                    }
                    None => output::print(&(tables.join("\n") + "\n"))?,
                }
                before = now;
            }
            Ok(Outcome::Done)
        })
        .await
    }
}

/// A node's status at both ends of an interval.
struct Change<'a> {
    before: &'a NodeStatus,
    now: &'a NodeStatus,
}

impl<'a> Change<'a> {
    /// `None` if the node was unreachable at either end, or restarted in between.
    fn of(node: &'a NodeReport, earlier: &'a [NodeReport]) -> Option<Self> {
        let before = earlier.iter().find(|earlier| earlier.member.id == node.member.id)?.status.as_ref().ok()?;
        Some(Self { before, now: node.status.as_ref().ok()? }).filter(|change| change.now.uptime_ms > before.uptime_ms)
    }

    fn per_second(&self, before: u64, now: u64) -> f64 {
        now.saturating_sub(before) as f64 * 1000.0 / (self.now.uptime_ms - self.before.uptime_ms) as f64
    }

    fn rate(&self, counter: impl Fn(&NodeStatus) -> u64) -> f64 {
        self.per_second(counter(self.before), counter(self.now))
    }

    fn drive_rate(&self, drive: &DriveStatus, counter: impl Fn(&DriveStatus) -> u64) -> f64 {
        let before = self.before.drives.iter().find(|before| before.id == drive.id);
        self.per_second(before.map_or(0, &counter), counter(drive))
    }
}

fn tables(before: &[NodeReport], now: &[NodeReport], graphs: &mut Graphs) -> [String; 3] {
    let (mut nodes, mut drives) = (Vec::new(), Vec::new());
    let mut buckets = BTreeMap::<_, (u64, u64)>::new();
    for node in now {
        let change = Change::of(node, before);
        nodes.push(node_row(node, change.as_ref(), graphs));
        let Some(change) = change else { continue };
        drives.extend(change.now.drives.iter().map(|drive| drive_row(node, drive, &change, graphs)));
        for bucket in &change.now.buckets {
            let total = buckets.entry(&bucket.name).or_default();
            *total = (total.0 + bucket.objects, total.1 + bucket.used_bytes);
        }
    }
    let bucket_row = |(name, (objects, bytes)): (&String, (u64, u64))| {
        [name.clone(), objects.to_string(), units::size(bytes), graphs.draw(name, bytes as f64)]
    };
    [
        table(["NODE", "STATE", "USED", "CPU", "SESSIONS", "READS/S", "MEMORY HITS", "READS"], nodes),
        table(["NODE", "DRIVE", "IOPS", "READ/S", "WRITTEN/S", "QUEUE", "LATENCY", "BYTES"], drives),
        table(["BUCKET", "OBJECT COPIES", "USED", "SIZE"], buckets.into_iter().map(bucket_row)),
    ]
}

fn node_row(node: &NodeReport, change: Option<&Change>, graphs: &mut Graphs) -> [String; 8] {
    let (used, capacity) = status::space(node);
    let reads = change.map(|change| change.rate(|status| status.memory_hits + status.memory_misses));
    let hits = change.map(|change| change.rate(|status| status.memory_hits));
    [
        node.member.name.clone(),
        node.state().into(),
        or_dash(used.and_then(|used| percent(used as f64, capacity as f64))),
        or_dash(change.and_then(|change| percent(change.rate(|status| status.cpu_us), 1e6))),
        or_dash(change.map(|change| change.now.connections.to_string())),
        or_dash(reads.map(|reads| format!("{reads:.0}"))),
        or_dash(hits.zip(reads).and_then(|(hits, reads)| percent(hits, reads))),
        graphs.draw(&node.member.id.to_string(), reads.unwrap_or(0.0)),
    ]
}

fn drive_row(node: &NodeReport, drive: &DriveStatus, change: &Change, graphs: &mut Graphs) -> [String; 8] {
    let operations = change.drive_rate(drive, |drive| drive.reads + drive.writes);
    let (read, written) =
        (change.drive_rate(drive, |drive| drive.read_bytes), change.drive_rate(drive, |drive| drive.written_bytes));
    // The time that operations spend in a second is also how many are in flight on average.
    let busy_us = change.drive_rate(drive, |drive| drive.latency_sum_us);
    [
        node.member.name.clone(),
        if drive.state == "serving" { drive.path.clone() } else { format!("{} ({})", drive.path, drive.state) },
        format!("{operations:.0}"),
        units::size(read as u64),
        units::size(written as u64),
        format!("{:.1}", busy_us / 1e6),
        or_dash((operations > 0.0).then(|| format!("{:.0} µs", busy_us / operations))),
        graphs.draw(&drive.id, read + written),
    ]
}

fn percent(part: f64, whole: f64) -> Option<String> {
    (whole > 0.0).then(|| format!("{:.0}%", 100.0 * part / whole))
}

/// Shares the terminal's rows among the tables. Those that need less leave the rest to the others.
fn fit(tables: &[String; 3], rows: usize, columns: usize) -> String {
    let lines = tables.each_ref().map(|table| table.lines().collect::<Vec<_>>());
    let fits = |most: &usize| lines.iter().map(|lines| lines.len().min(*most) + 1).sum::<usize>() <= rows;
    let most = (2..=rows).rev().find(fits).unwrap_or(2);
    let shown = lines.map(|lines| {
        let kept = if lines.len() > most { most - 1 } else { lines.len() };
        let rest = (kept < lines.len()).then(|| format!("and {} more\n", lines.len() - kept));
        lines[..kept]
            .iter()
            .map(|line| format!("{}\n", truncate_str(line, columns, "")))
            .chain(rest)
            .collect::<String>()
    });
    // The last row is the cursor's. More would scroll the first table away.
    shown.join("\n").split_inclusive('\n').take(rows.saturating_sub(1)).collect()
}

/// Draws over the previous screen. Clearing that would flicker, and push it into the terminal's history.
fn in_place(screen: &str) -> String {
    const HOME: &str = "\x1b[H";
    const ERASE_LINE: &str = "\x1b[2K";
    const ERASE_BELOW: &str = "\x1b[J";
    let lines: String = screen.lines().map(|line| format!("{ERASE_LINE}{line}\n")).collect();
    format!("{HOME}{lines}{ERASE_BELOW}")
}

/// The latest values of each row.
#[derive(Default)]
struct Graphs(HashMap<String, VecDeque<f64>>);

impl Graphs {
    /// Adds a value, and draws the row's values from zero to the highest of them.
    fn draw(&mut self, row: &str, value: f64) -> String {
        let values = self.0.entry(row.into()).or_default();
        values.push_back(value);
        values.drain(..values.len().saturating_sub(GRAPH_POINTS));
        let highest = values.iter().copied().fold(1.0, f64::max);
        values.iter().map(|value| BARS[(value / highest * 7.0).round() as usize]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn graphs_scale_to_their_highest_value() {
        let mut graphs = Graphs::default();
        assert_eq!([0.0, 70.0, 30.0].map(|value| graphs.draw("row", value)), ["▁", "▁█", "▁█▄"]);
    }

    #[test]
    fn a_long_table_is_cut_to_leave_room_for_the_short_ones() {
        let tables = ["A\n1\n2\n3\n4\n5\n".into(), "B\nwide row\n".into(), "C\n".into()];
        assert_eq!(fit(&tables, 10, 4), "A\n1\n2\nand 3 more\n\nB\nwide\n\nC\n");
        assert_eq!(fit(&tables, 4, 4), "A\nand 5 more\n\n");
    }
}
