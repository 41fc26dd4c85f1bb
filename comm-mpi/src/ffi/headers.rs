//! Checks the table of a loaded library against that library's own header, for `scripts/mpi-abi`.
//! Each function and constant becomes an assertion in C.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use comm_core::base::c_type_name;

use super::table::{Constants, Functions, Handle, MAX_TEXT, Status};

fn in_c(rust: &str) -> String {
    c_type_name(rust, &|name| match name {
        "CopyFunction" => "MPI_Comm_copy_attr_function".into(),
        "DeleteFunction" => "MPI_Comm_delete_attr_function".into(),
        _ if name.starts_with("c_") => name["c_".len()..].into(),
        _ => format!("MPI_{name}"),
    })
}

/// C expressions that are all true if our declarations and `constants` match the header.
fn claims(constants: Constants) -> Vec<String> {
    // The pattern names every field, so that a new constant does not compile until it is checked
    // here.
    let Constants {
        has_int_handles,
        comm_world,
        comm_self,
        uint8,
        int64,
        sum,
        errors_return,
        request_null,
        any_source,
        any_tag,
        tag_ub,
        thread_serialized,
        thread_multiple,
        status_ignore,
        source_index,
    } = constants;
    let mut claims = vec![
        format!("MPI_ANY_SOURCE == {any_source}"),
        format!("MPI_ANY_TAG == {any_tag}"),
        format!("MPI_TAG_UB == {tag_ub}"),
        format!("MPI_THREAD_SERIALIZED == {thread_serialized}"),
        format!("MPI_THREAD_MULTIPLE == {thread_multiple}"),
        format!("(size_t)MPI_STATUS_IGNORE == {status_ignore}"),
        format!("offsetof(MPI_Status, MPI_SOURCE) == {source_index} * sizeof(int)"),
        format!("sizeof(MPI_Status) <= {}", size_of::<Status>()),
        format!("_Alignof(MPI_Status) <= {}", align_of::<Status>()),
        format!("MPI_MAX_ERROR_STRING <= {MAX_TEXT}"),
        format!("MPI_MAX_LIBRARY_VERSION_STRING <= {MAX_TEXT}"),
        "MPI_SUCCESS == 0".into(),
    ];
    let width =
        if has_int_handles { "sizeof(int)".into() } else { size_of::<Handle>().to_string() };
    for (kind, name, Handle(bytes)) in [
        ("Comm", "COMM_WORLD", comm_world),
        ("Comm", "COMM_SELF", comm_self),
        ("Datatype", "UINT8_T", uint8),
        ("Datatype", "INT64_T", int64),
        ("Op", "SUM", sum),
        ("Errhandler", "ERRORS_RETURN", errors_return),
        ("Request", "REQUEST_NULL", request_null),
    ] {
        claims.push(format!("sizeof(MPI_{kind}) == {width}"));
        claims
            .push(format!("!memcmp(&(MPI_{kind}){{MPI_{name}}}, &(size_t){{{bytes}u}}, {width})"));
    }
    let has_type = |name: &str, parameters: &str| {
        format!("__builtin_types_compatible_p(__typeof__({name}), int({parameters}))")
    };
    for (name, types) in Functions::DECLARATIONS {
        let types: Vec<_> = types.iter().map(|rust| in_c(rust)).collect();
        let parameters = if types.is_empty() { "void".into() } else { types.join(", ") };
        claims.push(has_type(name, &parameters));
    }
    claims.push(has_type(&in_c("CopyFunction"), "MPI_Comm, int, void *, void *, void *, int *"));
    claims.push(has_type(&in_c("DeleteFunction"), "MPI_Comm, int, void *, void *"));
    claims
}

#[test]
#[ignore = "needs an MPI and its header: run scripts/mpi-abi"]
fn the_header_agrees() {
    let variable = |name| std::env::var(name).expect("run scripts/mpi-abi");
    let file = variable("COMM_MPI_LIB");
    let header = variable("MPI_HEADER");
    let library = super::adopt(Path::new(&file)).unwrap();
    let claims = claims(super::table().constants);

    let mut source = format!("#include <stddef.h>\n#include <string.h>\n#include {header:?}\n");
    source += "int first_false(void) {\n";
    for (index, claim) in claims.iter().enumerate() {
        writeln!(source, "if (!({claim})) return {index};").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("claims.c"), source + "return -1;\n}\n").unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "claims.c", "-o", "claims.so"]).current_dir(&folder);
    compiler.arg("-I").arg(Path::new(&header).parent().unwrap());
    assert!(compiler.status().unwrap().success());
    // It is loaded into this process, where Open MPI's handles have the addresses that were
    // claimed.
    // SAFETY: it has just been built, with one function of this type.
    let first_false = unsafe {
        let built = libloading::Library::new(folder.path().join("claims.so")).unwrap();
        built.get::<unsafe extern "C" fn() -> std::ffi::c_int>("first_false").unwrap()()
    };
    assert_eq!(claims.get(first_false as usize), None, "{header} disagrees, for {library}");
    println!("{} claims hold for {library}", claims.len());
}
