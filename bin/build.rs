//! Tells `musterd` where a prebuilt DuckDB is: in its installation, or else where it was linked.

fn main() {
    println!("cargo::rerun-if-env-changed=DUCKDB_LIB_DIR");
    if let Ok(linked) = std::env::var("DUCKDB_LIB_DIR") {
        println!("cargo::rustc-link-arg-bin=musterd=-Wl,-rpath,$ORIGIN/../lib/muster:{linked}");
        println!("cargo::rustc-link-arg-tests=-Wl,-rpath,{linked}");
    }
}
