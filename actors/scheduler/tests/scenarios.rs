//! Five cases of preemption under load, on the policy alone.

use muster_scheduler::scenarios::{SCENARIOS, rehearse};

#[test]
fn just_the_jobs_in_the_way_are_suspended() {
    let suspended = SCENARIOS.map(|scenario| rehearse(&scenario, 1).unwrap().suspended);
    assert_eq!(suspended.each_ref().map(Vec::len), [20, 20, 1, 2, 1]);
    let with_memory = |ids: &[u64]| ids.iter().filter(|id| **id <= 15).count();
    assert_eq!([with_memory(&suspended[0]), with_memory(&suspended[1])], [7, 14]);
    assert_eq!(suspended[2..], [vec![3201], vec![3201, 3202], vec![3201]]);
}
