//! Tells accounting where a prebuilt DuckDB is: in its installation, or else where it was linked. Makes the client start sooner.

fn main() {
    if std::env::var("TARGET").is_ok_and(|target| target.ends_with("-linux-gnu")) {
        // Relocating it and loading libgcc_s would take a third of its start. It has no privileges for a fixed address to endanger.
        for argument in ["-no-pie", "-Wl,--push-state,--whole-archive,-l:libgcc_eh.a,--pop-state"] {
            println!("cargo::rustc-link-arg-bin=muster={argument}");
        }
    }
    println!("cargo::rerun-if-env-changed=DUCKDB_LIB_DIR");
    if let Ok(linked) = std::env::var("DUCKDB_LIB_DIR") {
        println!("cargo::rustc-link-arg-bin=musterd-accounting=-Wl,-rpath,$ORIGIN/../lib/muster:{linked}");
        println!("cargo::rustc-link-arg-tests=-Wl,-rpath,{linked}");
    }
}
