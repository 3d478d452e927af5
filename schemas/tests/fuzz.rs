//! Sound texts are cut, spliced and mixed with awkward pieces. No parser may panic. `PROPTEST_CASES` makes it longer.

use std::path::Path;

use jiff::{Timestamp, tz::TimeZone};
use muster_schemas::{
    config::Loader,
    constraint::Constraint,
    dependency::Dependency,
    hosts::Address,
    ids::{Selector, StepId},
    pbs, quota,
    text::{IndexSet, cron::Recurrence, duration, hostlist, pattern, rlimits, size, timestamp},
    time::Time,
};
use proptest::{collection::vec, prelude::*, sample::Index, sample::select, test_runner::RngSeed};

const SOUND: &[&str] = &[
    "n[1-3,07]x[1-2],gpu9",
    "1-9:2,14",
    "12_[1-4].batch,7+1.0",
    "afterok:1:2+10,singleton?afterany:3_4",
    "2-03:04:05",
    "1536M",
    "2031-02-28T23:59:59",
    "now+90minutes",
    "02/28/31-12:30",
    "*/5 1-3 1,15 jan-mar mon",
    "[a*2&b*1]|(c&d)",
    "cpu=4,mem=2G,gres/gpu=1",
    "lic:3,other@server:2",
    "out-%5j-%A_%a-%N-%%.txt",
    "10gb",
    "[fd00::1]:900",
    "NOFILE,CORE",
    "NodeName=n[1-2] CPUs=4 Sockets=2 CoresPerSocket=2 ThreadsPerCore=1 RealMemory=100 Weight=3\n\
     PartitionName=p Nodes=ALL MaxTime=1-0 OverSubscribe=FORCE:2 TRESBillingWeights=CPU=1.0,Mem=0.25G\n\
     PriorityDecayHalfLife=7-0\nLicenses=a:2\nJobAcctGatherFrequency=task=30\nSchedulerParameters=bf_window=60\n",
];
#[rustfmt::skip]
const AWKWARD: &[&str] = &[
    "", "0", "-1", "4294967295", "4294967296", "9223372036854775807", "18446744073709551615", "1e999", "NaN", "é", "💥",
    "\0", "\n", " ", "\"", "\\", "[", "]", "(", ")", ",", ":", "-", "*", "%", "=", "+", "/", ".", "P",
];

fn mutated() -> impl Strategy<Value = String> {
    let piece = prop_oneof![4 => select(AWKWARD), 1 => select(SOUND)];
    (select(SOUND), vec((any::<Index>(), 0..4usize, piece), 1..4)).prop_map(|(sound, edits)| {
        let mut text: Vec<char> = sound.chars().collect();
        for (place, length, piece) in edits {
            let start = place.index(text.len() + 1);
            text.splice(start..text.len().min(start + length), piece.chars());
        }
        text.into_iter().collect()
    })
}

fn parse_every_way(text: &str) {
    let now = Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC);
    let _ = (hostlist::expand(text), text.parse::<IndexSet>().map(|set| set.to_string()), Selector::parse_list(text));
    let _ = (text.parse::<Dependency>().map(|wait| wait.to_string()), text.parse::<StepId>(), text.parse::<Address>());
    let _ = (duration::parse_limit(text), size::parse_megabytes(text), pattern::varies(text), rlimits::parse(text));
    let _ = timestamp::parse(text, &now, timestamp::Lean::Future).map(|time| timestamp::format(time, &TimeZone::UTC));
    let _ = text.parse::<Recurrence>().map(|recurrence| recurrence.next_after(Time(0), &TimeZone::UTC));
    let _ = (text.parse::<Constraint>(), quota::parse_tres(text), quota::parse_licenses(text));
    let _ = (pbs::parse_size(text), pbs::parse_duration(text), pbs::parse_boolean(text));
    let read = |path: &Path| match path.ends_with("slurm.conf") {
        true => Ok(text.into()),
        false => Err(std::io::ErrorKind::NotFound.into()),
    };
    let _ = Loader::new(read).survey(Path::new("/slurm.conf"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_damaged_text_makes_a_parser_panic(texts in vec(mutated(), 20)) {
        for text in texts {
            prop_assert!(std::panic::catch_unwind(|| parse_every_way(&text)).is_ok(), "{text:?}");
        }
    }
}
