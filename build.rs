//! Links hwloc statically under the `static-hwloc` feature.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_FEATURE_STATIC_HWLOC").is_none() {
        return;
    }
    // hwlocality asks for `-lhwloc`. A folder that is searched first and holds only the archive
    // decides which one it gets.
    let out = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let libdir = pkg_config::get_variable("hwloc", "libdir").expect("pkg-config must know hwloc");
    std::fs::copy(format!("{libdir}/libhwloc.a"), format!("{out}/libhwloc.a"))
        .expect("the static-hwloc feature needs libhwloc.a, as in Debian's libhwloc-dev");
    println!("cargo::rustc-link-search=native={out}");
}
