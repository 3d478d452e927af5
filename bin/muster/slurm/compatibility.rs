//! Keeps `docs/compatibility.md` equal to the tables. `UPDATE_DOCS=1 deploy/test compatibility` writes it.

use itertools::Itertools;
use muster_schemas::config::{
    TUNING_HINTS,
    keys::{self, HINTS, Meaning},
};

use super::{fields::*, *};

fn list<'a>(title: &str, names: impl Iterator<Item = &'a str>) -> String {
    format!("**{title}:** {}\n", names.map(|name| format!("`{name}`")).join(", "))
}

fn columns<R>(title: &str, fields: &[Field<R>]) -> String {
    let names = fields
        .iter()
        .map(|field| field.letter.map_or(field.name.into(), |letter| format!("{} %{letter}", field.name)))
        .collect_vec();
    list(title, names.iter().map(|name| &**name))
}

fn page() -> String {
    let fixed = keys::all().filter_map(|key| {
        if let Meaning::Fixed(values) = key.meaning { Some(format!("{}={}", key.name, values[0])) } else { None }
    });
    let sections = [
        "# Compatibility\n\nThis page is generated from the option, field and key tables. What Slurm 26.05 has and is not listed as there \
         is refused by name.\n[Commands](commands.md) has the differences in behaviour.\n"
            .into(),
        submit::SBATCH.describe(),
        submit::SRUN.describe(),
        submit::SALLOC.describe(),
        squeue::SQUEUE.describe(),
        columns("Columns of jobs", jobs::FIELDS),
        columns("Columns of steps", steps::FIELDS),
        sinfo::SINFO.describe(),
        columns("Columns", nodes::FIELDS),
        scancel::SCANCEL.describe(),
        scontrol::SCONTROL.describe(),
list("Keys of a job's update", scontrol::update::JOB_KEYS.split(' ')),
        list("Refused commands", scontrol::UNSUPPORTED.split(' ')),
sattach::SATTACH.describe(), sbcast::SBCAST.describe(), scrontab::SCRONTAB.describe(), sdiag::SDIAG.describe(), strigger::STRIGGER.describe(),
        sacct::SACCT.describe(),
        columns("Columns", accounted::of_sacct()),
        sacctmgr::SACCTMGR.describe(),
        columns("Columns", sacctmgr::FIELDS),
        list("Refused commands", sacctmgr::UNSUPPORTED.split(' ')),
        sprio::SPRIO.describe(),
        columns("Columns", sprio::FIELDS),
        sreport::SREPORT.describe(),
        sshare::SSHARE.describe(),
        columns("Columns", sshare::FIELDS),
        sstat::SSTAT.describe(),
        "**Columns:** those of `sacct`, and `Pids`\n\n## slurm.conf\n".into(),
        list("Honoured", keys::all().filter(|key| matches!(key.meaning, Meaning::Setting(..))).map(|key| key.name)),
        list("Accepted only with this meaning", fixed.collect_vec().iter().map(|setting| &**setting)),
        list("Hints with no effect", HINTS.split(' ')),
        list("Hints in SchedulerParameters", TUNING_HINTS.split(' ')),
    ];
    sections.into_iter().chain(crate::pbs::describe()).join("\n")
}

#[test]
fn the_compatibility_page_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/compatibility.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, page()).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page(), "run UPDATE_DOCS=1 deploy/test compatibility");
}
