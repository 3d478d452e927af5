//! Pages for people: a job's report and the dashboard. There is no I/O here. A page is one string, has no script and
//! loads nothing.

mod advice;
mod chart;
pub mod curves;
pub mod dashboard;
pub mod html;
pub mod report;
