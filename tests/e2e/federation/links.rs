use super::Sites;
use crate::harness::NOBODY;

#[test]
fn sites_join_in_any_direction_and_leave() {
    let sites = Sites::apart(Some(NOBODY), &["north", "south", "east"], "");
    let home = &sites.home;
    assert_eq!(sites.ok("north", "sbatch --parsable -H --wrap true; scontrol show federation"), "1");
    home.ok("muster federate invite north >token");
    home.fails("muster federate join $(cat token) north", "this site's own");
    home.fails("muster federate join $(head -c 200 token) south", "cut short");
    home.fails("muster federate leave south", "in no federation");
    home.ok("fold -w 60 token | sed 's/$/\\r/' | muster federate join - south");
    home.fails("muster federate join $(cat token) east", "has been used");
    // One that can only call out links with two.
    sites.link("east", "south");
    sites.await_up("north", 3);
    let list = "muster federate list north | tail -n +2 | cut -c -49 | tr -s ' ' | sed 's/ $//'";
    assert_eq!(home.ok(list), "north 1 up this site\neast 3 up through south\nsouth 2 up direct");
    let shown = sites.ok("south", "scontrol show federation | cut -d : -f 1-2");
    assert_eq!(shown, "Federation: north\nSelf:       south\nSibling:    east\nSibling:    north");
    assert_eq!(sites.ok("north", "sbatch --parsable -H --wrap true; scontrol release 1"), "1000000002");
    home.fails("muster federate remove east north", "remove it at south");
    home.fails("muster down east; muster up east --set ClusterName=west", "`muster federate leave` comes first");
    home.ok("muster up east");
    sites.await_up("north", 3);
    sites.link("north", "east");

    sites.fill("north");
    let job = sites.submit("north", "-M north,south --wrap 'sleep 600'");
    sites.await_output("north", &format!("squeue -h -j {job} -o %T"), "RUNNING");
    home.fails("muster federate leave south", "shares 1 jobs with north");
    let old = sites.submit("south", "-H --wrap true");
    let dependent = sites.submit("east", &format!("-d afterok:{old} -o /dev/null --wrap true"));
    sites.ok("north", &format!("scancel {job}; muster federate leave south"));
    home.await_output(list, "north 1 up this site\neast 3 up direct");
    assert_eq!(home.ok("muster status south --json | grep -c '\"federation\"' || true"), "0");
    sites.fails("south", "squeue -M north", "No cluster 'north' known");
    sites.link("east", "south");
    sites.await_up("north", 3);
    assert_eq!(sites.ok("north", "sbatch --parsable -W -M south -o /dev/null --wrap true"), "4000000002;south");
    sites.ok("east", &format!("scontrol release {old}; muster wait {old} {dependent}"));
}

#[test]
fn a_site_works_on_alone_and_no_partial_answer_looks_whole() {
    let sites = Sites::linked(&["north", "south"]);
    let far = sites.submit("north", "-M south -H --wrap true");
    let dependent = sites.submit("north", &format!("-d afterok:{far} --wrap true"));
    sites.home.ok("muster down south");
    let near = sites.submit("north", "-M all -W -J near --wrap true");
    assert_eq!(sites.ok("north", &format!("sacct -nPX -j {near} -o state")), "COMPLETED");
    let commands = [
        ("sacct -M all -X", "near"),
        ("squeue -M all --json", "the site south does not answer"),
        ("sinfo --federation", "north"),
        ("sreport -M all cluster utilization start=today", "north"),
        ("muster sql -M all 'SELECT name FROM jobs'", "near"),
    ];
    let running = commands.map(|(command, _)| sites.home.spawn(&Sites::script("north", command)));
    sites.fails("north", "sbatch -M south --wrap true", "the site south does not answer");
    for (ran, (command, part)) in running.map(|command| command.finish()).into_iter().zip(commands) {
        assert!(
            ran.code == 1 && ran.out.contains(part) && ran.err.contains("warning: the site south"),
            "{command}: {ran:#?}"
        );
    }
    assert!(sites.home.ok("muster federate list north").contains("silent"));

    sites.fill("north");
    let waiting = sites.submit("north", "-M all --wrap true");
    sites.ok(
        "north",
        &format!(
            "muster up south; muster wait {waiting}; scancel -n filler; scontrol release {far}; muster wait {dependent}"
        ),
    );
}
