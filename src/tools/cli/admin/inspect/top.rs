//! `zurau top`: the traffic of a running cluster by broker, topic, client and user.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, bail};
use indicatif::DecimalBytes;
use itertools::Itertools;
use serde_json::{Map, Value, json};
use zurau_client::admin::Admin;
use zurau_client::admin::metrics::Sample;
use zurau_wire::security::ANONYMOUS;

use super::CLEAR_SCREEN;
use super::readings::{OTHER, Reading, Readings, Warning, flag};
use crate::cli::admin::target::TargetArgs;
use crate::cli::output::{OutputArgs, say_error};

/// A client floods a broker if it makes over half of the load there, and more than this a second.
/// The alert in `config/prometheus/alerts.yml` has the same limits.
const FLOOD_OF_REQUESTS: f64 = 500.0;
const FLOOD_OF_BYTES: f64 = 50e6;
/// The quota that is proposed leaves a flooding client this share of what it takes.
const PROPOSED_SHARE: f64 = 0.1;
const WIDEST_NAME: usize = 40;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  zurau top --bootstrap-server localhost:9092
  zurau top --bootstrap-server localhost:9092 --count 1 --rows 100 --output json")]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// The time between two looks, over which the rates are measured
    #[arg(long, value_name = "SECONDS", default_value_t = 2)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    interval: u64,
    /// Stop after printing this many times
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// How many of the busiest topics, clients and users to show, and of the groups furthest behind
    #[arg(long, value_name = "N", default_value_t = 5)]
    rows: usize,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Clone, Copy)]
enum Unit {
    Number,
    Bytes,
    /// Seconds each second, shown in percent.
    Share,
}

/// A column's title, its name in JSON, its metric, its unit, and its weight in the order of rows.
/// Of a counter it shows the rise per second.
type Column = (&'static str, &'static str, &'static str, Unit, f64);

struct Layout {
    name: &'static str,
    /// The labels that tell the rows apart.
    keys: &'static [&'static str],
    /// Comes before the name of each column's metric.
    prefix: &'static str,
    columns: &'static [Column],
}

const LOAD: &[Column] = &[
    ("REQUESTS/S", "requests_per_second", "requests_total", Unit::Number, 1024.0),
    ("IN/S", "received_bytes_per_second", "received_bytes_total", Unit::Bytes, 1.0),
    ("OUT/S", "sent_bytes_per_second", "sent_bytes_total", Unit::Bytes, 1.0),
    ("THREAD", "thread_share", "handling_seconds_total", Unit::Share, 0.0),
    ("THROTTLED", "throttled_share", "throttled_seconds_total", Unit::Share, 0.0),
];

const BROKERS: Layout = Layout {
    name: "brokers",
    keys: &["broker"],
    prefix: "",
    columns: &[
        ("REQUESTS/S", "requests_per_second", "requests_total", Unit::Number, 0.0),
        ("ERRORS/S", "errors_per_second", "request_errors_total", Unit::Number, 0.0),
        ("IN/S", "produced_bytes_per_second", "produced_bytes_total", Unit::Bytes, 0.0),
        ("OUT/S", "fetched_bytes_per_second", "fetched_bytes_total", Unit::Bytes, 0.0),
        ("CPU", "cpu_share", "process_cpu_seconds_total", Unit::Share, 0.0),
        ("CONNECTIONS", "connections", "connections", Unit::Number, 0.0),
        ("LEADS", "leaders", "leaders", Unit::Number, 0.0),
        ("SIZE", "size_bytes", "log_bytes", Unit::Bytes, 0.0),
    ],
};
const TOPICS: Layout = Layout {
    name: "topics",
    keys: &["topic"],
    prefix: "topic_",
    columns: &[
        ("RECORDS/S", "produced_records_per_second", "produced_records_total", Unit::Number, 0.0),
        ("IN/S", "produced_bytes_per_second", "produced_bytes_total", Unit::Bytes, 1.0),
        ("OUT/S", "fetched_bytes_per_second", "fetched_bytes_total", Unit::Bytes, 1.0),
        // The size only orders the topics that are idle.
        ("SIZE", "size_bytes", "size_bytes", Unit::Bytes, 1e-18),
    ],
};
const CLIENTS: Layout =
    Layout { name: "clients", keys: &["client_id", "user"], prefix: "client_", columns: LOAD };
const USERS: Layout = Layout { name: "users", keys: &["user"], prefix: "user_", columns: LOAD };
const GROUPS: Layout = Layout {
    name: "groups",
    keys: &["group", "topic"],
    prefix: "group_",
    columns: &[
        ("LAG", "lag_records", "lag_records", Unit::Number, 1e-18),
        ("SECONDS", "lag_seconds", "lag_seconds", Unit::Number, 1.0),
    ],
};

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let admin = self.target.with(async |target| self.target.brokers(target).await).await?;
        let admin = admin.context("No broker is running")?;
        let is_live = io::stdout().is_terminal() && self.count.is_none();
        let (mut before, mut printed) = (self.read(&admin).await?, 0);
        while Some(printed) != self.count {
            tokio::time::sleep(Duration::from_secs(self.interval)).await;
            let after = match self.read(&admin).await {
                // A view that is left running outlasts a restart of the cluster.
                Err(error) if self.count.is_none() => {
                    say_error!("{error:#}");
                    continue;
                }
                after => after?,
            };
            let view = View::new(&before, &after, self.rows);
            self.output.print_update(&view.json(), |out, _| {
                let separator = if printed > 0 { "\n" } else { "" };
                write!(out, "{}", if is_live { CLEAR_SCREEN } else { separator })?;
                view.write(out)
            })?;
            (before, printed) = (after, printed + 1);
        }
        Ok(())
    }

    async fn read(&self, admin: &Admin) -> anyhow::Result<Readings> {
        let readings = Readings::take(admin, self.target.command_config()).await?;
        if readings.brokers.is_empty() {
            bail!("No broker gives its metrics. {}", gaps(&readings).join(" "));
        }
        Ok(readings)
    }
}

/// A sentence for each broker whose traffic is not shown.
fn gaps(readings: &Readings) -> Vec<String> {
    let missing = readings.missing.iter().map(|(id, error)| match error {
        Some(error) => format!("Broker {id}: {error}."),
        None => format!("Broker {id} is not a zurau broker that has them."),
    });
    let silent = readings.silent.iter().map(|id| format!("Broker {id} does not answer."));
    let off =
        readings.brokers.iter().filter(|it| it.metrics.total("produced_bytes_total").is_none());
    let off = off.map(|it| format!("Broker {} has zurau.metrics.enable=false.", it.broker));
    missing.chain(silent).chain(off).collect()
}

/// Two readings of one broker.
#[derive(Clone, Copy)]
struct Interval<'a> {
    before: &'a Reading,
    after: &'a Reading,
}

impl<'a> Interval<'a> {
    /// A gauge's samples as they are now, or a counter's with their rise per second.
    fn values(self, metric: &str) -> Vec<(&'a Sample, f64)> {
        let samples = self.after.metrics.samples(metric).iter();
        if !metric.ends_with("_total") {
            return samples.map(|sample| (sample, sample.value)).collect();
        }
        let earlier = self.before.metrics.samples(metric).iter();
        let earlier: HashMap<_, _> = earlier.map(|it| (&it.labels, it.value)).collect();
        let seconds = (self.after.taken_at - self.before.taken_at).as_secs_f64();
        // A series that is new, or has fallen, has counted from zero.
        let rise = |it: &Sample| {
            it.value - earlier.get(&it.labels).filter(|&&was| was <= it.value).unwrap_or(&0.0)
        };
        samples.map(|sample| (sample, rise(sample) / seconds)).collect()
    }

    fn flood(self) -> Option<Warning> {
        let dominant = |metric, least| {
            let rates = self.values(metric);
            let total: f64 = rates.iter().map(|(_, rate)| rate).sum();
            let (client, rate) = rates.into_iter().max_by(|(_, a), (_, b)| a.total_cmp(b))?;
            let floods = rate > least && rate > total / 2.0 && client.label("client_id") != OTHER;
            floods.then_some((client, rate, 100.0 * rate / total))
        };
        let by_bytes = |metric, verb, quota| {
            let (client, rate, share) = dominant(metric, FLOOD_OF_BYTES)?;
            let load = format!("{verb} {} a second, {share:.0} %", DecimalBytes(rate as u64));
            Some((client, load, format!("{quota}={:.0}", rate * PROPOSED_SHARE)))
        };
        let by_requests = || {
            let (client, rate, share) = dominant("client_requests_total", FLOOD_OF_REQUESTS)?;
            let mut handling = self.values("client_handling_seconds_total").into_iter();
            let busy = handling.find(|(it, _)| it.labels == client.labels)?.1;
            let percentage = (100.0 * busy * PROPOSED_SHARE).max(0.01);
            let load = format!("makes {rate:.0} requests a second, {share:.0} %");
            Some((client, load, format!("request_percentage={percentage:.2}")))
        };
        let (client, load, quota) =
            by_bytes("client_received_bytes_total", "sends", "producer_byte_rate")
                .or_else(|| by_bytes("client_sent_bytes_total", "reads", "consumer_byte_rate"))
                .or_else(by_requests)?;

        let (user, id) = (client.label("user"), client.label("client_id"));
        let entity = |kind, name| format!("--entity-type {kind} {}", flag("entity-name", name));
        let at = self.after;
        let limit = |entity: String| {
            at.command("configs", format!("--alter {entity} --add-config {quota}"))
        };
        // No quota can name an empty client id.
        let way_out = match (user, id) {
            (ANONYMOUS, "") => "give that program a client.id, because without one or a login any \
                                quota for it would slow every client"
                .to_owned(),
            (_, "") => {
                format!("slow all of that user's clients with {}", limit(entity("users", user)))
            }
            (ANONYMOUS, _) => format!("slow it down with {}", limit(entity("clients", id))),
            _ => {
                let both = format!("{} {}", entity("users", user), entity("clients", id));
                format!("slow it down with {}", limit(both))
            }
        };
        Some(Warning {
            kind: "flooding_client",
            about: format!("{id} of {user} on broker {}", at.broker),
            cause: format!(
                "Client {id:?} of user {user:?} floods broker {}: it {load} of what all clients do \
                 there.",
                at.broker
            ),
            way_out,
        })
    }
}

struct Table {
    layout: Layout,
    rows: Vec<(Vec<String>, Vec<f64>)>,
}

impl Table {
    /// Sums each column over the brokers.
    fn new(layout: Layout, intervals: &[Interval], most_rows: usize) -> Self {
        let (mut rows, columns) = (BTreeMap::<Vec<String>, Vec<f64>>::new(), layout.columns);
        for (interval, (place, column)) in
            intervals.iter().cartesian_product(columns.iter().enumerate())
        {
            for (sample, value) in interval.values(&format!("{}{}", layout.prefix, column.2)) {
                let name = layout.keys.iter().map(|&key| match key {
                    "broker" => interval.after.broker.to_string(),
                    _ => sample.label(key).to_owned(),
                });
                let row = rows.entry(name.collect()).or_insert_with(|| vec![0.0; columns.len()]);
                row[place] += value;
            }
        }
        let weight = |values: &[f64]| -> f64 {
            values.iter().zip(columns).map(|(value, column)| value * column.4).sum()
        };
        // Of brokers' ids, the shorter is the smaller.
        let in_order = rows.into_iter().sorted_by(|(a, first), (b, second)| {
            weight(second).total_cmp(&weight(first)).then(a[0].len().cmp(&b[0].len()))
        });
        Self { rows: in_order.take(most_rows).collect(), layout }
    }

    fn json(&self) -> Value {
        let rows = self.rows.iter().map(|(names, values)| {
            let names = self.layout.keys.iter().zip(names).map(|(&key, name)| match key {
                "broker" => (key, json!(name.parse::<i32>().ok())),
                _ => (key, json!(name)),
            });
            let values = self.layout.columns.iter().zip(values).map(|(it, n)| (it.1, json!(n)));
            Value::Object(names.chain(values).map(|(key, it)| (key.to_owned(), it)).collect())
        });
        rows.collect()
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Layout { keys, columns, .. } = self.layout;
        let titles = keys.iter().map(|key| key.to_uppercase().replace('_', " "));
        let titles = titles.chain(columns.iter().map(|column| column.0.to_owned())).collect_vec();
        let rows = self.rows.iter().map(|(names, values)| {
            let names = names.iter().map(|name| match name.char_indices().nth(WIDEST_NAME) {
                Some((end, _)) => format!("{}…", &name[..end]),
                None => name.clone(),
            });
            let values = values.iter().zip(columns).map(|(&value, column)| match column.3 {
                Unit::Number => format!("{value:.0}"),
                Unit::Bytes => DecimalBytes(value as u64).to_string(),
                Unit::Share => format!("{:.0} %", 100.0 * value),
            });
            names.chain(values).collect_vec()
        });
        let lines = [titles].into_iter().chain(rows).collect_vec();
        let width = |place: usize| lines.iter().map(|line| line[place].chars().count()).max();
        let widths = (0..lines[0].len()).filter_map(width).collect_vec();
        lines.iter().try_for_each(|line| {
            let cells = line.iter().zip(&widths).enumerate().map(|(place, (cell, &width))| {
                if place < keys.len() {
                    format!("{cell:width$}")
                } else {
                    format!("{cell:>width$}")
                }
            });
            writeln!(out, "{}", cells.format("  "))
        })
    }
}

struct View {
    tables: [Table; 5],
    warnings: Vec<Warning>,
    notes: Vec<String>,
}

impl View {
    fn new(before: &Readings, after: &Readings, most_rows: usize) -> Self {
        let intervals = after.brokers.iter().filter_map(|after| {
            let before = before.brokers.iter().find(|it| it.broker == after.broker)?;
            Some(Interval { before, after })
        });
        let intervals = intervals.collect_vec();
        let table = |layout| Table::new(layout, &intervals, most_rows);
        let brokers = Table::new(BROKERS, &intervals, usize::MAX);
        Self {
            tables: [brokers, table(TOPICS), table(CLIENTS), table(USERS), table(GROUPS)],
            warnings: intervals.iter().filter_map(|interval| interval.flood()).collect(),
            notes: gaps(after),
        }
    }

    fn json(&self) -> Map<String, Value> {
        let tables = self.tables.iter().map(|table| (table.layout.name, table.json()));
        let remarks = [("warnings", json!(self.warnings)), ("notes", json!(self.notes))];
        tables.chain(remarks).map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", jiff::ZonedDateTime::now().strftime("%F %T"))?;
        // A cluster without logins has one user, whose row would say nothing.
        let is_telling = |table: &&Table| match table.layout.keys {
            ["user"] => table.rows.iter().any(|(name, _)| name[0] != ANONYMOUS),
            _ => !table.rows.is_empty(),
        };
        for table in self.tables.iter().filter(is_telling) {
            writeln!(out)?;
            table.write(out)?;
        }
        self.warnings.iter().try_for_each(|warning| writeln!(out, "\n{warning}"))?;
        self.notes.iter().try_for_each(|note| writeln!(out, "\nNote: {note}"))
    }
}
