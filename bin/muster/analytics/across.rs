//! One query at several sites. Each answers from its own records, and no record leaves its site.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use muster::sites::{self, Clusters};
use muster_bus::client::Client;
use muster_schemas::{
    api::analytics::{Kind, Sql, Table},
    ids::Name,
    sheet::{Cell, Cells, Sheet},
};

use super::{deliver, patiently};

const COLUMN: &str = "cluster";

pub fn ask(client: &mut Client, names: &str, call: &Sql) -> Result<Vec<(Name, Table)>> {
    let (known, mut clusters) = (sites::all(client)?, Clusters::default());
    clusters.add(names)?;
    let names = clusters.among(&known)?.into_iter().map(|view| view.member.name.clone()).collect_vec();
    let ways = names.iter().map(|name| sites::way_to(&known, name)).collect_vec();
    let answers = names.into_iter().zip(&ways).map(|(name, way)| {
        client.site = way.clone();
        patiently(client, call, "asking").map(|table| (name, table))
    });
    Ok(sites::answered(&ways, answers.collect())?.into_iter().map(|(_, answer)| answer).collect())
}

pub fn stacked(tables: Vec<(Name, Table)>) -> Result<Table> {
    let (mut head, mut all) = (None, Vec::new());
    for (site, table) in tables {
        let Table::Rows(Sheet { columns, cells }, kinds) = table else { continue };
        let (width, own) = (columns.len(), (columns, kinds));
        ensure!(
            *head.get_or_insert_with(|| own.clone()) == own,
            "the answer of {site} has other columns than the first"
        );
        let mut cells = Cells(&cells);
        while !cells.is_empty() && width > 0 {
            Cell::Text((*site).into()).write(&mut all);
            (0..width).try_for_each(|_| cells.read().map(|cell| cell.write(&mut all)))?;
        }
    }
    let (columns, kinds) = head.unwrap_or_default();
    ensure!(!columns.iter().any(|name| name == COLUMN), "-M adds the column {COLUMN}: give the query's another name");
    let columns = [vec![COLUMN.into()], columns].concat();
    Ok(Table::Rows(Sheet { columns, cells: all.into() }, [vec![Kind::Text], kinds].concat()))
}

/// In Hive's layout, which DuckDB, pandas and Spark read as one table with that column.
pub fn write_dataset(path: Option<&Path>, tables: &[(Name, Table)]) -> Result<()> {
    let path = path.context("Parquet from several sites is a directory: name it with -o")?;
    // An earlier answer's file must not pass for that of a site which is left out.
    std::fs::create_dir(path).with_context(|| format!("cannot make the directory {}", path.display()))?;
    for (site, table) in tables {
        let Table::Parquet(bytes) = table else { continue };
        let part = path.join(format!("{COLUMN}={site}"));
        std::fs::create_dir(&part)?;
        deliver(Some(&part.join("data.parquet")), |out| out.write_all(bytes))?;
    }
    Ok(())
}
