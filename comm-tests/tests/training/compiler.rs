//! What the compiler makes of buffers: its message for a type that is not one, and what it infers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use comm_api::prelude::*;

use crate::on_threads;

/// The newest build of the library `name`.
fn library(built: &Path, name: &str) -> PathBuf {
    let files = fs::read_dir(built).unwrap().map(|entry| entry.unwrap().path());
    let builds = files.filter(|path| {
        let file = path.file_name().unwrap().to_string_lossy();
        file.starts_with(&format!("lib{name}-")) && file.ends_with(".rlib")
    });
    builds.max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap()
}

/// What the compiler says of `program`. It is only checked, against the `libraries` that cargo has just built.
fn check(program: &str, libraries: &[&str]) -> String {
    let test = std::env::current_exe().unwrap();
    let built = test.parent().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("program.rs");
    fs::write(&source, program).unwrap();
    let import = |name: &&str| format!("--extern={name}={}", library(built, name).display());
    let output = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "--color=never"])
        .args(libraries.iter().map(import))
        .arg(format!("-Ldependency={}", built.display()))
        .arg(format!("--out-dir={}", folder.path().display()))
        .arg(source)
        .output()
        .unwrap();
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// The errors in a function with `body`.
fn errors_in(body: &str) -> Vec<String> {
    let head = "use comm_api::prelude::*; pub fn program(comm: AnyCommunicator)";
    let messages = check(&format!("{head} {{\n{body}\n}}"), &["comm_api"]);
    messages.split("error[").skip(1).map(str::to_owned).collect()
}

#[cfg(feature = "mpi")]
#[test]
fn the_documented_imports_work_beside_rsmpi_s() {
    let page = include_str!("../../../docs/from-mpi.md");
    let mut blocks = page.split("```rust").skip(1).filter_map(|rest| rest.split("```").next());
    let imports = blocks.find(|block| block.contains("mpi::traits::*")).expect("the imports");
    let program = "
        pub fn both(ours: &impl Communicator, theirs: &mpi::topology::SimpleCommunicator) {
            ours.all_reduce(&mut theirs.rank(), ReduceOp::Sum).unwrap();
            theirs.process_at_rank(0).send(&ours.rank());
        }";
    assert_eq!(check(&format!("{imports}{program}"), &["comm_api", "mpi"]), "");
    let globs = "use comm_api::prelude::*; use mpi::traits::*;";
    assert!(check(&format!("{globs}{program}"), &["comm_api", "mpi"]).contains("is ambiguous"));
}

#[test]
fn a_type_that_is_no_buffer_is_told_what_to_use() {
    let (any, writable) =
        ("slice, array or `Vec` of numbers", "is not a buffer that a call can write");
    let cases: [(&str, &[&str]); 7] = [
        ("comm.send(&String::new(), 0);", &["`String` is not a buffer", any, "pass its bytes"]),
        ("comm.send(&vec![vec![1f32]], 0);", &["`Vec<Vec<f32>>` is not a buffer", "bytemuck::Pod"]),
        ("struct One(u8); comm.recv(&mut One(0), 0);", &[writable, "std::slice::from_mut"]),
        ("comm.start_recv(std::sync::Arc::new([0u8]), 0);", &[writable, "read-only"]),
        // Not every pattern of bits is one of these, so a peer must not get to write them.
        ("comm.recv(&mut ['a'], 0);", &["`[char; 1]`", writable, any]),
        ("comm.recv(&mut [[true; 2]], 0);", &["`[[bool; 2]; 1]`", writable]),
        (
            "struct Two(u8); comm.recv_tensor(0).unwrap().as_slice::<Two>();",
            &["a buffer cannot hold `Two`", "#[derive(Clone, Copy, bytemuck::Pod"],
        ),
    ];
    let errors = errors_in(&cases.map(|(code, _)| code).join("\n"));
    assert_eq!(errors.len(), cases.len(), "{}", errors.concat());
    for (error, (_, words)) in errors.iter().zip(cases) {
        assert!(words.iter().all(|word| error.contains(word)), "{words:?} are not all in {error}");
    }
}

#[test]
fn literals_are_i32_and_f64_unless_something_says_otherwise() {
    fn dtype_of<T: Element>(comm: &AnyCommunicator, elements: &[T]) -> DType {
        comm.all_gather_cat(elements, 0).unwrap().0.dtype()
    }
    on_threads(1, |comm| {
        assert_eq!(comm.all_gather_cat(&[1, 2], 0)?.0.dtype(), DType::I32);
        assert_eq!(comm.all_gather_cat(&vec![0.5], 0)?.0.dtype(), DType::F64);
        assert_eq!(comm_api::jittor::broadcast(&comm, &7, 0)?.dtype(), DType::I32);
        assert_eq!([dtype_of(&comm, &[1]), dtype_of(&comm, &[true])], [DType::I32, DType::Bool]);
        Ok(())
    });
}
