//! Counting the commands that a server has run.

use std::collections::BTreeMap;
use std::iter::Sum;

/// Calls by command name in lower case. Commands run inside scripts count too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Commands(BTreeMap<String, u64>);

impl Commands {
    /// Reads the reply to `INFO commandstats`. Subcommands count under their command.
    pub fn parse(commandstats: &str) -> Self {
        let mut commands = Self::default();
        for (name, calls) in commandstats.lines().filter_map(parse_line) {
            commands.add(name, calls);
        }
        commands
    }

    /// All calls.
    pub fn total(&self) -> u64 {
        self.0.values().sum()
    }

    /// The calls of one command.
    pub fn of(&self, name: &str) -> u64 {
        self.0.get(&name.to_lowercase()).copied().unwrap_or(0)
    }

    /// Each command with its calls, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, calls)| (name.as_str(), *calls))
    }

    /// The same without some commands, such as those of a heartbeat.
    #[must_use]
    pub fn without(mut self, names: &[&str]) -> Self {
        self.0.retain(|name, _| !names.iter().any(|other| other.eq_ignore_ascii_case(name)));
        self
    }

    /// The calls made after `mark` was taken.
    #[must_use]
    pub fn since(mut self, mark: &Self) -> Self {
        self.0.retain(|name, calls| {
            *calls = calls.saturating_sub(mark.of(name));
            *calls > 0
        });
        self
    }

    pub(crate) fn add(&mut self, name: &str, calls: u64) {
        *self.0.entry(name.to_lowercase()).or_default() += calls;
    }
}

impl Sum for Commands {
    fn sum<I: Iterator<Item = Self>>(servers: I) -> Self {
        let mut sum = Self::default();
        for (name, calls) in servers.flat_map(|commands| commands.0) {
            sum.add(&name, calls);
        }
        sum
    }
}

/// `cmdstat_client|list:calls=3,usec=41,...`
fn parse_line(line: &str) -> Option<(&str, u64)> {
    let (name, stats) = line.strip_prefix("cmdstat_")?.split_once(":calls=")?;
    Some((name.split('|').next()?, stats.split(',').next()?.parse().ok()?))
}
