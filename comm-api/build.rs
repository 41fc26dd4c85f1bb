//! Works out which platform and backends this build has, so that the code need not repeat the
//! conditions.
//!
//! | `cfg` | is set if |
//! |---|---|
//! | `linux` | the target is Linux, and the build does not have `--cfg comm_portable` |
//! | `has_mpi`, `has_nccl`, `has_ucx` | `linux` is, and the backend's feature is on |

fn main() {
    let is_set = |name: &str| std::env::var_os(name).is_some();
    let has_feature = |name: &str| is_set(&format!("CARGO_FEATURE_{name}"));
    let is_linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux")
        && !is_set("CARGO_CFG_COMM_PORTABLE");

    println!("cargo::rerun-if-changed=build.rs");
    if has_feature("MPI") && !is_linux {
        println!("cargo::error=the feature `mpi` needs Linux; `mpi-dynamic` builds everywhere");
    }
    for (name, is_on) in [
        ("linux", is_linux),
        ("has_mpi", is_linux && (has_feature("MPI") || has_feature("MPI_DYNAMIC"))),
        ("has_nccl", is_linux && has_feature("NCCL")),
        ("has_ucx", is_linux && has_feature("UCX")),
    ] {
        println!("cargo::rustc-check-cfg=cfg({name})");
        if is_on {
            println!("cargo::rustc-cfg={name}");
        }
    }
}
