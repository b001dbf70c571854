//! Redis Cluster: the slot of a key, and keeping the layout current.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, select_ok};
use redis::{Value, cmd, from_redis_value_ref};

use super::dial::{Connection, Endpoint, within};
use super::fault::Fault;
use super::hello::{Mode, vet};
use super::net::{Layout, Net};

const SLOTS: u16 = 16_384;
const POLL_HEALTHY: Duration = Duration::from_secs(1);
const POLL_TROUBLED: Duration = Duration::from_millis(200);
/// Keeps redirections from setting the rate of look-ups.
const REST: Duration = Duration::from_millis(25);
/// A node that is cut off from the others keeps an old layout, so several are asked.
const WITNESSES: usize = 3;

/// Our keys hold no braces, so there is no hash tag to look for.
pub(super) fn slot(key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key) % SLOTS
}

struct Report {
    layout: Layout,
    /// Replicas too, which are the way back in if every primary is replaced.
    members: Vec<Endpoint>,
}

pub(super) async fn follow(net: &Arc<Net>, seeds: &[Endpoint]) {
    let mut members = Vec::new();
    loop {
        let report = match ask_primaries(net).await {
            Some(report) => Ok(report),
            None => {
                ask_anyone(
                    net,
                    seeds.iter().chain(members.iter().filter(|member| !seeds.contains(member))),
                )
                .await
            }
        };
        match report {
            Ok(report) => {
                members = report.members;
                net.install(report.layout);
            }
            Err(fault) => net.report(fault.error),
        }
        tokio::time::sleep(REST).await;
        if net.all_primaries_answer() {
            let _ = tokio::time::timeout(POLL_HEALTHY, net.outdated.notified()).await;
        } else {
            tokio::time::sleep(POLL_TROUBLED).await;
        }
    }
}

/// The layout that most of a few connected primaries agree on.
async fn ask_primaries(net: &Net) -> Option<Report> {
    let mut witnesses: Vec<_> =
        net.primaries().into_iter().filter_map(|node| Some((node.session().ok()?, node))).collect();
    fastrand::shuffle(&mut witnesses);
    let asks = witnesses.iter().take(WITNESSES).map(|(session, node)| {
        within(net.settings.command_timeout, ask(&session.connection, &node.endpoint))
    });
    let mut reports: Vec<_> = join_all(asks).await.into_iter().flatten().collect();
    let votes = |index: &usize| {
        reports.iter().filter(|other| other.layout == reports[*index].layout).count()
    };
    let winner = (0..reports.len()).max_by_key(votes)?;
    Some(reports.swap_remove(winner))
}

/// There is at least one seed.
async fn ask_anyone(
    net: &Net,
    endpoints: impl Iterator<Item = &Endpoint>,
) -> Result<Report, Fault> {
    let asks: Vec<_> = endpoints.map(|endpoint| dial_and_ask(net, endpoint).boxed()).collect();
    within(net.settings.connect_timeout(), async { Ok(select_ok(asks).await?.0) }).await
}

async fn dial_and_ask(net: &Net, endpoint: &Endpoint) -> Result<Report, Fault> {
    let connection = net.settings.dialer.dial(endpoint, None).await?;
    let (vetted, report) =
        tokio::join!(vet(&connection, Mode::Cluster), ask(&connection, endpoint));
    vetted.and(report)
}

async fn ask(connection: &Connection, asked: &Endpoint) -> Result<Report, Fault> {
    let ranges: Vec<Vec<Value>> = connection.ask(cmd("CLUSTER").arg("SLOTS")).await?;
    let endpoint = |node: &Value| match node.as_sequence()? {
        [host, port, ..] => {
            let host: Option<String> = from_redis_value_ref(host).ok()?;
            Some(asked.neighbour(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?))
        }
        _ => None,
    };
    let owner = |range: &Vec<Value>| match &range[..] {
        [first, last, primary, ..] => Some((
            from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?,
            endpoint(primary)?,
        )),
        _ => None,
    };
    let mut layout: Layout =
        ranges.iter().map(owner).collect::<Option<_>>().ok_or_else(Fault::garbled)?;
    if layout.is_empty() {
        return Err(Fault::refusal(super::fault::unavailable("Cluster has no slots assigned")));
    }
    layout.sort_by_key(|(slots, _)| *slots.start());
    let mut members: Vec<_> =
        ranges.iter().flat_map(|range| &range[2..]).filter_map(endpoint).collect();
    members.sort();
    members.dedup();
    Ok(Report { layout, members })
}
