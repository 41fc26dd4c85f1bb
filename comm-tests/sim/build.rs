//! Compiles the library's GPU kernels for the host.

fn main() {
    let kernels = "../../comm-core/src/gpu/cuda/kernels";
    let host = "src/driver/kernels_on_host.cpp";
    println!("cargo::rerun-if-changed={kernels}/kernels.cu");
    println!("cargo::rerun-if-changed={host}");
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .std("c++17")
        .opt_level(2)
        .flags(["-fno-exceptions", "-ffp-contract=off", "-Wno-unknown-pragmas"])
        .include(kernels)
        .file(host)
        .compile("kernels_on_host");
}
