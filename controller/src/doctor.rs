//! `headrace doctor`: what each node finds about its machine, and a real transfer to it on each transport.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::{StreamExt, stream};
use headrace::{BucketInfo, Client, Finding, NodeReport, Transport};
use serde_json::{Value, json};

use crate::{
    Outcome,
    interrupt::interruptible,
    output::{Output, printable},
    units,
};

const NODES_AT_ONCE: usize = 16;
/// A transfer that takes longer than this is a finding in itself.
const TRANSFER_WITHIN: Duration = Duration::from_secs(20);

pub async fn run(client: &Client, output: Output) -> Result<Outcome> {
    let nodes = client.status().await?;
    let over = |transport| {
        let mut config = client.config().clone();
        (config.transport, config.timeout) = (transport, config.timeout.min(TRANSFER_WITHIN));
        Client::new(config)
    };
    let clients = [over(Transport::Rdma)?, over(Transport::Local)?, over(Transport::Tcp)?];
    let name = format!("doctor-{:08x}", fastrand::u32(..));
    let bucket = client.create_bucket(BucketInfo { name: name.clone(), ..Default::default() }).await;
    let examined = stream::iter(&nodes).map(|node| examine(client, &clients, &bucket, node)).buffered(NODES_AT_ONCE);
    let findings = interruptible(async { Ok(examined.collect::<Vec<_>>().await) }).await;
    if bucket.is_ok() {
        client.remove_bucket(&name).await?;
    }

    let reports: Vec<_> = nodes.iter().zip(findings?).collect();
    let problems = reports.iter().flat_map(|(_, findings)| findings).filter(|finding| finding.is_problem).count();
    let to_json = |(node, findings): &(&NodeReport, _)| json!({ "name": node.member.name, "address": node.address, "findings": findings });
    let text = || {
        reports.iter().map(|(node, findings)| describe(node, findings)).collect::<String>()
            + &units::count(problems as u64, "problem")
            + "\n"
    };
    output.show(&json!({ "nodes": reports.iter().map(to_json).collect::<Value>(), "problems": problems }), text)?;
    Ok(if problems == 0 { Outcome::Done } else { Outcome::Failed })
}

async fn examine(
    client: &Client,
    clients: &[Client],
    bucket: &headrace::Result<BucketInfo>,
    node: &NodeReport,
) -> Vec<Finding> {
    let mut findings = match client.diagnose(node.member.id).await {
        Ok(findings) => findings,
        Err(error) => {
            let problem =
                format!("{error}; its keys are unavailable or have fewer copies; check that it runs, and its log");
            return vec![Finding::problem("node", problem)];
        }
    };
    match bucket {
        Ok(bucket) => {
            for client in clients {
                findings.push(transfer(client, bucket, node).await);
            }
        }
        Err(error) => findings
            .push(Finding::problem("transfers", format!("none was tried, for want of a temporary bucket: {error}"))),
    }
    findings
}

async fn transfer(client: &Client, bucket: &BucketInfo, node: &NodeReport) -> Finding {
    let (transport, started) = (client.config().transport, Instant::now());
    let check = &transport.to_string();
    let is_chosen = node.route.as_ref().is_ok_and(|route| route.transport == transport);
    let is_expected = match transport {
        Transport::Rdma => node.status.as_ref().is_ok_and(|status| !status.nics.is_empty()),
        Transport::Local => is_chosen,
        _ => true,
    };
    match client.test_transfer(node.member.id, bucket).await {
        Ok(bytes) => {
            let (size, took) = (units::size(bytes as u64), started.elapsed().as_millis());
            let chosen = if is_chosen { "; this client uses it" } else { "" };
            Finding::fine(check, format!("connected, wrote {size} and read it back in {took} ms{chosen}"))
        }
        Err(error) if !is_expected => Finding::fine(check, format!("not available: {error}")),
        Err(error) if transport == Transport::Tcp => Finding::problem(
            check,
            format!("{error}; clients without another transport get nothing from this node; open its data port"),
        ),
        Err(error) => {
            Finding::problem(check, format!("{error}; this client falls back to TCP, which costs CPU on both sides"))
        }
    }
}

fn describe(node: &NodeReport, findings: &[Finding]) -> String {
    let line = |finding: &Finding| {
        let verdict = if finding.is_problem { "PROBLEM" } else { "ok" };
        format!("  {verdict:9}{:13}{}\n", printable(&finding.check), printable(&finding.detail))
    };
    format!(
        "{} at {}\n{}\n",
        printable(&node.member.name),
        printable(&node.address),
        findings.iter().map(line).collect::<String>()
    )
}
