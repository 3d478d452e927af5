//! A `WHERE` with its parameters. Users' text reaches SQL only as those.

use duckdb::types::Value;

use crate::clause::Clause;

pub struct Conditions {
    pub sql: String,
    pub parameters: Vec<Value>,
}

impl Conditions {
    pub fn of(clause: &Clause) -> Self {
        let mut all = Self { sql: String::new(), parameters: Vec::new() };
        all.sql = clause.sql(&mut |text| all.bind(text.clone()));
        all
    }

    pub fn bind(&mut self, value: impl Into<Value>) -> String {
        self.parameters.push(value.into());
        format!("${}", self.parameters.len())
    }
}
