//! Checks `sys` against a UCX's own header, for `scripts/ucx-abi`. Each declaration becomes an
//! assertion in C.

use std::process::Command;

use comm_core::base::c_type_name;

use crate::hooks::ENABLE_EVENTS_AT;
use crate::sys::{CONSTANTS, DECLARATIONS, LAYOUTS, ucs_status_t};

fn in_c(rust: &str) -> String {
    c_type_name(rust, &|name| match name {
        "" => "void".into(),
        "usize" => "size_t".into(),
        "c_uint" => "unsigned".into(),
        _ => name.strip_prefix("c_").unwrap_or(name).into(),
    })
}

/// C expressions that are all true if our declarations match the header.
fn claims() -> Vec<String> {
    let same_type = |a: &str, b: &str| format!("__builtin_types_compatible_p({a}, {b})");
    let mut claims = vec![
        format!("sizeof(ucs_status_t) == {}", size_of::<ucs_status_t>()),
        "sizeof(ucp_tag_t) == 8".to_owned(),
        format!("offsetof(ucm_global_config_t, enable_events) == {ENABLE_EVENTS_AT}"),
        same_type("__typeof__(ucm_global_opts.enable_events)", "int"),
        same_type("ucp_err_handler_cb_t", "void (*)(void *, ucp_ep_h, ucs_status_t)"),
    ];
    for (name, value) in CONSTANTS {
        claims.push(format!("{name} == {value}"));
    }
    for (structure, fields) in LAYOUTS {
        for (field, offset, size) in *fields {
            claims.push(format!("offsetof({structure}, {field}) == {offset}"));
            claims.push(format!("sizeof((({structure} *)0)->{field}) == {size}"));
        }
    }
    // UCX writes this whole structure, so the header's must be no larger than ours.
    claims.push(format!(
        "sizeof(ucp_tag_recv_info_t) == {}",
        size_of::<crate::sys::ucp_tag_recv_info_t>()
    ));
    for (name, parameters, result) in DECLARATIONS {
        let parameters: Vec<String> = parameters.iter().map(|rust| in_c(rust)).collect();
        let declared = format!("{}({})", in_c(result), parameters.join(", "));
        claims.push(same_type(&format!("__typeof__({name})"), &declared));
    }
    claims
}

#[test]
#[ignore = "needs a UCX and its header: run scripts/ucx-abi"]
fn the_header_agrees() {
    let include = std::env::var("UCX_INCLUDE").expect("run scripts/ucx-abi");
    let library = crate::load().unwrap();
    let mut claims = claims();
    let [major, minor, _] = library.version;
    if library.version < [1, 13, 0] {
        let is_newer = |claim: &String| claim.contains("memh") || claim.contains("MEMH");
        claims.retain(|claim| !is_newer(claim));
    }
    claims.push(format!("UCP_API_MAJOR == {major} && UCP_API_MINOR == {minor}"));

    let mut source = "#include <ucm/api/ucm.h>\n#include <ucp/api/ucp.h>\n".to_owned();
    for claim in &claims {
        source += &format!("_Static_assert({claim}, {claim:?});\n");
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("claims.c"), source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-I", &include, "claims.c"]).current_dir(&folder);
    assert!(compiler.status().unwrap().success(), "the header in {include} disagrees");
    println!("{} claims hold for {library}", claims.len());
}
