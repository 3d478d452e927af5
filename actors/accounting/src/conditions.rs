//! The conditions on a job's row. Users' text reaches SQL only as bound parameters.

use std::collections::BTreeSet;

use duckdb::types::Value;
use itertools::Itertools;
use muster_schemas::{api::scheduler::Filter, ids::JobId};

#[derive(Clone, Default)]
pub struct Conditions {
    pub clauses: Vec<String>,
    pub parameters: Vec<Value>,
}

impl Conditions {
    /// All of the filter but its states and nodes, and of its selectors only the ids.
    pub fn of(filter: &Filter, user_names: &[String], visible: Option<String>) -> Self {
        let Filter { jobs, users, names, partitions, accounts, wckeys, qos, reservations, states: _, nodes: _ } =
            filter;
        let mut all = Self { clauses: visible.into_iter().collect(), ..Self::default() };
        let by_uid = (!users.is_empty()).then(|| format!("uid IN ({})", users.iter().join(", ")));
        let by_name = all.among("user_name", user_names);
        all.clauses.extend([by_uid, by_name].into_iter().flatten().reduce(|a, b| format!("{a} OR {b}")));
        let lists =
            [("name", names), ("partition_name", partitions), ("account", accounts), ("wckey", wckeys), ("qos", qos)];
        for (column, values) in lists.into_iter().chain([("reservation", reservations)]) {
            all.one_of(column, values);
        }
        let ids: BTreeSet<JobId> = jobs.iter().map(|selector| selector.job).collect();
        if let Some((first, last)) = ids.first().zip(ids.last()) {
            // No job's id is below its family's. DuckDB skips blocks by these two bounds, and not by the choice.
            let listed = ids.iter().join(", ");
            all.clauses.extend([format!("id >= {first}"), format!("family <= {last}")]);
            all.clauses.push(format!("id IN ({listed}) OR family IN ({listed})"));
        }
        all
    }

    pub fn bind(&mut self, value: impl Into<Value>) -> String {
        self.parameters.push(value.into());
        format!("${}", self.parameters.len())
    }

    fn among(&mut self, column: &str, values: &[String]) -> Option<String> {
        (!values.is_empty())
            .then(|| format!("{column} IN ({})", values.iter().map(|value| self.bind(value.clone())).join(", ")))
    }

    pub fn one_of(&mut self, column: &str, values: &[String]) {
        let clause = self.among(column, values);
        self.clauses.extend(clause);
    }

    pub fn sql(&self) -> String {
        if self.clauses.is_empty() {
            "true".into()
        } else {
            self.clauses.iter().map(|clause| format!("({clause})")).join(" AND ")
        }
    }
}
