//! What the compiler makes of buffers: its message for a type that is not one, and what it infers.

use std::fs;
use std::process::Command;

use comm_api::prelude::*;

use crate::on_threads;

/// The errors in a function with `body`. It is only checked, against the library that cargo has just built.
fn errors_in(body: &str) -> Vec<String> {
    let test = std::env::current_exe().unwrap();
    let built = test.parent().unwrap();
    let libraries =
        fs::read_dir(built).unwrap().map(|entry| entry.unwrap().path()).filter(|path| {
            let name = path.file_name().unwrap().to_string_lossy();
            name.starts_with("libcomm_api-") && name.ends_with(".rlib")
        });
    let newest = libraries.max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("program.rs");
    let head = "use comm_api::prelude::*; pub fn program(comm: AnyCommunicator)";
    fs::write(&source, format!("{head} {{\n{body}\n}}")).unwrap();
    let output = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "--color=never"])
        .arg(format!("--extern=comm_api={}", newest.display()))
        .arg(format!("-Ldependency={}", built.display()))
        .arg(format!("--out-dir={}", folder.path().display()))
        .arg(source)
        .output()
        .unwrap();
    String::from_utf8_lossy(&output.stderr).split("error[").skip(1).map(str::to_owned).collect()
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
