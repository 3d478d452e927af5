//! What became of the cluster's time, and of its reservations'.

use anyhow::{Result, ensure};
use itertools::Itertools;
use muster_schemas::{
    api::analytics::{ENERGY, GetLoad, Load, Period, ReservationUse, SumReservations},
    ids::Name,
    quota::NODES,
    text::{duration, hostlist, timestamp},
};

use super::{
    Request,
    table::{number, text},
};

pub fn utilization(request: &mut Request) -> Result<()> {
    let whole = request.choose_tres(&["cpu"])?;
    // Jobs share nodes, so the nodes' time does not add up.
    request.call.tres.retain(|tres| **tres != *NODES);
    ensure!(!request.call.tres.is_empty(), "TRES node usage is not reported in Cluster Utilization: use TRES cpu");
    let (period @ Period(since, until), unit) = (request.call.period, request.options.unit);
    let held = request.call.tres.iter().filter(|tres| ***tres != *ENERGY).cloned().collect_vec();
    let mut loads = request.client.call(&GetLoad { period, tres: held })?.into_iter();
    let mut rows = Vec::new();
    for tres in request.call.tres.clone() {
        let hours = if *tres == *ENERGY {
            let call =
                muster_schemas::api::analytics::SumUsage { period, tres: vec![tres.clone()], ..Default::default() };
            let joules = request.client.call(&call)?.groups.iter().map(|sum| sum.amounts[0]).sum();
            vec![Load { allocated: joules, reported: joules, ..Load::default() }]
        } else {
            loads.next().unwrap_or_default()
        };
        rows.push((whole.capacity.get(&tres).map_or(0, |(count, _)| *count), tres, hours));
    }
    // As in Slurm, a period before the cluster's time has no row.
    if rows.iter().all(|(.., hours)| hours.iter().all(|hour| hour.reported == 0)) {
        rows.clear();
    }
    type Row = (u64, Name, Vec<Load>);
    let sum = |(.., hours): &Row, figure: fn(&Load) -> u64| hours.iter().map(figure).fold(0, u64::saturating_add);
    let part = |names, header, figure: fn(&Load) -> u64| {
        number(names, header, unit.width(), move |row: &Row| {
            unit.show(&row.1, sum(row, figure), sum(row, |hour| hour.reported))
        })
    };
    let columns = [
        text("Cluster", "Cluster", 9, |_| whole.cluster.clone()),
        part("Allocated", "Allocated", |hour| hour.allocated),
        part("Down", "Down", |hour| hour.down),
        part("Planned Reserved", "Planned", |hour| hour.planned),
        part("PlannedDown", "PLND Down", |hour| hour.planned_down),
        part("Idle", "Idle", |hour| hour.idle),
        part("OverCommitted", "Over Comm", |hour| hour.overcommitted),
        number("Reported", "Reported", unit.width(), |row: &Row| {
            // Imported jobs may have held more than this cluster has.
            let reported = sum(row, |hour| hour.reported);
            unit.show(&row.1, reported, row.0.saturating_mul((until - since) as u64).max(reported))
        }),
        text("TresName", "TRES Name", 14, |row: &Row| row.1.to_string()),
        number("TresCount CPUCount", "TRES Count", 10, |row: &Row| row.0.to_string()),
    ];
    let usual = format!(
        "Cluster {}Allocated Down PlannedDown Idle Planned Reported",
        if request.options.tres.is_empty() { "" } else { "TresName " }
    );
    request.print(&request.heading("Cluster Utilization", false, &request.usage_line()), &columns, &usual, &[], &rows)
}

pub fn reservations(request: &mut Request) -> Result<()> {
    let (cluster, unit) = (request.choose_tres(&[])?.cluster, request.options.unit);
    let mut all = request.client.call(&SumReservations { period: request.call.period })?;
    let (nodes, wanted) = (&request.call.filter.nodes, &request.call.tres);
    all.retain(|own| request.names.is_empty() || request.names.contains(&own.name));
    all.retain(|own| {
        nodes.is_empty() || hostlist::expand(&own.nodes).is_ok_and(|own| own.iter().any(|node| nodes.contains(node)))
    });
    // Unless others are asked for, those that Slurm's reservations have.
    let is_wanted =
        |tres: &Name| if wanted.is_empty() { **tres == *"cpu" || tres.contains('/') } else { wanted.contains(tres) };
    type Row<'a> = (&'a ReservationUse, &'a Name, u64, u64);
    let rows =
        all.iter().flat_map(|own| own.tres.iter().map(move |(tres, (amount, held))| (own, tres, *amount, *held)));
    let rows: Vec<Row> = rows.filter(|(_, tres, amount, _)| *amount > 0 && is_wanted(tres)).collect();
    let whole = |(own, _, amount, _): &Row| amount.saturating_mul(own.seconds);
    let columns = [
        text("Cluster", "Cluster", 9, |_| cluster.clone()),
        text("Name", "Name", 9, |row: &Row| row.0.name.clone()),
        text("Start", "Start", 19, |row: &Row| timestamp::format(row.0.started, &request.zone)),
        text("End", "End", 19, |row: &Row| timestamp::format(row.0.ended, &request.zone)),
        text("TresName", "TRES Name", 14, |row: &Row| row.1.to_string()),
        number("Allocated", "Allocated", 20, |row: &Row| unit.show(row.1, row.3, whole(row))),
        number("Idle", "Idle", 20, |row: &Row| unit.show(row.1, whole(row).saturating_sub(row.3), whole(row))),
        text("Nodes", "Nodes", 15, |row: &Row| row.0.nodes.clone()),
        text("Flags", "Flags", 20, |row: &Row| row.0.flags.clone()),
        number("TotalTime", "TotalTime", 9, |row: &Row| duration::long(row.0.seconds)),
        number("TresCount CPUCount", "TRES count", 10, |row: &Row| row.2.to_string()),
        number("TresTime CPUTime", "TRES Time", 9, |row: &Row| unit.show(row.1, whole(row), whole(row))),
        text("Associations", "Associations", 15, |row: &Row| row.0.admitted.clone()),
    ];
    let heading = request.heading("Reservation Utilization", false, &format!("Usage reported in TRES {}", unit.name()));
    request.print(&heading, &columns, "Cluster Name Start End TresName Allocated Idle", &[], &rows)
}
