//! A condition on a job's row. It is written once, and becomes SQL for the database or is tried on a row in memory.

use std::collections::BTreeSet;

use itertools::Itertools;
use muster_schemas::{api::scheduler::Filter, columns::JOBS, sheet::Cell};

use crate::{cells::quoted, recent::Held};

/// Columns by their places in [`JOBS`]. Its value is that of the first that is set.
pub struct Term(Vec<usize>);

pub enum Clause {
    Numbers(Term, BTreeSet<u64>),
    Texts(Term, BTreeSet<String>),
    AtLeast(Term, i128),
    AtMost(Term, i128),
    Unset(Term),
    Any(Vec<Self>),
    All(Vec<Self>),
}

/// Names with spaces between them.
impl From<&str> for Term {
    fn from(names: &str) -> Self {
        let place = |name| JOBS.iter().position(|column| column.name == name).expect("the code names its own columns");
        Self(names.split(' ').map(place).collect())
    }
}

impl std::fmt::Display for Term {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let names = self.0.iter().map(|place| JOBS[*place].name).format(", ");
        if self.0.len() == 1 { write!(out, "{names}") } else { write!(out, "coalesce({names})") }
    }
}

impl Term {
    fn number(&self, row: &Held) -> Option<i128> {
        self.0.iter().find_map(|place| match row.cell(*place) {
            Cell::Count(count) => Some(count.into()),
            Cell::Signed(number) => Some(number.into()),
            _ => None,
        })
    }
}

impl Clause {
    pub fn texts(column: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        Self::Texts(column.into(), values.into_iter().map(|value| value.to_string()).collect())
    }

    /// All of the filter but its states and nodes, and of its selectors only the ids.
    pub fn of_filter(filter: &Filter, user_names: &[String]) -> Vec<Self> {
        let Filter {
            jobs,
            users,
            names,
            partitions,
            accounts,
            wckeys,
            qos,
            reservations,
            states: _,
            nodes: _,
            is_referred: _,
        } = filter;
        let among = |(column, values): (&str, &[String])| (!values.is_empty()).then(|| Self::texts(column, values));
        let lists: [(_, &[String]); _] = [
            ("name", names),
            ("partition_name", partitions),
            ("account", accounts),
            ("wckey", wckeys),
            ("qos", qos),
            ("reservation", reservations),
        ];
        let mut all = lists.into_iter().filter_map(among).collect_vec();
        let by_uid =
            (!users.is_empty()).then(|| Self::Numbers("uid".into(), users.iter().map(|uid| uid.0.into()).collect()));
        all.extend(
            [by_uid, among(("user_name", user_names))].into_iter().flatten().reduce(|a, b| Self::Any(vec![a, b])),
        );
        let ids: BTreeSet<u64> = jobs.iter().map(|selector| selector.job.0).collect();
        if let Some((&first, &last)) = ids.first().zip(ids.last()) {
            // No job's id is below its family's. DuckDB skips blocks by these two bounds, and not by the choice.
            all.extend([Self::AtLeast("id".into(), first.into()), Self::AtMost("family".into(), last.into())]);
            all.push(Self::Any(["id", "family"].map(|column| Self::Numbers(column.into(), ids.clone())).into()));
        }
        all
    }

    pub fn holds(&self, row: &Held) -> bool {
        match self {
            Self::Numbers(term, values) => term.number(row).is_some_and(|own| values.contains(&(own as u64))),
            Self::Texts(term, values) => values.contains(row.cell(term.0[0]).text()),
            Self::AtLeast(term, bound) => term.number(row).is_some_and(|own| own >= *bound),
            Self::AtMost(term, bound) => term.number(row).is_some_and(|own| own <= *bound),
            Self::Unset(term) => term.number(row).is_none(),
            Self::Any(clauses) => clauses.iter().any(|clause| clause.holds(row)),
            Self::All(clauses) => clauses.iter().all(|clause| clause.holds(row)),
        }
    }

    /// `text` says how a text is to stand in it.
    pub fn sql(&self, text: &mut dyn FnMut(&String) -> String) -> String {
        match self {
            Self::Numbers(term, values) if !values.is_empty() => format!("{term} IN ({})", values.iter().format(", ")),
            Self::Texts(term, values) if !values.is_empty() => {
                format!("{term} IN ({})", values.iter().map(text).join(", "))
            }
            Self::AtLeast(term, bound) => format!("{term} >= {bound}"),
            Self::AtMost(term, bound) => format!("{term} <= {bound}"),
            Self::Unset(term) => format!("{term} IS NULL"),
            Self::Any(all) if !all.is_empty() => format!("({})", all.iter().map(|own| own.sql(text)).join(" OR ")),
            Self::All(all) if !all.is_empty() => format!("({})", all.iter().map(|own| own.sql(text)).join(" AND ")),
            empty => matches!(empty, Self::All(_)).to_string(),
        }
    }

    /// For the statements that take no parameters.
    pub fn literally(&self) -> String {
        self.sql(&mut |text| quoted(text))
    }
}
