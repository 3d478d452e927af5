//! Properties of the parsers. The seed is fixed, so a failure can be run again.

use std::{collections::BTreeSet, path::Path};

use jiff::{Timestamp, tz::TimeZone};
use muster_schemas::{
    config::Loader,
    dependency::Dependency,
    ids::{Name, Selector},
    text::{IndexSet, duration, hostlist, pattern, size, timestamp},
};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn host_lists_expand_to_the_names_that_were_compressed(names in vec("(n|gpu|r1x)0?[0-9]{0,2}", 0..20)) {
        let names: Vec<Name> = names.into_iter().map(Name::from).collect();
        prop_assert_eq!(hostlist::expand(&hostlist::compress(&names)).unwrap(), names);
    }

    #[test]
    fn index_sets_behave_as_sets(runs in vec((0..60u32, 0..30u32, 1..5u32), 1..5), removed in vec(0..90u32, 0..4)) {
        let text: Vec<String> = runs.iter().map(|(first, length, stride)| format!("{first}-{}:{stride}", first + length)).collect();
        let mut set: IndexSet = text.join(",").parse().unwrap();
        let mut model: BTreeSet<u32> = runs.iter().flat_map(|(first, length, stride)| (*first..=first + length).step_by(*stride as usize)).collect();
        for index in removed.into_iter().chain(set.first()) {
            set.remove_all(&IndexSet::one(index));
            model.remove(&index);
        }
        let reread = IndexSet::try_from(set.to_string()).unwrap();
        prop_assert!(set.iter().eq(model.iter().copied()) && reread.iter().eq(set.iter()) && set.len() as usize == model.len());
        prop_assert!((0..100).all(|index| set.contains(index) == model.contains(&index)));
    }

    #[test]
    fn spans_and_sizes_read_back_as_printed(seconds in 0..1_000_000_000u64, megabytes in 0..5000u64) {
        prop_assert_eq!(duration::parse_seconds(&duration::long(seconds)), Ok(seconds));
        prop_assert_eq!(duration::parse_seconds(&duration::short(seconds)), Ok(seconds));
        prop_assert_eq!(size::parse_megabytes(&format!("{megabytes}G")), Ok(megabytes * 1024));
    }

    #[test]
    fn no_text_makes_a_parser_panic(text in r"([-0-9:,\[\]%_.+?/=\\ TGé#\n]|99999999999|now|after|NodeName=|CPUs=|Include ){0,12}") {
        let now = Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC);
        let _ = (hostlist::expand(&text), text.parse::<IndexSet>(), Selector::parse_list(&text), text.parse::<Dependency>());
        let _ = (duration::parse_limit(&text), size::parse_megabytes(&text), pattern::varies(&text));
        let _ = timestamp::parse(&text, &now, timestamp::Lean::Future).map(|time| timestamp::format(time, &TimeZone::UTC));
        let _ = Loader::new(|_: &Path| Ok(text.clone().into_bytes())).load(Path::new("/slurm.conf"));
    }
}
