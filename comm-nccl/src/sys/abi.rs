//! Checks `sys` against a real NCCL, which `scripts/nccl-abi` fetches: the declarations become C++
//! assertions that must compile against its header, and its library is loaded and called.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;

use super::*;
use crate::library::Nccl;

/// A function's name, its parameters' names and types, and the type that it returns.
pub type Declaration = (&'static str, &'static [(&'static str, &'static str)], &'static str);

pub fn bits<T: Copy>(constant: &T) -> u32 {
    assert_eq!(size_of::<T>(), 4);
    // SAFETY: every constant is an integer of this size, or a transparent wrapper of one.
    unsafe { std::mem::transmute_copy(constant) }
}

fn in_c(rust: &str) -> String {
    if let Some(pointee) = rust.strip_prefix("*mut ") {
        return format!("{} *", in_c(pointee));
    }
    if let Some(pointee) = rust.strip_prefix("*const ") {
        return format!("{} const *", in_c(pointee));
    }
    let name = match rust {
        "Code" => "ncclResult_t",
        "DataType" => "ncclDataType_t",
        "RedOp" => "ncclRedOp_t",
        "Comm" => "ncclComm",
        "Stream" => "cudaStream_t",
        "UniqueId" => "ncclUniqueId",
        "Config" => "ncclConfig_t",
        "usize" => "size_t",
        other => other.strip_prefix("c_").expect("a type with no C name"),
    };
    name.to_owned()
}

fn real(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("NCCL_ROOT").expect("run scripts/nccl-abi")).join(path)
}

/// The version of the header.
fn version(header: &str) -> c_int {
    let code = header.lines().find_map(|line| line.strip_prefix("#define NCCL_VERSION_CODE "));
    code.unwrap().trim().parse().unwrap()
}

fn parameter_names<'a>(header: &'a str, function: &str) -> Vec<&'a str> {
    let start = format!(" {function}(");
    let declared = header.match_indices(&start).find(|(at, _)| {
        let line = header[..*at].rsplit('\n').next().unwrap();
        matches!(line.trim_end(), "ncclResult_t" | "const char*")
    });
    let list = header[declared.expect(function).0 + start.len()..].split(')').next().unwrap();
    list.split_terminator(',').map(|p| p.trim().rsplit([' ', '*']).next().unwrap()).collect()
}

#[test]
#[ignore = "needs a real NCCL: run scripts/nccl-abi"]
fn the_header_agrees() {
    let header = std::fs::read_to_string(real("include/nccl.h")).unwrap();
    let mut claims = Vec::new();
    let newer = if version(&header) >= NEWER_VERSION { NewerFunctions::DECLARATIONS } else { &[] };
    let revoke = if version(&header) >= REVOKE_VERSION { Revoke::DECLARATIONS } else { &[] };
    for (name, parameters, out) in
        [Version::DECLARATIONS, Functions::DECLARATIONS, newer, revoke].concat()
    {
        let (names, types): (Vec<_>, Vec<_>) =
            parameters.iter().map(|(n, t)| (*n, in_c(t))).unzip();
        assert_eq!(names, parameter_names(&header, name), "{name}");
        claims.push(format!(
            "std::is_same_v<decltype({name}), {}({})>",
            in_c(out),
            types.join(",")
        ));
    }
    // Older headers have the magic number only inside their initializer, which is checked below.
    for (name, bits) in constants() {
        let is_absent = name == "ncclFloat8e4m3" && version(&header) < FP8_VERSION;
        if !is_absent && (name != "NCCL_API_MAGIC" || header.contains(name)) {
            claims.push(format!("unsigned({name}) == {bits}u"));
        }
    }
    claims.push(format!("initial.magic == {MAGIC}u && initial.cgaClusterSize == {UNSET}"));
    macro_rules! layouts {
        ($($type:ident),*) => {$(
            let (name, size, align) = (in_c(stringify!($type)), size_of::<$type>(), align_of::<$type>());
            claims.push(format!("sizeof({name}) == {size} && alignof({name}) == {align}"));
        )*};
    }
    layouts!(Code, DataType, RedOp, Stream, UniqueId);
    for (field, offset, kind) in [
        ("size", offset_of!(Config, size), "size_t"),
        ("magic", offset_of!(Config, magic), "unsigned"),
        ("version", offset_of!(Config, version), "unsigned"),
        ("blocking", offset_of!(Config, blocking), "int"),
        ("cgaClusterSize", offset_of!(Config, cga_cluster_size), "int"),
        ("minCTAs", size_of::<Config>(), "int"),
    ] {
        claims.push(format!("offsetof(ncclConfig_t, {field}) == {offset}"));
        claims.push(format!("std::is_same_v<decltype(ncclConfig_t::{field}), {kind}>"));
    }

    let mut source = "#include <cstddef>\n#include <climits>\n#include <type_traits>\n\
        #include <nccl.h>\nconstexpr ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;\n"
        .to_owned();
    claims.iter().for_each(|claim| writeln!(source, "static_assert({claim});").unwrap());
    std::fs::write(real("abi.cc"), source).unwrap();
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-fsyntax-only", "-I"]).arg(real("include")).arg(real("abi.cc"));
    assert!(compiler.status().unwrap().success());
    println!("{} claims hold for NCCL {}", claims.len(), version(&header));
}

#[test]
#[ignore = "needs a real NCCL: run scripts/nccl-abi"]
fn the_library_loads_and_answers() {
    let header = std::fs::read_to_string(real("include/nccl.h")).unwrap();
    let nccl = Nccl::open(&real("lib/libnccl.so.2")).unwrap();
    assert_eq!(nccl.version, version(&header));
    assert_eq!(nccl.newer.is_some(), nccl.version >= NEWER_VERSION);
    assert_ne!(nccl.unique_id().unwrap(), nccl.unique_id().unwrap());
    let message = nccl.check("a call", Code(4)).unwrap_err().to_string();
    assert!(message.contains("invalid argument"), "{message}");
}
