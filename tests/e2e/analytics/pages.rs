use crate::{
    harness::{Cluster, DAEMON, NOBODY, wait_until},
    needs_root,
};

const NAME: &str = "<img src=x id=planted>";
const HUNGRY: &str = "python3 -c 'import time; held = b\"x\" * (200 << 20); time.sleep(1.5)'";

/// The page as a real browser has built it. Nothing, if there is none to ask.
fn in_browser(cluster: &Cluster, url: &str) -> Option<String> {
    let Some(browser) = std::env::var_os("MUSTER_BROWSER") else {
        eprintln!("skipped in part: MUSTER_BROWSER is not set");
        return None;
    };
    let options = "--no-sandbox --disable-gpu --disable-background-networking --no-proxy-server --enable-logging=stderr --user-data-dir=browser";
    let ran = cluster.run(&format!("{} {options} --dump-dom '{url}'", browser.display()));
    // What a page's policy blocks is reported on its console.
    assert!(ran.code == 0 && !ran.err.contains("CONSOLE"), "{ran:?}");
    Some(ran.out)
}

fn assert_contained(page: &str) {
    assert!(!["<img", "<script", "http://", "https://", "SECRET"].iter().any(|part| page.contains(part)), "{page}");
}

#[test]
fn every_job_has_a_report_with_its_curves_its_steps_and_advice() {
    let cluster = Cluster::with_history("");
    cluster.write("hungry", format!("#!/bin/sh\n{HUNGRY}"));
    cluster.ok(&format!(
        "sbatch -W -N2 -c2 -t 60 --mem 2000 -J '{NAME}' --export=ALL,A=SECRET --wrap 'srun ./hungry # SECRET'"
    ));
    let page = cluster.ok("muster report 11 2>/dev/null; cat job-11.html");
    assert_contained(&page);
    for part in [
        "CPUs busy",
        "Memory",
        "Read",
        "Written",
        "<title>n1: at most 2",
        "<title>n2: at most 2",
        "requested: 1.95 GiB",
        "0 hungry: COMPLETED",
    ] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
    assert!(
        page.contains(
            "#SBATCH --time=00:05:00\n#SBATCH --nodes=2\n#SBATCH --ntasks=2\n#SBATCH --cpus-per-task=1\n#SBATCH --mem="
        ),
        "{page}"
    );
    // The advice is a script that can be submitted.
    cluster.ok(
        "(echo '#!/bin/sh'; grep -o '#SBATCH [^<]*' job-11.html; echo srun ./hungry) >next; sbatch --test-only next",
    );
    if let Some(built) = in_browser(&cluster, &format!("file://{}", cluster.path("job-11.html").display())) {
        assert!(
            built.contains("<h1>Job 11: &lt;img src=x id=planted&gt;</h1>") && built.matches("<svg").count() == 5,
            "{built}"
        );
    }
    assert!(cluster.ok("muster report 5 -o -").contains("--time=02:30:00"));
    assert!(cluster.ok("muster report 10 -o -").contains("nothing to go by"));
    cluster.fails("muster report 99", "no job 99");

    let in_terminal = cluster.ok("python3 -c 'import pty; pty.spawn([\"seff\", \"11\"])'");
    assert!(
        in_terminal
            .lines()
            .any(|line| line.starts_with("Memory ") && line.contains('▂') && line.contains("of 3.91 GiB")),
        "{in_terminal}"
    );
    assert!(cluster.ok("seff 11").is_ascii());
    cluster.ok("sbatch -w n2 --wrap 'sleep 600'");
    wait_until("a running job's samples", || cluster.ok("muster report 12 -o -").contains("<title>n2: at most"));
}

#[test]
fn the_dashboard_is_behind_its_link_and_shows_names_as_text() {
    let cluster = Cluster::start();
    cluster.ok(&format!(
        "sbatch -W -J '{NAME}' --wrap true; sbatch -J '{NAME}' --export=ALL,A=SECRET --wrap 'sleep 600 # SECRET'"
    ));
    cluster.ok(&format!("sbatch -d afterok:2 --wrap true; scontrol update NodeName=n2 State=DRAIN Reason='\">{NAME}'"));
    let (http, link) = (cluster.link("http"), cluster.link("dashboard"));
    assert!(http.starts_with("http://127.0.0.1:") && cluster.ok("muster status").contains(&link));
    let front = cluster.get(&link);
    for part in ["<b>n2</b>", "CPUs over time", "RUNNING", "Dependency", "COMPLETED", "href=\"job?id=1\""] {
        assert!(front.contains(part), "{part} is not in {front}");
    }
    [front, cluster.get(&format!("{link}job?id=2")), cluster.get(&format!("{link}?days=365"))]
        .iter()
        .for_each(|page| assert_contained(page));
    if let Some(built) = in_browser(&cluster, &link) {
        assert_eq!(built.matches("<td>&lt;img src=x id=planted&gt;</td>").count(), 2, "{built}");
    }
    for (request, status) in [
        (format!("{http}/"), "401"),
        (format!("{http}/d/0.AAAA/"), "401"),
        (format!("-L {}", link.trim_end_matches('/')), "200"),
        (format!("-H 'Host: localhost:8080' {link}"), "200"),
        (format!("-H 'Host: elsewhere.test' {link}"), "403"),
        (format!("-H 'Host: elsewhere.test' {http}/metrics/jobs"), "403"),
        (format!("-X POST {link}"), "405"),
        (format!("{link}job?id=99"), "404"),
        (format!("{link}job?id=x"), "404"),
    ] {
        assert_eq!(cluster.http_status(&request), status, "{request}");
    }
    cluster.kill(&["web"]);
    cluster.await_output(&format!("curl -s {link} | grep -c '<h1>'"), "1");
}

#[test]
fn a_users_link_shows_what_that_user_may_see() {
    needs_root!();
    let cluster = Cluster::with("--set PrivateData=jobs,usage");
    for (user, name) in [(NOBODY, "mine"), (DAEMON, "theirs")] {
        let ran = cluster
            .run_as(user, &format!("sbatch -W -J {name}-ended --wrap true; sbatch -H -J {name}-held --wrap true"));
        assert_eq!(ran.code, 0, "{ran:?}");
    }
    let link = cluster.link_of(NOBODY, "dashboard");
    let front = cluster.get(&link);
    assert!(
        front.contains("mine-ended") && front.contains("mine-held") && front.contains("<span>1 held</span>"),
        "{front}"
    );
    assert!(!front.contains("theirs") && !front.contains("daemon") && !front.contains("CPUs over time"), "{front}");
    assert_eq!([1, 3].map(|job| cluster.http_status(&format!("{link}job?id={job}"))), ["200", "404"]);
    assert!(cluster.get(&cluster.link("dashboard")).contains("theirs-ended"));
}
