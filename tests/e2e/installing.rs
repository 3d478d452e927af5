//! The ways to install: bare programs as `cargo install` leaves them, the Debian package, man pages and completion.

use crate::harness::Cluster;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const PREFIX: &str = "prefix=$(dirname $(readlink -f $(command -v muster)))/..";

#[test]
fn bare_programs_say_how_to_get_nats_server_and_then_make_a_cluster() {
    let cluster = Cluster::unborn(None);
    cluster.ok(&format!(
        "{PREFIX}; mkdir -p bare/bin old new; find $prefix/bin -type f -exec cp -t bare/bin {{}} +
         ln -s $prefix/lib/muster/nats-server new"
    ));
    cluster.write("old/nats-server", "#!/bin/sh\necho nats-server: v2.9.10\n");
    if !std::path::Path::new("/usr/sbin/nats-server").exists() {
        cluster.fails("PATH= bare/bin/muster up cluster", "nats-server 2.14 or later, and there is none");
        cluster.fails("PATH=~/old bare/bin/muster up cluster", "old/nats-server is version 2.9\nmuster: error: unpack");
        assert!(!cluster.path("cluster").exists());
    }
    let used = "export PATH=~/bare/bin:~/old:~/new:/usr/bin:/bin; muster up cluster; eval \"$(muster env cluster)\"
        sbatch -QW -o out --wrap 'srun echo hello'; cat out; sacct -nPX -o State; qstat -B >/dev/null; sh5util -V >/dev/null";
    assert_eq!(cluster.ok(used), "hello\nCOMPLETED");
}

#[test]
fn the_debian_package_runs_the_demo() {
    let cluster = Cluster::unborn(None);
    let package = cluster.ok(&format!("{PREFIX}; DPKG_DEB_COMPRESSOR_TYPE=none {ROOT}/deploy/package . $prefix"));
    assert!(cluster.ok(&format!("dpkg-deb --field {package} Depends")).contains("libhdf5"));
    cluster.ok(&format!("dpkg-deb --extract {package} root; test -f root/usr/share/man/man1/sbatch.1.gz"));
    assert_eq!(cluster.ok("patchelf --print-rpath root/usr/bin/musterd-accounting"), "$ORIGIN/../lib/muster");
    cluster.ok("grep -x 'ExecStart=/usr/bin/muster up /var/lib/muster' root/usr/lib/systemd/system/muster.service");
    assert!(cluster.ok(&format!("{ROOT}/deploy/demo root/usr")).contains("task 1 is on n2"));
}

#[test]
fn every_command_has_a_man_page_and_completes_its_options() {
    let cluster = Cluster::unborn(None);
    let commands = cluster.ok("muster manual .; muster commands; echo sh5util; echo muster");
    for name in commands.lines() {
        let page = cluster.run(&format!("MANWIDTH=200 man --warnings -M share/man {name}"));
        assert!(page.code == 0 && page.err.is_empty() && page.out.contains("--help"), "{name}: {page:#?}");
        assert!(!page.out.contains("a command of Muster"), "{name} has no summary");
        cluster.ok(&format!("zsh -n share/zsh/site-functions/_{name}"));
    }
    let page = cluster.ok("MANWIDTH=200 man -M share/man sbatch muster-up");
    assert!(
        ["--partition", "SBATCH_PARTITION", "refuses", "--listen"].iter().all(|text| page.contains(text)),
        "{page}"
    );
    let complete = |name: &str, word: &str| {
        cluster.ok(&format!(
            ". share/bash-completion/completions/{name}; COMP_WORDS=({name} {word}) COMP_CWORD=1
             _{name} {name} {word} {name}; echo ${{COMPREPLY[*]}}"
        ))
    };
    assert_eq!([complete("sbatch", "--parti"), complete("muster", "inv")], ["--partition", "invite"]);
    cluster.fails("touch file; muster manual file", "cannot write file/share");
}
